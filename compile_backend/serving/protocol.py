"""What a client may ask for, and how it is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.responses import JSONResponse

MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]

# Fields that are accepted only where they change nothing.
_NEUTRAL = {"echo": False, "suffix": "", "best_of": 1, "tools": [], "tool_choice": "none", "functions": []}
_NEUTRAL |= {"response_format": {"type": "text"}, "modalities": ["text"]}
_WITHOUT_EFFECT = ("user", "metadata", "store", "service_tier", "parallel_tool_calls", "prompt_cache_key")


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status)
        return JSONResponse(self.body, self.status, headers)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Asking(BaseModel):
    """OpenAI's fields, then `top_k`, `min_p`, `repetition_penalty` and `ignore_eos`. Any other is refused."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    top_k: Annotated[int, Field(ge=-1, le=1 << 30)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    ignore_eos: bool | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def alternatives(self) -> int | None:
        raise NotImplementedError


class Part(BaseModel):
    type: str
    text: str = ""


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]

    def plain(self) -> dict[str, str]:
        parts = [Part(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        if any(part.type != "text" for part in parts):
            raise Refusal(400, "Only text is read, and no address is fetched. Send parts of type text.", "messages")
        return {"role": self.role.replace("developer", "system"), "content": "\n".join(part.text for part in parts)}


class Chat(Asking):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    @model_validator(mode="after")
    def _settle(self) -> "Chat":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


class Completion(Asking):
    prompt: Annotated[str | list[str] | list[int] | list[list[int]], Field(union_mode="left_to_right")]
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


Kind = TypeVar("Kind", bound=Asking)


def parse(kind: type[Kind], body: bytes) -> Kind:
    try:
        asking = kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        place = ".".join(str(part) for part in first["loc"] if str(part).replace("_", "").isalnum()) or "The body"
        raise Refusal(400, f"{place}: {first['msg']}.", param) from error
    for name, given in (asking.model_extra or {}).items():
        if given is not None and name not in _WITHOUT_EFFECT and given != _NEUTRAL.get(name):
            raise Refusal(400, f"This server does not support {name[:100]}. Leave it out.", name[:100])
    return asking
