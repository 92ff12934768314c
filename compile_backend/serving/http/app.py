"""The routes of a server whose model generates."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from fastapi import Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import JSONResponse, Response

from accelerate_awq.serving.async_engine import AsyncEngine
from accelerate_awq.serving.http.access import Access
from accelerate_awq.serving.http.bodies import SMALL_BODY_BYTES, json_body, parse_with_images
from accelerate_awq.serving.http.guards import add_guards
from accelerate_awq.serving.http.streaming import EngineResponse
from accelerate_awq.serving.processing.request_processor import RequestProcessor
from accelerate_awq.serving.processing.response_builder import ResponseBuilder
from accelerate_awq.serving.protocols import tokenize as tokens
from accelerate_awq.serving.protocols.dispatch import start_response
from accelerate_awq.serving.protocols.messages_request import CountTokensRequest, MessagesRequest
from accelerate_awq.serving.protocols.responses_request import ResponsesRequest
from accelerate_awq.serving.request import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Json,
    Kind,
    TokenizeRequest,
    parse,
)

Result = TypeVar("Result")


def create_app(processor: RequestProcessor, service: AsyncEngine, access: Access, address: str) -> FastAPI:
    """For a server that listens on `address`."""

    async def check_key(request: Request) -> None:
        access.check_key(request.headers)

    app, guarded, created = FastAPI(openapi_url=None), [Depends(check_key)], int(time.time())
    # Requests are read in threads, so that streams go on. Few large ones go at a time, and they hold up no small one.
    small, large = ThreadPoolExecutor(8), ThreadPoolExecutor(2)
    for_images = ThreadPoolExecutor(2)  # a small file can take long to decode
    takes_images = processor.images is not None

    async def read(request: Request, kind: type[Kind], work: Callable[[Kind], Result]) -> Result:
        body = await json_body(request, takes_images)
        pool = small if len(body) < SMALL_BODY_BYTES else large
        run = asyncio.get_running_loop().run_in_executor
        if not takes_images:
            return await run(pool, lambda: work(parse(kind, body)))
        fields, has_images = await run(pool, parse_with_images, kind, body)
        return await run(for_images if has_images else pool, work, fields)

    async def generate(request: Request, kind: type[Kind]) -> Response:
        def start(fields: Kind) -> ResponseBuilder:
            service.check_room(1)
            return start_response(processor, fields, partial(access.cache_scope, request.headers))

        return EngineResponse(service, await read(request, kind, start))

    def card(name: str) -> Json:
        found = {"id": name, "object": "model", "created": created, "owned_by": "accelerate-awq"}
        return found | {
            "max_model_len": processor.context,
            "parent": None if name == processor.names[0] else processor.names[0],
        }

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat(request: Request) -> Response:
        return await generate(request, ChatRequest)

    @app.post("/v1/completions", dependencies=guarded)
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionRequest)

    @app.post("/v1/responses", dependencies=guarded)
    async def respond(request: Request) -> Response:
        return await generate(request, ResponsesRequest)

    @app.post("/v1/messages", dependencies=guarded)
    async def messages(request: Request) -> Response:
        return await generate(request, MessagesRequest)

    @app.post("/v1/messages/count_tokens", dependencies=guarded)
    async def count_tokens(request: Request) -> Response:
        def count(fields: CountTokensRequest) -> Response:
            return JSONResponse({"input_tokens": len(tokens.chat_tokens(processor, fields.as_chat()))})

        return await read(request, CountTokensRequest, count)

    @app.post("/tokenize", dependencies=guarded)
    async def tokenize(request: Request) -> Response:
        return await read(request, TokenizeRequest, lambda fields: JSONResponse(tokens.tokenize(processor, fields)))

    @app.post("/detokenize", dependencies=guarded)
    async def detokenize(request: Request) -> Response:
        return await read(request, DetokenizeRequest, lambda fields: JSONResponse(tokens.detokenize(processor, fields)))

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(card, processor.names))})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def model(name: str) -> Response:
        return JSONResponse(card(processor.check_name(name)))

    @app.get("/health")
    async def health() -> Response:
        if service.failure is not None:
            service.check_room(1)
        stats = service.stats()
        used = stats.held_tokens / stats.cache_tokens
        preemptions = stats.num_preemptions
        return JSONResponse({"status": "ok", "requests": service.load, "cache_used": used, "preemptions": preemptions})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = "/v1/chat/completions, /v1/completions, /v1/responses or /v1/messages"
    add_guards(app, access, address, routes, takes_images)
    return app
