"""Trial conversations that show how a chat template writes a call, and in which form it has to be given one."""

import json
from dataclasses import dataclass, replace

from accelerate_awq.generation.chat_template import ChatTemplate, TemplateRefusal
from accelerate_awq.serving.request import Json

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "Zebra", "parameters": _PARAMETERS}}
_ARGUMENTS = {"key": "value"}


@dataclass(frozen=True)
class Conventions:
    takes_text_arguments: bool = False  # JSON, and not a mapping
    needs_null_content: bool = False  # in a message with calls
    shows_tools: bool = True
    takes_text_beside_reasoning: bool = True  # in a message with calls

    def arguments(self, arguments: Json) -> Json | str:
        return json.dumps(arguments, ensure_ascii=False) if self.takes_text_arguments else arguments


def probe(template: ChatTemplate) -> tuple[str, Conventions]:
    """A conversation with a call, without white space. It is empty if the model would not see calls and results."""
    for needs_null_content in (False, True):
        for takes_text_arguments in (False, True):
            conventions = Conventions(takes_text_arguments, needs_null_content)
            text = _rendered(template, conventions, {"content": None if needs_null_content else ""})
            if "value" in text and "Yak" in text:
                with_both = _rendered(
                    template, conventions, {"content": "?", "reasoning_content": "?", "thinking": "?"}
                )
                return text, replace(
                    conventions, shows_tools="Zebra" in text, takes_text_beside_reasoning=bool(with_both)
                )
    return "", Conventions()


def _rendered(template: ChatTemplate, conventions: Conventions, fields: Json) -> str:
    function = {"name": "f", "arguments": conventions.arguments(_ARGUMENTS)}
    call = {"id": "a" * 9, "type": "function", "function": function}
    messages: list[Json] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "tool_calls": [call]} | fields,
        {"role": "tool", "content": "Yak", "name": "f", "tool_call_id": call["id"]},
    ]
    try:
        return "".join("".join(template.render(messages, [_TOOL])).split())
    except TemplateRefusal:
        return ""
