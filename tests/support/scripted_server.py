"""The real command line, but the model has to answer a chat with the text in `SCRIPT_AFTER_` and the last role.

The engine still computes every token, and its cache is real.
"""

import os

from accelerate_awq import cli
from accelerate_awq.serving.http import streaming
from accelerate_awq.serving.processing.request_processor import RequestProcessor

_sequences = RequestProcessor._sequences


def _scripted(self, request, prompts, counts, grammar, cache_scope):
    if hasattr(request, "messages"):
        script = os.environ[f"SCRIPT_AFTER_{request.messages[-1].role.upper()}"]
        ids = self.prompts.encode(script, False, self.context)
        grammar = self.grammars.compile("start: " + " ".join(f"<[{token_id}]>" for token_id in ids))
    return _sequences(self, request, prompts, counts, grammar, cache_scope)


if __name__ == "__main__":
    RequestProcessor._sequences = _scripted
    streaming.KEEP_ALIVE_SECONDS = float(os.environ.get("KEEP_ALIVE_SECONDS", streaming.KEEP_ALIVE_SECONDS))
    cli.main()
