"""The answers of /tokenize and /detokenize, in vLLM's shapes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.processing.conversation import tool_use
from accelerate_awq.serving.processing.prompt_encoder import TooLong
from accelerate_awq.serving.processing.request_processor import RequestProcessor
from accelerate_awq.serving.request import ChatRequest, DetokenizeRequest, Json, TokenizeRequest

MAX_TOKENS = 1 << 17  # or the context, if that is longer. Clients count tokens to learn that a text does not fit


def tokenize(processor: RequestProcessor, request: TokenizeRequest) -> Json:
    if request.messages is None:
        processor.check_name(request.model)
        encode = partial(processor.prompts.encode, request.prompt or "", request.add_special_tokens is not False)
        ids = _within_limit(processor, encode)
    else:
        names = TokenizeRequest.model_fields.keys() & ChatRequest.model_fields.keys()
        ids = chat_tokens(processor, ChatRequest(**{name: getattr(request, name) for name in names}))
    return {"count": len(ids), "max_model_len": processor.context, "tokens": ids}


def chat_tokens(processor: RequestProcessor, chat: ChatRequest) -> list[int]:
    """Its prompt, also if that is too long for the context."""
    processor.check_name(chat.model)
    tools = tool_use(chat, processor.prompts.output_format).offered
    return _within_limit(processor, lambda limit: processor.chat_prompt(chat, tools, limit).token_ids)


def _within_limit(processor: RequestProcessor, encode: Callable[[int], list[int]]) -> list[int]:
    limit = max(processor.context, MAX_TOKENS)
    with suppress(TooLong):
        ids = encode(limit)
        if len(ids) <= limit:
            return ids
    raise APIError(400, f"The text has over {limit} tokens. Send it in parts.", "prompt")


def detokenize(processor: RequestProcessor, request: DetokenizeRequest) -> Json:
    processor.check_name(request.model)
    ids, limit = request.tokens, max(processor.context, MAX_TOKENS)
    if len(ids) > limit or min(ids, default=0) < 0 or max(ids, default=0) >= processor.vocabulary:
        raise APIError(400, f"Send up to {limit} tokens, with ids under {processor.vocabulary}.", "tokens")
    return {"prompt": processor.detokenizer.backend.decode(ids, skip_special_tokens=False)}
