"""The routes, and what guards them."""

import asyncio
import hmac
import json
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from fastapi import Depends, FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.serving.admission import Served
from accelerate_awq.serving.answers import Answer
from accelerate_awq.serving.protocol import Chat, Completion, Refusal, parse
from accelerate_awq.serving.service import Inbox, Service
from accelerate_awq.serving.text import spelling

MAX_BODY_BYTES = 4 << 20
_QUICK_BODY_BYTES = 16 << 10  # a longer text is tokenised in a thread, so that streams go on meanwhile
_BODY_SECONDS = 30
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def create_app(served: Served, service: Service, api_key: str | None) -> FastAPI:
    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), api_key.encode())
        ):
            raise Refusal(401, "Send the server's API key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    app, guarded = FastAPI(openapi_url=None), [Depends(check_key)]
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "accelerate-awq"}
    card["max_model_len"] = served.context
    spell = cache(partial(spelling, served.tokenizer))

    async def reply(kind: Callable[[bytes], Chat | Completion], request: Request) -> Response:
        def admit() -> _Reply:
            seqs = served.sequences_for(asking := kind(body))
            return _Reply(service, seqs, Answer(served, asking, seqs, spell), bool(asking.stream))

        body = await _json_body(request)
        service.check_room(1)
        return admit() if len(body) < _QUICK_BODY_BYTES else await asyncio.to_thread(admit)

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat(request: Request) -> Response:
        return await reply(partial(parse, Chat), request)

    @app.post("/v1/completions", dependencies=guarded)
    async def complete(request: Request) -> Response:
        return await reply(partial(parse, Completion), request)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def model(name: str) -> Response:
        served.check_name(name)
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        if service.failure is not None:
            service.check_room(1)
        blocks, preemptions = service.engine.blocks, service.engine.scheduler.num_preemptions
        used = 1 - blocks.num_free / blocks.num_blocks
        return JSONResponse({"status": "ok", "requests": service.load, "cache_used": used, "preemptions": preemptions})

    async def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{error.detail}. POST to /v1/chat/completions or /v1/completions.")
        return (
            error if isinstance(error, Refusal) else Refusal(500, "The server failed; its log says why.")
        ).response()

    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


async def _json_body(request: Request) -> bytes:
    async def read() -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        return bytes(body)

    too_large = Refusal(413, f"A body may have {MAX_BODY_BYTES >> 20} MB. Send less at a time.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    # A web page can post other types to a server on loopback without asking it first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(400, "Send JSON, with the header `Content-Type: application/json`.")
    try:
        return await asyncio.wait_for(read(), _BODY_SECONDS)
    except (ClientDisconnect, asyncio.TimeoutError) as error:
        raise Refusal(408, "The body did not arrive whole. Send the request again.") from error


class _Reply(Response):
    """Its sequences run only while it is being sent, so however that ends, they end too."""

    def __init__(self, service: Service, seqs: list[Sequence], answer: Answer, streams: bool) -> None:
        super().__init__()
        self._service, self._seqs, self._answer, self._streams = service, seqs, answer, streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._service.answering(self._seqs) as inbox:
            sending = self._stream(inbox, send) if self._streams else self._whole(inbox, scope, receive, send)
            tasks = [asyncio.ensure_future(work) for work in (sending, hang_up())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        for task in done:
            task.result()

    async def _next(self, inbox: Inbox) -> dict[str, Any] | None:
        if (output := await inbox.get()).token is None:
            raise Refusal(500, "The model failed on this request; the server's log says why.")
        chunk = self._answer.take(output)
        if output.finish_reason is None and self._answer.has_ended(output.seq):  # at one of the request's stop strings
            self._service.abort([output.seq])
        return chunk

    async def _whole(self, inbox: Inbox, scope: Scope, receive: Receive, send: Send) -> None:
        while not self._answer.is_finished:
            await self._next(inbox)
        await JSONResponse(self._answer.ending())(scope, receive, send)

    async def _stream(self, inbox: Inbox, send: Send) -> None:
        async def emit(chunk: dict[str, Any] | None) -> None:
            if chunk is not None:
                line = f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"
                await send({"type": "http.response.body", "body": line.encode(), "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not self._answer.is_finished:
                await emit(await self._next(inbox))
            await emit(self._answer.ending())
        except Refusal as refusal:
            await emit(refusal.body)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
