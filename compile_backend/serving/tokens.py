"""The answers of /tokenize and /detokenize, in vLLM's shapes."""

from accelerate_awq.serving.admission import Served
from accelerate_awq.serving.conversation import template_messages, template_tools
from accelerate_awq.serving.protocol import Detokenize, Json, Tokenize
from accelerate_awq.serving.refusal import Refusal
from accelerate_awq.serving.tokenization import TooLong

MAX_TOKENS = 1 << 17  # or the context, if that is longer. Clients count tokens to learn that a text does not fit


def tokenize(served: Served, asking: Tokenize) -> Json:
    served.check_name(asking.model)
    prompts, limit = served.prompts, max(served.context, MAX_TOKENS)
    try:
        if asking.messages is None:
            ids = prompts.encode(asking.prompt or "", asking.add_special_tokens is not False, limit)
        else:
            messages = template_messages(asking.messages, prompts.markup)
            tools = template_tools(asking.tools or [], prompts.markup)
            pieces = prompts.render(messages, tools, asking.chat_template_kwargs, asking.add_generation_prompt)
            ids = prompts.encode_chat(pieces, limit)
        if len(ids) > limit:
            raise TooLong
    except TooLong:
        raise Refusal(400, f"The text has over {limit} tokens. Send it in parts.", "prompt") from None
    return {"count": len(ids), "max_model_len": served.context, "tokens": ids}


def detokenize(served: Served, asking: Detokenize) -> Json:
    served.check_name(asking.model)
    ids, limit = asking.tokens, max(served.context, MAX_TOKENS)
    if len(ids) > limit or min(ids, default=0) < 0 or max(ids, default=0) >= served.vocabulary:
        raise Refusal(400, f"Send up to {limit} tokens, with ids under {served.vocabulary}.", "tokens")
    return {"prompt": served.detokenizer.backend.decode(ids, skip_special_tokens=False)}
