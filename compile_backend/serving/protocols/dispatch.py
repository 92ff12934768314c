"""From any protocol's request, by way of an internal one, to the builder of its response."""

from collections.abc import Callable

from accelerate_awq.serving.processing.request_processor import RequestProcessor
from accelerate_awq.serving.processing.response_builder import ResponseBuilder
from accelerate_awq.serving.protocols.completions import ChatBuilder, CompletionBuilder
from accelerate_awq.serving.protocols.messages import MessagesBuilder
from accelerate_awq.serving.protocols.messages_request import MessagesRequest
from accelerate_awq.serving.protocols.responses import ResponsesBuilder
from accelerate_awq.serving.protocols.responses_request import ResponsesRequest
from accelerate_awq.serving.request import Body, ChatRequest, CompletionRequest, SamplingFields


def start_response(
    processor: RequestProcessor, request: Body, cache_scope: Callable[[SamplingFields], str]
) -> ResponseBuilder:
    detokenizer = processor.detokenizer
    if isinstance(request, CompletionRequest):
        return CompletionBuilder(detokenizer, request, processor.process_completion(request, cache_scope(request)))
    chat = request.as_chat() if isinstance(request, ResponsesRequest | MessagesRequest) else request
    assert isinstance(chat, ChatRequest)
    engine_request = processor.process_chat(chat, cache_scope(chat))
    if isinstance(request, ResponsesRequest):
        return ResponsesBuilder(detokenizer, chat, engine_request, request)
    if isinstance(request, MessagesRequest):
        return MessagesBuilder(detokenizer, chat, engine_request)
    return ChatBuilder(detokenizer, chat, engine_request)
