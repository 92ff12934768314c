"""OpenAI's messages and tools, as chat templates take them."""

import hashlib

from pydantic import TypeAdapter, ValidationError

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.formats import CALL_FORMATS
from accelerate_awq.serving.parsers.output_format import OutputFormat
from accelerate_awq.serving.parsers.tools import ToolUse
from accelerate_awq.serving.request import ChatRequest, Json, Message, Tool, ToolCall, text_of

_ARGUMENTS = TypeAdapter(Json)


def tool_use(chat: ChatRequest, output_format: OutputFormat) -> ToolUse:
    choice = chat.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not chat.tools):
        return ToolUse()
    offered = allowed = template_tools(chat.tools or [], output_format)
    if isinstance(choice, Tool):
        allowed = [tool for tool in offered if tool["function"]["name"] == choice.function.name]
    if not allowed:
        raise APIError(400, "tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    is_parallel = chat.parallel_tool_calls is not False and not isinstance(choice, Tool)
    return ToolUse(offered, allowed, choice != "auto", any(t.function.strict for t in chat.tools or ()), is_parallel)


def template_tools(tools: list[Tool], output_format: OutputFormat) -> list[Json]:
    if tools:
        _need_tools(output_format, "tools")
    if len({tool.function.name for tool in tools}) < len(tools):
        raise APIError(400, "Two tools have the same name. Give each its own.", "tools")
    functions = (
        {"name": each.name, "description": each.description or ""}
        | {"parameters": each.parameters or {"type": "object", "properties": {}}}
        for each in (tool.function for tool in tools)
    )
    return [{"type": "function", "function": function} for function in functions]


def template_messages(messages: list[Message], output_format: OutputFormat) -> list[Json]:
    def call_id(given: str) -> str:
        """Mistral's templates refuse all but nine letters and digits."""
        is_kept = not (output_format.calls and output_format.calls.has_short_ids) or (
            len(given) == 9 and given.isalnum()
        )
        return given if is_kept else hashlib.sha256(given.encode()).hexdigest()[:9]

    found, names = [], dict[str | None, str]()
    for message in messages:
        entry: Json = {"role": message.role.replace("developer", "system")}
        entry["content"] = text_of(message.content, "messages")
        if reasoning := message.reasoning_content or message.reasoning:
            entry["reasoning_content"] = reasoning
        if message.tool_calls:
            _need_tools(output_format, "messages")
            names |= {call.id: call.function.name for call in message.tool_calls}
            entry["tool_calls"] = [
                {"id": call_id(call.id), "type": "function", "function": _function(call)} for call in message.tool_calls
            ]
        if message.role == "tool":
            if message.tool_call_id not in names:
                problem = "A tool's result has an id that no call before it has. Send the assistant's call first."
                raise APIError(400, problem, "messages")
            entry |= {"tool_call_id": call_id(message.tool_call_id or ""), "name": names[message.tool_call_id]}
        found.append(entry)
    return found


def _function(call: ToolCall) -> Json:
    if isinstance(arguments := call.function.arguments, str):
        try:
            arguments = _ARGUMENTS.validate_json(arguments.strip() or "{}")
        except ValidationError:
            problem = f"The arguments of the call {call.id[:100]!r} are not a JSON object. Send them as they came."
            raise APIError(400, problem, "messages") from None
    return {"name": call.function.name, "arguments": arguments}


def _need_tools(output_format: OutputFormat, param: str) -> None:
    if not output_format.takes_tools:
        problem = f"This model's chat template writes tool calls in no known format ({', '.join(CALL_FORMATS)})."
        raise APIError(400, f"{problem} Leave tools out, or start the server with a --chat-template that does.", param)
