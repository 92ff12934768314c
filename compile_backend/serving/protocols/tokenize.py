"""The answers of /tokenize and /detokenize, in vLLM's shapes."""

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.processing.conversation import template_messages, template_tools
from accelerate_awq.serving.processing.prompt_encoder import TooLong
from accelerate_awq.serving.processing.request_processor import RequestProcessor
from accelerate_awq.serving.request import DetokenizeRequest, Json, TokenizeRequest

MAX_TOKENS = 1 << 17  # or the context, if that is longer. Clients count tokens to learn that a text does not fit


def tokenize(processor: RequestProcessor, request: TokenizeRequest) -> Json:
    processor.check_name(request.model)
    prompts, limit = processor.prompts, max(processor.context, MAX_TOKENS)
    try:
        if request.messages is None:
            ids = prompts.encode(request.prompt or "", request.add_special_tokens is not False, limit)
        else:
            messages = template_messages(request.messages, prompts.output_format)
            tools = template_tools(request.tools or [], prompts.output_format)
            pieces = prompts.render(messages, tools, request.chat_template_kwargs, request.add_generation_prompt)
            ids = prompts.encode_chat(pieces, limit)
        if len(ids) > limit:
            raise TooLong
    except TooLong:
        raise APIError(400, f"The text has over {limit} tokens. Send it in parts.", "prompt") from None
    return {"count": len(ids), "max_model_len": processor.context, "tokens": ids}


def detokenize(processor: RequestProcessor, request: DetokenizeRequest) -> Json:
    processor.check_name(request.model)
    ids, limit = request.tokens, max(processor.context, MAX_TOKENS)
    if len(ids) > limit or min(ids, default=0) < 0 or max(ids, default=0) >= processor.vocabulary:
        raise APIError(400, f"Send up to {limit} tokens, with ids under {processor.vocabulary}.", "tokens")
    return {"prompt": processor.detokenizer.backend.decode(ids, skip_special_tokens=False)}
