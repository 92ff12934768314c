"""How each family of models writes its reasoning and its tool calls. Parsers and grammars are both made from this.

In markup, a line break stands for optional white space. `$NAME` is a tool's name, `$KEY` an argument's, `$TYPE` the
word for its type, and `$ID` a call's id. Markup with `$ANY`, a few characters, is read but never asked for.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Layout:
    """What surrounds an answer's reasoning and its content."""

    reasoning_start: str
    reasoning_end: str
    message_start: str = ""  # where reasoning, content and calls are messages of their own. The prompt has the first
    content_starts: tuple[str, ...] = ()
    content_end: str = ""
    answer_end: str = ""


@dataclass(frozen=True)
class Members:
    """Keys and values between brackets."""

    start: str = "{"
    assign: str = ": "
    end: str = "}"
    has_bare_keys: bool = False


@dataclass(frozen=True)
class Syntax:
    """How values are written. The defaults are JSON."""

    members: Members = Members()
    comma: str = ", "
    quotes: tuple[str, ...] = ('"',)
    raw_quote: str = ""  # around a string without escapes
    has_python_words: bool = False  # True, False and None, beside JSON's
    key_order: Callable[[str], str] | None = None  # if keys are sorted, and not in their schema's order

    @property
    def is_json(self) -> bool:
        return self.quotes == ('"',)


@dataclass(frozen=True)
class Envelope:
    """A JSON object that holds the name and the arguments. It is read with its keys in any order."""

    start: str = '{"name": "$NAME", "arguments": '
    ends: tuple[str, ...] = ("}",)


@dataclass(frozen=True)
class Tags:
    """Each argument between tags. A string has no quotes there, so its schema or `$TYPE` has to tell what it is."""

    start: str
    end: str
    padding: str = ""  # on both sides of a value
    type_words: Mapping[str, str] = field(default_factory=dict)
    wrapper: tuple[str, str] | None = None  # which a string may have around it


@dataclass(frozen=True)
class CallFormat:
    """A section of calls is `opening`, then `head arguments tail` with `separator` between them, then `closing`."""

    sample: str  # what its chat template makes of f(key="value"), but for white space
    opening: str
    closing: str = ""
    heads: tuple[str, ...] = ("",)
    arguments: Members | Envelope | Tags = Members()
    syntax: Syntax = Syntax()
    tail: str = ""
    separator: str | None = None  # without one, each call has a section of its own
    is_parallel: bool = True  # whether a message may have several calls
    is_opening_optional: bool = False
    falls_back_on_json: bool = False  # for a tool whose schema its own dialect cannot be held to
    end_tokens: tuple[str, ...] = ()  # with which the model ends its turn
    call_ids: Literal["any", "short", "numbered"] = "any"  # what the template needs
    layout: Layout | None = None  # if the family has its own


JSON = Syntax()
THINK = Layout("<think>", "</think>")
LAYOUTS = (
    THINK,
    Layout("<|channel>thought", "<channel|>"),
    Layout("[THINK]", "[/THINK]"),
    Layout("<seed:think>", "</seed:think>"),
)

_PYTHON = Syntax(quotes=('"', "'"), has_python_words=True)
_KEYWORDS = Members("(", "=", ")", has_bare_keys=True)
_GEMMA_MEMBERS = Members(assign=":", has_bare_keys=True)
_TYPES = ("string", "integer", "number", "boolean", "null", "object", "array")

_QWEN_XML = CallFormat(
    "<tool_call><function=f><parameter=key>value</parameter>",
    opening="<tool_call>",
    closing="\n</tool_call>",
    heads=("\n<function=$NAME>",),
    arguments=Tags("\n<parameter=$KEY>", "</parameter>", padding="\n"),
    syntax=_PYTHON,
    tail="\n</function>",
    is_opening_optional=True,
    falls_back_on_json=True,
)
_DEEPSEEK = CallFormat(
    '<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"key":"value"}',
    opening="<｜tool▁calls▁begin｜>",
    closing="\n<｜tool▁calls▁end｜>",
    heads=("<｜tool▁call▁begin｜>$NAME<｜tool▁sep｜>",),
    tail="<｜tool▁call▁end｜>",
    separator="\n",
)


def _dsml(section: str, prefix: str = "｜DSML｜") -> CallFormat:
    return CallFormat(
        f'<{prefix}{section}><{prefix}invokename="f">'.replace(" ", ""),
        opening=f"<{prefix}{section}>",
        closing=f"\n</{prefix}{section}>",
        heads=(f'\n<{prefix}invoke name="$NAME">',),
        arguments=Tags(
            f'\n<{prefix}parameter name="$KEY" string="$TYPE">',
            f"</{prefix}parameter>",
            type_words=dict.fromkeys(_TYPES, "false") | {"string": "true"},
        ),
        tail=f"\n</{prefix}invoke>",
        separator="",
    )


CALL_FORMATS = {
    "Hermes": CallFormat(
        '<tool_call>{"name":"f","arguments":{"key":"value"}}</tool_call>',
        opening="<tool_call>",
        closing="\n</tool_call>",
        heads=("\n",),
        arguments=Envelope(),
    ),
    "Qwen XML": _QWEN_XML,
    "Seed": replace(
        _QWEN_XML,
        sample="<seed:tool_call><function=f><parameter=key>value</parameter>",
        opening="<seed:tool_call>",
        closing="\n</seed:tool_call>",
        arguments=Tags("\n<parameter=$KEY>", "</parameter>"),
    ),
    "GLM": CallFormat(
        "<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value>",
        opening="<tool_call>",
        closing="\n</tool_call>",
        heads=("$NAME",),
        arguments=Tags("\n<arg_key>$KEY</arg_key>\n<arg_value>", "</arg_value>"),
        end_tokens=("<|observation|>", "<|user|>"),
    ),
    "MiniMax": CallFormat(
        '<minimax:tool_call><invokename="f">',
        opening="<minimax:tool_call>",
        closing="\n</minimax:tool_call>",
        heads=('\n<invoke name="$NAME">',),
        arguments=Tags('\n<parameter name="$KEY">', "</parameter>"),
        tail="\n</invoke>",
        separator="",
    ),
    "MiniCPM": CallFormat(
        '<functionname="f"><paramname="key">value</param>',
        opening='<function name="',
        heads=('$NAME">',),
        arguments=Tags('\n<param name="$KEY">', "</param>", wrapper=("<![CDATA[", "]]>")),
        syntax=_PYTHON,
        tail="\n</function>",
    ),
    "DeepSeek V3": replace(
        _DEEPSEEK,
        sample='function<｜tool▁sep｜>f```json{"key":"value"}',
        heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>$NAME\n```json\n",),
        tail="\n```<｜tool▁call▁end｜>",
    ),
    "DeepSeek V3.1": _DEEPSEEK,
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
    "DeepSeek V4.1": _dsml("calls", prefix="｜DSML｜ "),
    "Kimi K2": CallFormat(
        '<|tool_call_argument_begin|>{"key":"value"}',
        opening="<|tool_calls_section_begin|>",
        closing="\n<|tool_calls_section_end|>",
        heads=("\n<|tool_call_begin|>functions.$NAME:$ID<|tool_call_argument_begin|>",),
        tail="<|tool_call_end|>",
        separator="",
        call_ids="numbered",
    ),
    "Kimi K3": CallFormat(
        '<|open|>calltool="f"',
        opening="<|open|>tools<|sep|>",
        closing="<|close|>tools<|sep|>",
        heads=('<|open|>call tool="$NAME" index="$ID"<|sep|>',),
        arguments=Tags(
            '<|open|>argument key="$KEY" type="$TYPE"<|sep|>',
            "<|close|>argument<|sep|>",
            type_words={name: name for name in _TYPES} | {"integer": "number"},
        ),
        tail="<|close|>call<|sep|>",
        separator="",
        end_tokens=("<|end_of_msg|>",),
        layout=Layout(
            "<|open|>think<|sep|>",
            "<|close|>think<|sep|>",
            content_starts=("<|open|>response<|sep|>",),
            content_end="<|close|>response<|sep|>",
            answer_end="<|close|>message<|sep|>",
        ),
    ),
    "gpt-oss": CallFormat(
        "to=functions.f<|channel|>commentary",
        opening="",
        closing="<|end|>",
        heads=(
            " to=functions.$NAME<|channel|>commentary json<|message|>",
            "<|channel|>commentary to=functions.$NAME\n<|constrain|>json<|message|>",
            " to=functions.$NAME<|channel|>$ANY<|message|>",
            "<|channel|>$ANY to=functions.$NAME$ANY<|message|>",
        ),
        is_parallel=False,
        end_tokens=("<|call|>", "<|return|>"),
        layout=Layout(
            "<|channel|>analysis<|message|>",
            "<|end|>",
            message_start="<|start|>assistant",
            content_starts=(
                "<|channel|>final<|message|>",
                "<|channel|>commentary<|message|>",
                "<|channel|>final$ANY<|message|>",
            ),
            content_end="<|end|>",
        ),
    ),
    "Muse": CallFormat(
        '<atem:invokename="f">',
        opening="",
        closing="<|eom|>",
        heads=(' to=$NAME<|message|><atem:function_calls>\n<atem:invoke name="$NAME">',),
        arguments=Tags('\n<atem:parameter name="$KEY">', "</atem:parameter>"),
        tail="\n</atem:invoke>\n</atem:function_calls>",
        end_tokens=("<|eot|>",),
        layout=Layout(
            " to=self<|message|>",
            "<|eom|>",
            message_start="<|start|>assistant",
            content_starts=(" to=user<|message|>", "<|message|>"),
            content_end="<|eom|>",
        ),
    ),
    "Inkling": CallFormat(
        '<|content_invoke_tool_json|>{"name":"f"',
        opening="",
        closing="<|end_message|>",
        heads=("$NAME<|content_invoke_tool_json|>",),
        arguments=Envelope('{"name":"$NAME","args":'),
        syntax=Syntax(Members(assign=":"), comma=",", key_order=str),
        end_tokens=("<|content_model_end_sampling|>",),
        layout=Layout(
            "<|content_thinking|>",
            "<|end_message|>",
            message_start="<|message_model|>",
            content_starts=("<|content_text|>",),
            content_end="<|end_message|>",
        ),
    ),
    "Gemma 4": CallFormat(
        '<|tool_call>call:f{key:<|"|>value<|"|>}<tool_call|>',
        opening="<|tool_call>",
        closing="<tool_call|>",
        heads=("call:$NAME",),
        arguments=_GEMMA_MEMBERS,
        syntax=Syntax(_GEMMA_MEMBERS, ",", quotes=(), raw_quote='<|"|>', has_python_words=True, key_order=str.lower),
        falls_back_on_json=True,
        end_tokens=("<|tool_response>",),
    ),
    "LFM2": CallFormat(
        "<|tool_call_start|>[f(key=",
        opening="<|tool_call_start|>[",
        closing="]<|tool_call_end|>",
        heads=("$NAME",),
        arguments=_KEYWORDS,
        syntax=_PYTHON,
        separator=",\n",
    ),
    "OLMo 3": CallFormat(
        "<function_calls>f(key=",
        opening="<function_calls>",
        closing="\n</function_calls>",
        heads=("\n$NAME",),
        arguments=_KEYWORDS,
        separator="",
    ),
    "Nemotron": CallFormat(
        '<TOOLCALL>[{"name":"f","arguments":{"key":"value"}',
        opening="<TOOLCALL>[",
        closing="]</TOOLCALL>",
        arguments=Envelope(),
        separator=",\n",
    ),
    "Mistral": CallFormat(
        '[ARGS]{"key":"value"}',
        opening="[TOOL_CALLS]",
        heads=("$NAME[ARGS]", "$NAME[CALL_ID]$ID[ARGS]"),
        call_ids="short",
    ),
    "Mistral list": CallFormat(
        '[TOOL_CALLS][{"name":"f","arguments":{"key":"value"}',
        opening="[TOOL_CALLS]\n[",
        closing="]",
        arguments=Envelope(ends=("}", ', "id": "$ID"}')),
        separator=",\n",
        call_ids="short",
    ),
    "Llama 3": CallFormat(
        '<|end_header_id|>{"name":"f","parameters":{"key":"value"}}',
        opening="<|python_tag|>",
        arguments=Envelope('{"name": "$NAME", "parameters": '),
        separator=";\n",
        is_parallel=False,
        is_opening_optional=True,
        end_tokens=("<|eom_id|>",),
    ),
}
