"""Let Codex CLI complete a turn with a tool call, and print how much of each prompt was cached.

The model is tiny and random, with a real tokenizer and Qwen3-Coder's template, and is scripted to make the call.
The agent gets a temporary home and working folder, and no address but the server's.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from accelerate_awq import quantize

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.models import tiny
from support.servers import KEY, serving
from support.templates import TRL

CONTEXT = 32768
COMMAND = "<parameter=cmd>\necho hello > made.txt\n</parameter>"
CALL = f"<tool_call>\n<function=exec_command>\n{COMMAND}\n</function>\n</tool_call>"
SETTINGS = """\
model = "tiny"
model_provider = "local"
model_context_window = {context}
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ apps = false, plugins = false }}

[model_providers.local]
name = "accelerate-awq"
base_url = "{url}"
env_key = "ACCELERATE_AWQ_API_KEY"
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codex", type=Path, help="the program, from the npm package @openai/codex")
    codex = parser.parse_args().codex.absolute()
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = (TRL / "qwen3_coder.jinja").read_text()
    os.environ.update(SCRIPT_AFTER_USER=CALL, SCRIPT_AFTER_TOOL="The file is there.")
    with tempfile.TemporaryDirectory() as folder:
        model, home, work = (Path(folder, name) for name in ("model", "home", "work"))
        weights = tiny("llama", vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, eos_token_id=2)
        quantize(weights, method="rtn").save_pretrained(model)
        tokenizer.save_pretrained(model)
        (home / ".codex").mkdir(parents=True)
        work.mkdir()
        with serving(model, program=("-m", "support.scripted_server")) as server:
            (home / ".codex" / "config.toml").write_text(SETTINGS.format(context=CONTEXT, url=server.url))
            command = [codex, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Make a file."]
            environment = {"HOME": str(home), "PATH": os.environ["PATH"], "ACCELERATE_AWQ_API_KEY": KEY}
            subprocess.run(command, cwd=work, env=environment, stdin=subprocess.DEVNULL, timeout=120, check=True)
            counts = re.findall(r"prompt_tokens=(\d+) cached_tokens=(\d+)", server.log())
        for number, (prompt, cached) in enumerate(counts, 1):
            print(f"Request {number}: {cached} of {prompt} tokens cached ({int(cached) / int(prompt):.1%})")
        print(f"The tool wrote {(work / 'made.txt').read_text()!r}")


if __name__ == "__main__":
    main()
