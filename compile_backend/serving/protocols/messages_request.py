"""A request to Anthropic's /v1/messages, as the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from accelerate_awq.serving import request as internal
from accelerate_awq.serving.request import Body, ChatRequest, Count, Items, Json, Message, Part

_BILLING_HEADER = "x-anthropic-billing-header"


class ImageSource(BaseModel):
    url: str | None = None
    media_type: str = ""
    data: str = ""


class ContentBlock(BaseModel):
    """Text, an image, or a kind of which only the type is kept, for the error."""

    type: str
    text: str = ""
    source: ImageSource | str | None = None

    def as_part(self) -> Part:
        if self.type == "image" and isinstance(self.source, ImageSource):
            url = self.source.url or f"data:{self.source.media_type};base64,{self.source.data}"
            return Part(type="image_url", image_url=internal.ImageURL(url=url))
        return Part(type=self.type, text=self.text)


class ThinkingBlock(BaseModel):
    thinking: str = ""  # a redacted one has none that another model could read


class ToolUseBlock(BaseModel):
    id: str
    name: str
    input: Json


class ToolResultBlock(BaseModel):
    tool_use_id: str
    content: str | Items[ContentBlock] | None = None
    is_error: bool | None = None


def _block_kind(block: object) -> str:
    kind = str(block.get("type")).removeprefix("redacted_") if isinstance(block, dict) else ""
    return kind if kind in ("thinking", "tool_use", "tool_result") else "block"


Block = Annotated[
    Annotated[ContentBlock, Tag("block")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")],
    Discriminator(_block_kind),
]


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]


class Tool(BaseModel):
    type: Literal["custom"] | None = None  # the others are Anthropic's own
    name: internal.ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def as_tool(self) -> internal.FunctionTool:
        return _function_tool(self.name, description=self.description, parameters=self.input_schema, strict=self.strict)


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_choice(self) -> internal.ToolChoice:
        if self.type == "tool":
            return _function_tool(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputSchema(internal.JsonSchema):
    type: Literal["json_schema"]


class OutputConfig(BaseModel):
    effort: internal.Effort | None = None
    format: OutputSchema | None = None


class Metadata(BaseModel):
    user_id: str | None = None


class AnthropicChat(ChatRequest):
    lowers_max_tokens: ClassVar[bool] = True


class CountTokensRequest(Body):
    neutral: ClassVar[Json] = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}

    messages: Annotated[Items[InputMessage], Field(min_length=1, max_length=internal.MAX_MESSAGES)]
    system: str | Items[ContentBlock] | None = None
    tools: Annotated[Items[Tool], Field(max_length=internal.MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: Json | None = None

    @property
    def image_urls(self) -> list[str]:
        return self.as_chat().image_urls

    def as_chat(self) -> ChatRequest:
        with internal.validation_errors():
            return AnthropicChat(**self._fields())

    def _fields(self) -> Json:
        messages = self._messages()
        config = self.output_config or OutputConfig()
        fields: Json = {"model": self.model, "messages": messages, "reasoning_effort": config.effort}
        fields["continue_final_message"] = messages[-1].role == "assistant"
        fields["tools"] = [tool.as_tool() for tool in self.tools or ()]
        fields["chat_template_kwargs"] = self.chat_template_kwargs
        if self.tool_choice is not None:
            fields["tool_choice"] = self.tool_choice.as_choice()
            fields["parallel_tool_calls"] = not self.tool_choice.disable_parallel_tool_use
        if self.thinking is not None:
            switch = internal.reasoning_switch(self.thinking.type != "disabled")
            fields["chat_template_kwargs"] = switch | (self.chat_template_kwargs or {})
            fields["include_reasoning"] = self.thinking.display != "omitted"
        if config.format is not None:
            fields["response_format"] = internal.ResponseFormat(type="json_schema", json_schema=config.format)
        return fields

    def _messages(self) -> list[Message]:
        system = [part for part in map(_without_billing, _parts(self.system)) if part.text or part.type != "text"]
        messages = [Message(role="system", content=system)] if system else []
        for message in self.messages:
            messages += _split(message)
        return messages


class MessagesRequest(CountTokensRequest):
    max_tokens: Count
    stream: bool | None = None
    stop_sequences: internal.Stops | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    metadata: Metadata | None = None
    cache_salt: str | None = None

    def _fields(self) -> Json:
        names = ("max_tokens", "stream", "temperature", "top_p", "top_k", "cache_salt")
        fields = super()._fields() | {name: getattr(self, name) for name in names}
        return fields | {"stop": self.stop_sequences, "user": self.metadata.user_id if self.metadata else None}


def _split(message: InputMessage) -> list[Message]:
    """Each tool's result is a message of its own, before the rest."""
    if isinstance(message.content, str):
        return [Message(role=message.role, content=message.content)]
    results = []
    parts = []
    reasoning = []
    calls = []
    for block in message.content:
        if isinstance(block, ToolResultBlock):
            flag = [Part(type="text", text="The tool failed.")] if block.is_error else []
            results.append(Message(role="tool", tool_call_id=block.tool_use_id, content=flag + _parts(block.content)))
        elif isinstance(block, ToolUseBlock):
            function = internal.FunctionCall(name=block.name, arguments=block.input)
            calls.append(internal.ToolCall(id=block.id, function=function))
        elif isinstance(block, ThinkingBlock):
            reasoning.append(block.thinking)
        else:
            parts.append(block.as_part())
    if results and not (parts or calls):
        return results
    return [*results, Message(role=message.role, content=parts, reasoning="\n".join(reasoning), tool_calls=calls)]


def _parts(content: str | list[ContentBlock] | None) -> list[Part]:
    if isinstance(content, str):
        return [Part(type="text", text=content)]
    return [block.as_part() for block in content or ()]


def _without_billing(part: Part) -> Part:
    """That line changes with each request, and would leave no prefix to reuse."""
    return Part(type=part.type, text=part.text.partition("\n")[2]) if part.text.startswith(_BILLING_HEADER) else part


def _function_tool(name: str, **fields: Any) -> internal.FunctionTool:
    return internal.FunctionTool(function=internal.Function(name=name, **fields))
