"""A request's messages and tools, as chat templates take them."""

import hashlib
import json
from collections.abc import Iterator
from itertools import count, groupby

from pydantic import TypeAdapter, ValidationError

from accelerate_awq.generation.chat_template import image_mark
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.output_format import OutputFormat
from accelerate_awq.serving.parsers.tools import ToolUse
from accelerate_awq.serving.request import (
    AllowedToolsChoice,
    ChatRequest,
    Content,
    CustomTool,
    Function,
    Json,
    Message,
    Part,
    ToolCall,
)

_ARGUMENTS = TypeAdapter(Json)
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")


def text_of(content: Content | None, param: str, image_numbers: Iterator[int] | None = None) -> str:
    """Every protocol's parts pass through here. An image becomes a mark, with the next of the `image_numbers`."""
    if not isinstance(content, list):
        return content or ""
    texts = []
    for is_image, parts in groupby(content, lambda part: part.is_image):
        if is_image and image_numbers is not None:
            texts += [image_mark(next(image_numbers)) for _ in parts]
        else:
            texts.append("\n".join(_text(part, param) for part in parts))
    return "".join(texts)


def tool_use(chat: ChatRequest, output_format: OutputFormat) -> ToolUse:
    choice = chat.tool_choice or "auto"
    tools = chat.tools or []
    if choice == "none" or (choice == "auto" and not tools):
        return ToolUse()
    if tools:
        _need_tools(output_format, "tools")
    functions = [tool.as_function() for tool in tools]
    offered = {function.name: _template_tool(function) for function in functions}
    if len(offered) < len(tools):
        raise APIError(400, "Two tools have the same name. Give each its own.", "tools")

    is_parallel = chat.parallel_tool_calls is not False
    if isinstance(choice, str):
        names = set(offered)
        is_required = choice == "required"
    elif isinstance(choice, AllowedToolsChoice):
        names = {tool.as_function().name for tool in choice.allowed_tools.tools}
        is_required = choice.allowed_tools.mode == "required"
    else:
        names = {choice.as_function().name}
        is_required = True
        is_parallel = False
    if not names or not names <= offered.keys():
        raise APIError(400, "tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    return ToolUse(
        offered=list(offered.values()),
        allowed=[tool for name, tool in offered.items() if name in names],
        is_required=is_required,
        is_strict=len(names) < len(offered) or any(function.strict for function in functions),
        is_parallel=is_parallel,
        custom_names=frozenset(tool.custom.name for tool in tools if isinstance(tool, CustomTool)),
    )


def template_messages(messages: list[Message], output_format: OutputFormat) -> list[Json]:
    entries = []
    calls: dict[str | None, Json] = {}  # by the client's id
    num_calls = 0
    image_numbers = count()
    for message in messages:
        entry: Json = {"role": message.role.replace("developer", "system")}
        entry["content"] = text_of(message.content, "messages", image_numbers) or message.refusal or ""
        reasoning = message.reasoning_content or message.reasoning
        if reasoning:
            entry["reasoning_content"] = entry["thinking"] = reasoning
        if message.tool_calls:
            _need_tools(output_format, "messages")
            entry["tool_calls"] = []
            for call in message.tool_calls:
                calls[call.id] = _template_call(call, num_calls, output_format)
                entry["tool_calls"].append(calls[call.id])
                num_calls += 1
        if message.role == "tool":
            if message.tool_call_id not in calls:
                problem = "A tool's result has an id that no call before it has. Send the assistant's call first."
                raise APIError(400, problem, "messages")
            entry["tool_call_id"] = calls[message.tool_call_id]["id"]
            entry["name"] = calls[message.tool_call_id]["function"]["name"]
        entries.append(entry)
    if output_format.calls is not None and not output_format.calls.is_parallel:
        entries = _one_call_at_a_time(entries)
    return [message for entry in entries for message in _with_text_placed(entry, output_format)]


def with_tools_described(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that writes calls, but leaves it to the system message to say which tools there are."""
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    text = "\n".join(["You can call these tools. Each has a JSON schema for its arguments.", *lines])
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def _text(part: Part, param: str) -> str:
    if part.type not in _TEXT_PARTS:
        problem = f"This server cannot read parts of type {part.type[:100]!r} here, and no address is fetched."
        raise APIError(400, f"{problem} Leave them out.", param)
    return part.text or part.refusal


def _template_tool(function: Function) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _template_call(call: ToolCall, number: int, output_format: OutputFormat) -> Json:
    function = call.as_function()
    arguments = output_format.conventions.arguments(_arguments(function.arguments, call.id))
    style = output_format.calls.call_ids if output_format.calls else "any"
    call_id = call.id
    if style == "numbered":
        call_id = f"functions.{function.name}:{number}"
    elif style == "short" and not (len(call_id) == 9 and call_id.isalnum()):
        call_id = hashlib.sha256(call_id.encode()).hexdigest()[:9]
    return {"id": call_id, "type": "function", "function": {"name": function.name, "arguments": arguments}}


def _arguments(arguments: str | Json, call_id: str) -> Json:
    if not isinstance(arguments, str):
        return arguments
    try:
        return _ARGUMENTS.validate_json(arguments.strip() or "{}")
    except ValidationError:
        if arguments.startswith('{"'):  # as a stream leaves a call that breaks off
            return {"unfinished_arguments": arguments}
        problem = f"The arguments of the call {call_id[:100]!r} are not a JSON object. Send them as they came."
        raise APIError(400, problem, "messages") from None


def _one_call_at_a_time(messages: list[Json]) -> list[Json]:
    """Each call in a message of its own, with its result after it."""
    turns: list[list[Json]] = []
    turn_of_call: dict[str, list[Json]] = {}
    for message in messages:
        if message["role"] == "tool" and message["tool_call_id"] in turn_of_call:
            turn_of_call[message["tool_call_id"]].append(message)
        elif len(message.get("tool_calls", ())) > 1:
            for call in message["tool_calls"]:
                turns.append([message | {"tool_calls": [call]}])
                turn_of_call[call["id"]] = turns[-1]
                message = {"role": "assistant", "content": ""}
        else:
            turns.append([message])
            turn_of_call.clear()
    return [message for turn in turns for message in turn]


def _with_text_placed(message: Json, output_format: OutputFormat) -> list[Json]:
    """Some templates take no content in a message with calls, or none beside reasoning."""
    conventions = output_format.conventions
    content = message["content"]
    if "tool_calls" not in message:
        return [message]
    if conventions.needs_null_content:
        before = [{"role": "assistant", "content": content}] if content else []
        return [*before, message | {"content": None}]
    if content and "thinking" in message and not conventions.takes_text_beside_reasoning:
        reasoning = f"{message['thinking']}\n\n{content}"
        return [message | {"content": "", "reasoning_content": reasoning, "thinking": reasoning}]
    return [message]


def _need_tools(output_format: OutputFormat, param: str) -> None:
    if not output_format.takes_tools:
        problem = "This model's chat template writes tool calls in no known format."
        raise APIError(400, f"{problem} Leave tools out, or start the server with a --chat-template that does.", param)
