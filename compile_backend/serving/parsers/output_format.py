"""Which of the formats one model uses, found by what its chat template writes."""

import json
import re

from transformers import PreTrainedTokenizerBase

from accelerate_awq.generation.chat_template import ChatTemplate, TemplateRefusal
from accelerate_awq.serving.parsers.formats import CALL_FORMATS, REASONING_MARKERS
from accelerate_awq.serving.request import Json

MARK = "\ufdd0"  # a noncharacter. It goes before a marker that came as its token, and was not merely spelled


class OutputFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate) -> None:
        added = {token.content: (token_id, token.special) for token_id, token in tokenizer.added_tokens_decoder.items()}
        written = _probe(template)
        self.name = next((name for name, each in CALL_FORMATS.items() if each.sample in written), None)
        self.calls = calls = CALL_FORMATS[self.name] if self.name else None
        self.reasoning = next(
            (pair for pair in REASONING_MARKERS if pair[1] in template.source or pair[1] in added), None
        )
        # The model's own description of its answers serves where none of ours does. It gives no grammar.
        self.own: Json | None = None if calls else getattr(tokenizer, "response_template", None)
        self.takes_tools = bool(calls or (written and self.own and "tool_calls" in self.own["fields"]))
        self.end_ids = {added[text][0] for text in (calls.end_tokens if calls else ()) if text in added}

        markers = [*(self.reasoning or ()), *((calls.opening, calls.closing, *calls.inner_tokens) if calls else ())]
        self.token_ids = {  # by llguidance's rule for the tokens that no text in a grammar can stand for
            text: token_id
            for text, (token_id, is_special) in added.items()
            if (is_special or (text[0], text[-1]) == ("<", ">")) and any(marker.startswith(text) for marker in markers)
        }
        self._tokens = re.compile(f"({'|'.join(map(re.escape, self.token_ids)) or '(?!)'})")
        described = json.dumps(self.own, ensure_ascii=False).replace("\\", "")
        self.own_markers = {token_id: text for text, (token_id, _) in added.items() if self.own and text in described}

    def split(self, text: str) -> list[str]:
        """Into markers that are tokens, and the texts between them."""
        return list(filter(None, self._tokens.split(text)))

    def pattern(self, marker: str) -> str:
        return "".join(MARK * (part in self.token_ids) + re.escape(part) for part in self.split(marker))

    def reasoning_state(self, prompt: str) -> str:
        """How a prompt leaves the model's thought: "open", "optional" or "closed"."""
        end = prompt[-64:].rstrip()
        if self.reasoning is None or end.endswith(self.reasoning[1]):
            return "closed"
        return "open" if end.endswith(self.reasoning[0].rstrip()) else "optional"


def _probe(template: ChatTemplate) -> str:
    """A conversation with a call, without white space. Empty if the model would not see its tools or their results."""
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}
    tool = {"type": "function", "function": {"name": "f", "description": "Zebra", "parameters": parameters}}
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
    messages: list[Json] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Yak", "name": "f", "tool_call_id": call["id"]},
    ]
    try:
        text = "".join("".join(template.render(messages, [tool])).split())
    except TemplateRefusal:
        return ""
    return text if "Zebra" in text and "Yak" in text else ""
