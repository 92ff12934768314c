"""Sending a response, in slices, so that the event loop is never held for long."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from itertools import chain

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from accelerate_awq.serving.async_engine import AsyncEngine
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.output_queue import OutputQueue
from accelerate_awq.serving.processing.response_builder import ResponseBuilder
from accelerate_awq.serving.request import Json
from accelerate_awq.serving.structured_output.grammar import GrammarError

KEEP_ALIVE_SECONDS = 5.0  # a stream is silent for at most twice as long

_SLICE = 64 << 10  # characters
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_JSON_HEADERS = [(b"content-type", b"application/json")]

_encode = json.JSONEncoder(separators=(",", ":")).encode


class EngineResponse(Response):
    """Its sequences run only while it is being sent, so however that ends, they end too."""

    def __init__(self, service: AsyncEngine, builder: ResponseBuilder) -> None:
        super().__init__()
        self._service, self._builder = service, builder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        scope["builder"] = self._builder  # for the log
        with self._service.answering(self._builder) as inbox:
            sending = self._stream(inbox, send) if self._builder.streams else self._whole(inbox, send)
            tasks = [asyncio.ensure_future(work) for work in (sending, hang_up())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        for task in done:
            task.result()

    async def _next(self, inbox: OutputQueue) -> list[Json]:
        seq, token, reason = output = await inbox.get()
        if (choice := self._builder.choices[seq]).finish:
            return []
        if token is None:
            choice.finish = "error"
            if isinstance(seq.error, GrammarError):
                raise APIError(400, f"The schema cannot be followed further: {seq.error}. Simplify it.")
            raise APIError(500, "The model failed on this request; the server's log says why.")
        events = self._builder.take(output)
        if reason is None and choice.finish:  # as at one of the request's stop strings
            self._service.abort([seq])
        return events

    async def _whole(self, inbox: OutputQueue, send: Send) -> None:
        while not self._builder.is_finished:
            await self._next(inbox)
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        await _write(send, _pieces(self._builder.whole()), is_last=True)

    async def _stream(self, inbox: OutputQueue, send: Send) -> None:
        builder = self._builder
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        stream = _EventStream(builder, send)
        keeping_alive = asyncio.ensure_future(stream.keep_alive())
        try:
            await stream.emit(builder.first_events())
            while not builder.is_finished:
                await stream.emit(await self._next(inbox))
            await stream.emit(builder.last_events())
        except APIError as error:
            await stream.emit([builder.error_event(error)])
        finally:
            keeping_alive.cancel()
        await _write(send, [builder.trailer], is_last=True)


class _EventStream:
    """Server-sent events. Clients give up on a silent stream, as during a long prompt or in the queue."""

    def __init__(self, builder: ResponseBuilder, send: Send) -> None:
        self._builder = builder
        self._send = send
        self._lock = asyncio.Lock()  # nothing may come between the slices of an event
        self._was_silent = True

    async def emit(self, events: list[Json]) -> None:
        if not events:
            return
        async with self._lock:
            self._was_silent = False
            for event in events:
                name = f"event: {event['type']}\n" if "type" in event else ""
                pieces = _pieces(event) if self._builder.has_logprobs else [_encode(event)]
                await _write(self._send, chain([name, "data: "], pieces, ["\n\n"]))

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._was_silent and not self._lock.locked():
                events = self._builder.keep_alive_events()
                if events:
                    await self.emit(events)
                else:
                    async with self._lock:
                        await _write(self._send, [": keep-alive\n\n"])
            self._was_silent = True


async def _write(send: Send, pieces: Iterable[str], is_last: bool = False) -> None:
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) >= _SLICE:
            body, held, size = "".join(held).encode(), [], 0
            for start in range(0, len(body), 2 * _SLICE):
                await send({"type": "http.response.body", "body": body[start : start + 2 * _SLICE], "more_body": True})
                await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": "".join(held).encode(), "more_body": not is_last})


def _pieces(item: object) -> Iterator[str]:
    """As JSON. An iterator becomes an array, an item at a time."""
    try:
        yield _encode(item)
    except TypeError:  # there is an iterator in it
        if isinstance(item, dict):
            for index, (name, value) in enumerate(item.items()):
                yield f"{',' if index else '{'}{_encode(name)}:"
                yield from _pieces(value)
            yield "}"
        elif isinstance(item, list | Iterator):
            yield "["
            for index, value in enumerate(item):
                yield "," if index else ""
                yield from _pieces(value)
            yield "]"
        else:
            raise
