"""A request to /v1/responses, as the chat that it stands for. Nothing is stored, so each carries its whole history."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from accelerate_awq.serving import request as internal
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.request import ChatRequest, Content, Count, Items, Json, Message, Part, SamplingFields


class InputMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class InputFunctionCall(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def as_call(self) -> internal.ToolCall:
        function = internal.FunctionCall(name=_full_name(self.namespace, self.name), arguments=self.arguments)
        return internal.ToolCall(id=self.call_id, function=function)


class InputCustomCall(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def as_call(self) -> internal.ToolCall:
        custom = internal.CustomCall(name=_full_name(self.namespace, self.name), input=self.input)
        return internal.ToolCall(id=self.call_id, custom=custom)


class InputResult(BaseModel):
    call_id: str
    output: Content


class InputReasoning(BaseModel):
    content: Items[Part] | None = None


InputItem = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputFunctionCall, Tag("function_call")]
    | Annotated[InputCustomCall, Tag("custom_tool_call")]
    | Annotated[InputResult, Tag("function_call_output")]
    | Annotated[InputResult, Tag("custom_tool_call_output")]
    | Annotated[InputReasoning, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type", "message")) if isinstance(item, dict) else None,
        custom_error_type="item_type",
        custom_error_message="An item's type must be message, reasoning, a function or custom tool call, or its output",
    ),
]


class FunctionTool(internal.Function):
    type: Literal["function"]

    def as_tool(self, namespace: str | None = None) -> internal.FunctionTool:
        fields = {name: getattr(self, name) for name in internal.Function.model_fields}
        fields["name"] = _full_name(namespace, self.name)
        return internal.FunctionTool(function=internal.Function(**fields))


class TextInput(BaseModel):
    type: Literal["text"]


class GrammarInput(internal.InputGrammar):
    type: Literal["grammar"]


class CustomTool(BaseModel):
    type: Literal["custom"]
    name: internal.ToolName
    description: str | None = None
    format: Annotated[TextInput | GrammarInput, Field(discriminator="type")] | None = None

    def as_tool(self, namespace: str | None = None) -> internal.CustomTool:
        custom = internal.Custom(name=_full_name(namespace, self.name), description=self.description)
        if isinstance(self.format, GrammarInput):
            custom.format = internal.InputFormat(type="grammar", grammar=self.format)
        return internal.CustomTool(custom=custom)


Tool = Annotated[FunctionTool | CustomTool, Field(discriminator="type")]
Tools = Annotated[Items[Tool], Field(max_length=internal.MAX_TOOLS)]


class Namespace(BaseModel):
    type: Literal["namespace"]
    name: internal.ToolName
    description: str = ""
    tools: Tools


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools


OfferedTool = Annotated[FunctionTool | CustomTool | Namespace, Field(discriminator="type")]
ToolChoice = internal.ToolMode | Annotated[FunctionTool | CustomTool | AllowedTools, Field(discriminator="type")]


class TextFormat(internal.JsonSchema):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(BaseModel):
    """No summary is made, as the reasoning itself comes back."""

    effort: internal.Effort | None = None
    mode: Literal["standard"] | None = None


class ResponsesRequest(SamplingFields):
    neutral: ClassVar[Json] = SamplingFields.neutral | {"background": False, "truncation": "disabled"}
    neutral |= {"top_logprobs": 0}

    input: str | Annotated[Items[InputItem], Field(min_length=1, max_length=internal.MAX_MESSAGES - 1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[Items[OfferedTool], Field(max_length=internal.MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: Any = None
    chat_template_kwargs: Json | None = None
    include: Items[Literal["reasoning.encrypted_content"]] | None = None  # reasoning comes in the clear instead
    previous_response_id: str | None = None
    conversation: str | Json | None = None

    @property
    def image_urls(self) -> list[str]:
        return self.as_chat().image_urls

    def as_chat(self) -> ChatRequest:
        if self.previous_response_id or self.conversation:
            param = "conversation" if self.conversation else "previous_response_id"
            raise APIError(400, f"This server stores nothing. Leave out {param}, and send the history as input.", param)
        names = (*SamplingFields.model_fields, "parallel_tool_calls", "chat_template_kwargs")
        with internal.validation_errors():
            return ChatRequest(
                **{name: getattr(self, name) for name in names},
                messages=self._messages(),
                max_tokens=self.max_output_tokens,
                tools=[tool.as_tool(namespace) for namespace, tool in self._flat_tools()],
                tool_choice=self._tool_choice(),
                response_format=self._response_format(),
                reasoning_effort=self.reasoning.effort if self.reasoning else None,
            )

    def namespaced_names(self) -> dict[str, Json]:
        """The fields by which the client knows each tool in a namespace, by the name that the model is shown."""
        return {
            _full_name(namespace, tool.name): {"namespace": namespace, "name": tool.name}
            for namespace, tool in self._flat_tools()
            if namespace
        }

    def _flat_tools(self) -> list[tuple[str | None, FunctionTool | CustomTool]]:
        found: list[tuple[str | None, FunctionTool | CustomTool]] = []
        for tool in self.tools or ():
            found += [(tool.name, each) for each in tool.tools] if isinstance(tool, Namespace) else [(None, tool)]
        return found

    def _tool_choice(self) -> internal.ToolChoice | None:
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            allowed = internal.AllowedTools(mode=choice.mode, tools=[tool.as_tool() for tool in choice.tools])
            return internal.AllowedToolsChoice(allowed_tools=allowed)
        return choice if choice is None or isinstance(choice, str) else choice.as_tool()

    def _response_format(self) -> internal.ResponseFormat | None:
        wanted = self.text.format if self.text else None
        if wanted is None:
            return None
        if wanted.type == "json_schema" and wanted.content is None:
            raise APIError(400, "The format json_schema needs a schema. Give one.", "text")
        return internal.ResponseFormat(type=wanted.type, json_schema=wanted)

    def _messages(self) -> list[Message]:
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        for item in [InputMessage(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            if isinstance(item, InputResult):
                messages.append(Message(role="tool", tool_call_id=item.call_id, content=_parts(item.output)))
            elif isinstance(item, InputMessage) and item.role != "assistant":
                messages.append(Message(role=item.role, content=_parts(item.content)))
            else:
                if not messages or messages[-1].role != "assistant":
                    messages.append(Message(role="assistant", content=[], tool_calls=[]))
                _add_to_turn(messages[-1], item)
        return messages


def _add_to_turn(turn: Message, item: InputMessage | InputReasoning | InputFunctionCall | InputCustomCall) -> None:
    """Reasoning, texts and calls that follow each other are one turn of the assistant."""
    assert isinstance(turn.content, list)
    assert turn.tool_calls is not None
    if isinstance(item, InputReasoning):
        turn.reasoning = "\n".join(filter(None, [turn.reasoning, *(part.text for part in item.content or ())]))
    elif isinstance(item, InputMessage):
        turn.content += _parts(item.content) if item.content else []
    else:
        turn.tool_calls.append(item.as_call())


def _parts(content: Content) -> list[Part]:
    if isinstance(content, str):
        return [Part(type="text", text=content)]
    return [Part(type="image_url", image_url=p.image_url) if p.type == "input_image" else p for p in content]


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
