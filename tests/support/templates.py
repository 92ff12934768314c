"""The chat templates that the `trl` package ships, each with a tokenizer of bytes and of its markers."""

import re
from importlib.util import find_spec
from pathlib import Path

from support.markup import tokenizer_of

TRL = Path(find_spec("trl").origin).parent / "chat_templates"

_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]")
_ADDED = re.compile(r"</?(?:(?:seed:|minimax:)?(?:think|tool_call)|arg_key|arg_value|function_calls)>")


def published_tokenizer(path):
    source = Path(path).read_text()
    special, added = (sorted(set(pattern.findall(source))) for pattern in (_SPECIAL, _ADDED))
    tokenizer = tokenizer_of(special, added, source)
    tokenizer.bos_token = "<|im_start|>"
    return tokenizer
