"""What a client may ask for."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from accelerate_awq.serving.errors import APIError

MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128
MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_BRACKETS = 200_000  # the parser builds all arrays and objects before any other limit applies

Json = dict[str, Any]
Item = TypeVar("Item")
# Without fail_fast, a million wrong items make a million errors, and no other thread runs meanwhile.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1, lt=1 << 63)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
ToolMode = Literal["none", "auto", "required"]

_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}


class Body(BaseModel):
    """A field that is not declared is refused, unless it has no effect or its `neutral` value."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    neutral: ClassVar[Json] = {}

    model: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    content: Json | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> "ResponseFormat":
        if self.type == "json_schema" and (self.json_schema is None or self.json_schema.content is None):
            raise ValueError("the type json_schema needs json_schema.schema")
        return self


class SamplingFields(Body):
    """OpenAI's fields, then `top_k`, `min_p`, `repetition_penalty`, `ignore_eos` and `cache_salt`."""

    neutral: ClassVar[Json] = {"echo": False, "suffix": "", "best_of": 1, "functions": [], "modalities": ["text"]}
    neutral |= {"tools": [], "tool_choice": "none"}
    # Routers add these to every request.
    neutral |= dict.fromkeys(("no_stop_trim", "continue_final_message", "return_hidden_states"), False)
    neutral |= dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), True)
    neutral |= dict.fromkeys(("separate_reasoning", "stream_reasoning", "include_reasoning"), True)

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    top_k: Annotated[int, Field(ge=-1, le=1 << 30)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    ignore_eos: bool | None = None
    # Requests share cached prefixes only if these agree.
    user: str | int | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _count_biases(cls, given: object) -> object:
        if isinstance(given, dict) and isinstance(biases := given.get("logit_bias"), dict) and len(biases) > 1024:
            raise ValueError("logit_bias may have 1024 entries")
        return given


class GenerationRequest(SamplingFields):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    response_format: ResponseFormat | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def answer_schema(self) -> Json | None:
        if (wanted := self.response_format) is None or wanted.type == "text":
            return None
        return wanted.json_schema.content if wanted.type == "json_schema" and wanted.json_schema else {"type": "object"}

    @property
    def alternatives(self) -> int | None:
        raise NotImplementedError


class Part(BaseModel):
    type: str
    text: str = ""


Content = str | Items[Part]


def text_of(content: Content | None, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    if any(part.type not in ("text", "input_text", "output_text", "reasoning_text") for part in content):
        raise APIError(400, "Only text is read, and no address is fetched. Send parts of type text.", param)
    return "\n".join(part.text for part in content)


class FunctionCall(BaseModel):
    name: str
    arguments: str | Json


class ToolCall(BaseModel):
    id: str
    function: FunctionCall


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None  # the forerunner of tool_calls, which would be lost


class Function(BaseModel):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class Prediction(BaseModel):
    type: Literal["content"]
    content: Content


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[Items[Tool], Field(max_length=MAX_TOOLS)]


class ChatRequest(GenerationRequest):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Tools | None = None
    tool_choice: ToolMode | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    prediction: Prediction | None = None

    @model_validator(mode="after")
    def _settle(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


class CompletionRequest(GenerationRequest):
    prompt: Annotated[str | Items[str] | Items[int] | Items[Items[int]], Field(union_mode="left_to_right")]
    max_tokens: Annotated[int, Field(ge=0, lt=1 << 63)] | None = None
    logprobs: Alternatives | None = None
    echo: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class TokenizeRequest(Body):
    neutral: ClassVar[Json] = {"return_token_strs": False, "continue_final_message": False}

    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True

    @model_validator(mode="after")
    def _check(self) -> "TokenizeRequest":
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError("the chat template adds the special tokens of messages, so leave out add_special_tokens")
        return self


class DetokenizeRequest(Body):
    tokens: Items[int]


Kind = TypeVar("Kind", bound=Body)


def _depth(error: Mapping[str, Any]) -> tuple[int, bool]:
    """How far a member of a union got. One that refuses the value's very type got the least far."""
    return len(error["loc"]), not error["type"].endswith("type")


def parse(kind: type[Kind], body: bytes) -> Kind:
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise APIError(400, f"A body may have {MAX_BRACKETS} opening brackets and braces. Send less at a time.")
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        # Of a union's members, the one that got furthest is the one that was meant.
        errors = error.errors(include_input=False)
        first = max((each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]), key=_depth)
        param = str(first["loc"][0]) if first["loc"] else None
        place = ".".join(str(part) for part in first["loc"] if str(part).replace("_", "").isalnum()) or "The body"
        raise APIError(400, f"{place[:100]}: {first['msg'][:300]}.", param) from None
    for name, given in (request.model_extra or {}).items():
        if given is not None and name not in _WITHOUT_EFFECT and given != kind.neutral.get(name):
            raise APIError(400, f"This server does not support {name[:100]}. Leave it out.", name[:100])
    if request.model_extra:
        request.model_extra.clear()  # they have no effect, and would be held until the answer ends
    return request
