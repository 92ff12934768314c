"""Dropping a client that has stopped reading. It would keep its place for ever, and the server could not stop."""

import asyncio
from typing import cast

from uvicorn.protocols.http.auto import AutoHTTPProtocol

STALL_SECONDS = 30.0


class Connection(AutoHTTPProtocol):  # type: ignore[valid-type,misc]
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._own_transport = cast(asyncio.Transport, transport)
        self._own_transport.set_write_buffer_limits(0)  # closing waits for even one byte that is left
        super().connection_made(transport)

    def pause_writing(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(STALL_SECONDS, self._own_transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._stop_timer()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
