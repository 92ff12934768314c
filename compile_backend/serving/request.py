"""The internal requests, which have the shapes of OpenAI's chat and completions. Other protocols translate to them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic import Json as JsonText

from accelerate_awq.serving.errors import APIError

MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128
MAX_MESSAGES = 2048
MAX_TOOLS = 128
CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool
MAX_BRACKETS = 200_000  # the parser builds all arrays and objects before any other limit applies

Json = dict[str, Any]
Item = TypeVar("Item")
# Without fail_fast, a million wrong items make a million errors, and no other thread runs meanwhile.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1, lt=1 << 63)]
Stop = Annotated[str, Field(max_length=256)]
Stops = Annotated[Items[Stop], Field(max_length=16)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
ToolMode = Literal["none", "auto", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
_WITHOUT_EFFECT |= {"request_id", "client_metadata", "max_tool_calls", "cache_control", "inference_geo", "speed"}


class Body(BaseModel):
    """A field that is not declared is refused, unless it has no effect or its `neutral` value."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    neutral: ClassVar[Json] = {}

    model: str | None = None

    @property
    def image_urls(self) -> list[str]:
        return []


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(BaseModel):
    content: Json | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> "ResponseFormat":
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs json_schema.schema")
        return self


class StructuredOutputs(BaseModel):
    """What an answer's content is held to."""

    model_config = ConfigDict(extra="forbid")

    json_schema: Json | JsonText[Json] | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: Annotated[str, Field(min_length=1)] | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool | None = None  # it always is
    disable_additional_properties: Literal[False] | None = None
    whitespace_pattern: None = None
    structural_tag: None = None

    @model_validator(mode="after")
    def _settle(self) -> "StructuredOutputs":
        kinds = (self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("give one of json, json_object, regex, choice and grammar")
        if self.json_object:
            self.json_schema = {"type": "object"}
            self.json_object = None
        return self


class SamplingFields(Body):
    """OpenAI's fields, and from `top_k` on vLLM's."""

    neutral: ClassVar[Json] = {"echo": False, "suffix": "", "best_of": 1, "functions": [], "modalities": ["text"]}
    neutral |= {"tools": [], "tool_choice": "none", "verbosity": "medium", "priority": 0}
    neutral |= dict.fromkeys(("add_special_tokens", "include_stop_str_in_output"), False)
    # Routers add these to every request.
    neutral |= dict.fromkeys(("no_stop_trim", "continue_final_message", "return_hidden_states"), False)
    neutral |= dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), True)
    neutral |= dict.fromkeys(("separate_reasoning", "stream_reasoning"), True)

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: Stop | Stops | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    top_k: Annotated[int, Field(ge=-1, le=1 << 30)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    ignore_eos: bool | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=1 << 31)] | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=1024)] | None = None
    structured_outputs: StructuredOutputs | None = None
    include_reasoning: bool | None = None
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
    lowers_max_tokens: ClassVar[bool] = False  # to what the context has room for, instead of refusing

    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    response_format: ResponseFormat | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def structure(self) -> StructuredOutputs | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return self.structured_outputs
        if self.structured_outputs is not None:
            raise APIError(400, "Give either response_format or structured_outputs.", "structured_outputs")
        if wanted.type == "json_schema" and wanted.json_schema and wanted.json_schema.content is not None:
            return StructuredOutputs(json=wanted.json_schema.content)
        return StructuredOutputs(json={"type": "object"})

    @property
    def alternatives(self) -> int | None:
        raise NotImplementedError


class ImageURL(BaseModel):
    url: str


class Part(BaseModel):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: ImageURL | str | None = None

    @property
    def is_image(self) -> bool:
        return self.type == "image_url"

    @property
    def url(self) -> str:
        return self.image_url.url if isinstance(self.image_url, ImageURL) else self.image_url or ""


Content = str | Items[Part]


class FunctionCall(BaseModel):
    name: str
    arguments: str | Json


class CustomCall(BaseModel):
    name: str
    input: str


class ToolCall(BaseModel):
    id: str
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def as_function(self) -> FunctionCall:
        if self.custom is not None:
            return FunctionCall(name=self.custom.name, arguments={CUSTOM_INPUT: self.custom.input})
        if self.function is None:
            raise APIError(400, "A tool call has neither function nor custom. Send it as it came.", "messages")
        return self.function


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str | None = None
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


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    def as_function(self) -> Function:
        return self.function


class InputGrammar(BaseModel):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(BaseModel):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class Custom(BaseModel):
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None


class CustomTool(BaseModel):
    type: Literal["custom"] = "custom"
    custom: Custom

    def as_function(self) -> Function:
        """Templates know only functions. The input is held to a regular expression, but a grammar is only shown."""
        grammar = self.custom.format.grammar if self.custom.format else None
        text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
        if grammar is not None:
            text["description"] += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
            if grammar.syntax == "regex":
                text["pattern"] = f"^(?:{grammar.definition})$"
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return Function(
            name=self.custom.name,
            description=self.custom.description,
            parameters=parameters | {"additionalProperties": False},
            strict="pattern" in text,
        )


Tool = Annotated[FunctionTool | CustomTool, Field(discriminator="type")]
Tools = Annotated[Items[Tool], Field(max_length=MAX_TOOLS)]


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: Tools


class AllowedToolsChoice(BaseModel):
    type: Literal["allowed_tools"] = "allowed_tools"
    allowed_tools: AllowedTools


ToolChoice = ToolMode | Annotated[FunctionTool | CustomTool | AllowedToolsChoice, Field(discriminator="type")]


class Prediction(BaseModel):
    type: Literal["content"]
    content: Content


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class ChatRequest(GenerationRequest):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    prediction: Prediction | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _settle(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @property
    def image_urls(self) -> list[str]:
        return _image_urls(self.messages)

    @property
    def starts_a_turn(self) -> bool:
        return not self.continue_final_message and self.add_generation_prompt is not False

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


class CompletionRequest(GenerationRequest):
    prompt: Annotated[str | Items[str] | Items[int] | Items[Items[int]], Field(union_mode="left_to_right")]
    max_tokens: Annotated[int, Field(ge=0, lt=1 << 63)] | None = None
    logprobs: Alternatives | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class TokenizeRequest(Body):
    neutral: ClassVar[Json] = {"return_token_strs": False}

    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> "TokenizeRequest":
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError("the chat template adds the special tokens of messages, so leave out add_special_tokens")
        return self

    @property
    def image_urls(self) -> list[str]:
        return _image_urls(self.messages or [])


class DetokenizeRequest(Body):
    tokens: Items[int]


Kind = TypeVar("Kind", bound=Body)


def reasoning_switch(is_on: bool) -> Json:
    """Templates have two names for it."""
    return {"enable_thinking": is_on, "thinking": is_on}


def _image_urls(messages: list[Message]) -> list[str]:
    contents = [message.content for message in messages if isinstance(message.content, list)]
    return [part.url for content in contents for part in content if part.is_image]


def _depth(error: Mapping[str, Any]) -> tuple[int, bool]:
    """How far a member of a union got. One that refuses the value's very type got the least far."""
    return len(error["loc"]), not error["type"].endswith("type")


@contextmanager
def validation_errors() -> Iterator[None]:
    """Makes the first of pydantic's errors the client's."""
    try:
        yield
    except ValidationError as error:
        # Of a union's members, the one that got furthest is the one that was meant.
        errors = error.errors(include_input=False)
        first = max((each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]), key=_depth)
        param = str(first["loc"][0]) if first["loc"] else None
        place = ".".join(str(part) for part in first["loc"] if str(part).replace("_", "").isalnum()) or "The body"
        raise APIError(400, f"{place[:100]}: {first['msg'][:300]}.", param) from None


def parse(kind: type[Kind], body: bytes) -> Kind:
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise APIError(400, f"A body may have {MAX_BRACKETS} opening brackets and braces. Send less at a time.")
    with validation_errors():
        request = kind.model_validate_json(body)
    for name, given in (request.model_extra or {}).items():
        if given is not None and name not in _WITHOUT_EFFECT and given != kind.neutral.get(name):
            raise APIError(400, f"This server does not support {name[:100]}. Leave it out.", name[:100])
    if request.model_extra:
        request.model_extra.clear()  # they have no effect, and would be held until the answer ends
    return request
