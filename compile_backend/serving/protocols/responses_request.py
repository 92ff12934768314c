"""A request to /v1/responses, as the chat that it stands for. Nothing is stored, so each carries its whole history."""

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from accelerate_awq.serving import request as internal
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.request import ChatRequest, Content, Count, Items, Json, Message, SamplingFields, text_of


class InputMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class InputCall(BaseModel):
    call_id: str
    name: str
    arguments: str


class InputResult(BaseModel):
    call_id: str
    output: Content


class InputReasoning(BaseModel):
    content: Items[internal.Part] | None = None


InputItem = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputCall, Tag("function_call")]
    | Annotated[InputResult, Tag("function_call_output")]
    | Annotated[InputReasoning, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type", "message")) if isinstance(item, dict) else None,
        custom_error_type="item_type",
        custom_error_message="An item's type must be message, function_call, function_call_output or reasoning",
    ),
]


class FunctionTool(internal.Function):
    type: Literal["function"]


class TextFormat(internal.JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesRequest(SamplingFields):
    neutral: ClassVar[Json] = SamplingFields.neutral | {
        "background": False,
        "truncation": "disabled",
        "top_logprobs": 0,
    }
    neutral |= {"reasoning": {}}

    input: str | Annotated[Items[InputItem], Field(min_length=1, max_length=internal.MAX_MESSAGES - 1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[Items[FunctionTool], Field(max_length=internal.MAX_TOOLS)] | None = None
    tool_choice: internal.ToolMode | FunctionTool | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    chat_template_kwargs: Json | None = None
    include: Items[Literal["reasoning.encrypted_content"]] | None = None  # thoughts come in the clear instead
    previous_response_id: str | None = None
    conversation: str | Json | None = None

    def as_chat(self) -> ChatRequest:
        if self.previous_response_id or self.conversation:
            param = "conversation" if self.conversation else "previous_response_id"
            raise APIError(400, f"This server stores nothing. Leave out {param}, and send the history as input.", param)
        names = (*SamplingFields.model_fields, "parallel_tool_calls", "chat_template_kwargs")
        choice = self.tool_choice
        return ChatRequest(
            **{name: getattr(self, name) for name in names},
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            tools=[internal.Tool(type="function", function=tool) for tool in self.tools or ()],
            tool_choice=internal.Tool(type="function", function=choice) if isinstance(choice, FunctionTool) else choice,
            response_format=self._response_format(),
        )

    def _response_format(self) -> internal.ResponseFormat | None:
        if self.text is None or (wanted := self.text.format) is None:
            return None
        if wanted.type == "json_schema" and wanted.content is None:
            raise APIError(400, "The format json_schema needs a schema. Give one.", "text")
        return internal.ResponseFormat(type=wanted.type, json_schema=wanted)

    def _messages(self) -> list[Message]:
        """A thought, a text and calls that follow each other are one turn of the assistant."""
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        for item in [InputMessage(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            if isinstance(item, InputResult):
                messages.append(Message(role="tool", tool_call_id=item.call_id, content=text_of(item.output, "input")))
                continue
            if isinstance(item, InputMessage) and item.role != "assistant":
                messages.append(Message(role=item.role, content=text_of(item.content, "input")))
                continue
            if not messages or messages[-1].role != "assistant":
                messages.append(Message(role="assistant"))
            turn = messages[-1]
            if isinstance(item, InputReasoning):
                turn.reasoning_content = text_of(item.content, "input")
            elif isinstance(item, InputMessage):
                turn.content = "\n".join(
                    filter(None, (text_of(each, "input") for each in (turn.content, item.content)))
                )
            else:
                function = internal.FunctionCall(name=item.name, arguments=item.arguments)
                turn.tool_calls = [*(turn.tool_calls or ()), internal.ToolCall(id=item.call_id, function=function)]
        return messages
