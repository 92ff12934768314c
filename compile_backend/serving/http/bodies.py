"""Reading a request's body, within limits on its size, on its time, and on all bodies together."""

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.request import Kind, parse

MAX_BODY_BYTES = 4 << 20
MAX_HELD_BYTES = 64 << 20
# For a model that takes images. What is not an image stays within `MAX_BODY_BYTES`.
MAX_BODY_BYTES_WITH_IMAGES = 32 << 20
MAX_HELD_BYTES_WITH_IMAGES = 256 << 20
SMALL_BODY_BYTES = 64 << 10
_BODY_SECONDS = 30


class BodyBudget:
    """Counts a large body from its arrival to its answer's end. Small ones are bounded by the connections."""

    def __init__(self, app: ASGIApp, takes_images: bool = False) -> None:
        self._app = app
        self._limit = MAX_HELD_BYTES_WITH_IMAGES if takes_images else MAX_HELD_BYTES
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = counted = 0

        async def counting() -> Message:
            nonlocal arrived, counted
            message = await receive()
            arrived += len(message.get("body", b""))
            more = max(arrived - SMALL_BODY_BYTES, 0) - counted
            if self._held + more > self._limit:
                self._held -= counted  # at once, or bodies that arrive side by side would all be refused
                counted = 0
                problem = "The server holds too many large requests. Try again in a moment."
                raise APIError(429, problem, code="rate_limit_exceeded")
            self._held += more
            counted += more
            return message

        try:
            await self._app(scope, counting, send)
        finally:
            self._held -= counted


async def json_body(request: Request, takes_images: bool) -> bytes:
    limit = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    # A web page can post other types to a server on loopback without asking it first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise APIError(400, "Send JSON, with the header `Content-Type: application/json`.")
    try:
        return await asyncio.wait_for(_read(request, limit), _BODY_SECONDS)
    except (ClientDisconnect, asyncio.TimeoutError) as error:
        raise APIError(408, "The body did not arrive whole. Send the request again.") from error


def parse_with_images(kind: type[Kind], body: bytes) -> tuple[Kind, bool]:
    """The request, and whether it has images."""
    too_much_text = APIError(413, f"A body may have {MAX_BODY_BYTES >> 20} MB beside its images. Send less at a time.")
    if len(body) > MAX_BODY_BYTES and body.count(b",") > MAX_BODY_BYTES // 2:  # before the parser builds so many items
        raise too_much_text
    fields = parse(kind, body)
    urls = fields.image_urls
    if len(body) - sum(map(len, urls)) > MAX_BODY_BYTES:
        raise too_much_text
    return fields, bool(urls)


async def _read(request: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise _too_large(limit)
        return bytes(body)
    finally:
        body.clear()  # an error's traceback would keep it until the next collection


def _too_large(limit: int) -> APIError:
    return APIError(413, f"A body may have {limit >> 20} MB. Send less at a time.")
