"""Sending an answer, in slices, so that the event loop is never held for long."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from itertools import chain

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from accelerate_awq.serving.answers import Answer
from accelerate_awq.serving.async_engine import Service
from accelerate_awq.serving.grammar import GrammarError
from accelerate_awq.serving.output_queue import Inbox
from accelerate_awq.serving.protocol import Json
from accelerate_awq.serving.refusal import Refusal

_SLICE = 64 << 10  # characters
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_JSON_HEADERS = [(b"content-type", b"application/json")]

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Reply(Response):
    """Its sequences run only while it is being sent, so however that ends, they end too."""

    def __init__(self, service: Service, answer: Answer) -> None:
        super().__init__()
        self._service, self._answer = service, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        scope["answer"] = self._answer  # for the log
        with self._service.answering(self._answer) as inbox:
            sending = self._stream(inbox, send) if self._answer.streams else self._whole(inbox, send)
            tasks = [asyncio.ensure_future(work) for work in (sending, hang_up())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        for task in done:
            task.result()

    async def _next(self, inbox: Inbox) -> list[Json]:
        seq, token, reason = output = await inbox.get()
        if (choice := self._answer.choices[seq]).finish:
            return []
        if token is None:
            choice.finish = "error"
            if isinstance(seq.error, GrammarError):
                raise Refusal(400, f"The schema cannot be followed further: {seq.error}. Simplify it.")
            raise Refusal(500, "The model failed on this request; the server's log says why.")
        events = self._answer.take(output)
        if reason is None and choice.finish:  # as at one of the request's stop strings
            self._service.abort([seq])
        return events

    async def _whole(self, inbox: Inbox, send: Send) -> None:
        while not self._answer.is_finished:
            await self._next(inbox)
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        await _write(send, _pieces(self._answer.whole()), is_last=True)

    async def _stream(self, inbox: Inbox, send: Send) -> None:
        async def emit(events: list[Json]) -> None:
            for event in events:
                name = f"event: {event['type']}\n" if "type" in event else ""
                pieces = _pieces(event) if answer.has_logprobs else [_encode(event)]
                await _write(send, chain([name, "data: "], pieces, ["\n\n"]))

        answer = self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await emit(answer.first_events())
            while not answer.is_finished:
                await emit(await self._next(inbox))
            await emit(answer.last_events())
        except Refusal as refusal:
            await emit([answer.error_event(refusal)])
        await _write(send, [answer.trailer], is_last=True)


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
