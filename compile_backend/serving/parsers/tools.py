"""The tools of one request, as parsers and grammars need them."""

from dataclasses import dataclass, field

from accelerate_awq.serving.request import Json


@dataclass(frozen=True)
class ToolUse:
    offered: list[Json] = field(default_factory=list)  # what the model is shown
    allowed: list[Json] = field(default_factory=list)  # what it may call
    is_required: bool = False
    is_strict: bool = False
    is_parallel: bool = True
