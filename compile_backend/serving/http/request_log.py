"""A line in the log for each request, with nothing that the client wrote."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

_POLLED = ("/health", "/metrics")
_HUNG_UP = 499  # as in nginx


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, start = _HUNG_UP, time.perf_counter()

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        if scope["path"] in _POLLED:
            return await self._app(scope, receive, send)
        try:
            await self._app(scope, receive, noting)
        except Exception:
            status = 500
            raise
        finally:
            fields = {"route": getattr(scope.get("route"), "path", "-"), "status": status}
            fields["seconds"] = f"{time.perf_counter() - start:.3f}"
            if (builder := scope.get("builder")) is not None:
                fields |= {"id": builder.id, "model": builder.model, "prompt_tokens": builder.num_prompt_tokens}
                fields |= {"cached_tokens": builder.num_cached_tokens, "new_tokens": builder.num_new_tokens}
                fields["finish"] = ",".join(sorted({choice.finish or "abort" for choice in builder.choices.values()}))
            logger.info(" ".join(f"{name}={value}" for name, value in fields.items()))
