"""Bounds on connections: their number, the time for headers, and the time for which a client may stop reading."""

import asyncio
import sys
from typing import cast

from uvicorn.protocols.http.auto import AutoHTTPProtocol

STALL_SECONDS = 30.0
HEADER_SECONDS = 20.0
SPARE_CONNECTIONS = 512  # beyond one for each answer that the server has room for
_OTHER_FILES = 2560  # the process's own, and the connections that are accepted in one go before any is counted


class Connection(AutoHTTPProtocol):  # type: ignore[valid-type,misc]
    max_connections = SPARE_CONNECTIONS
    _stall_timer: asyncio.TimerHandle | None = None
    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._own_transport = cast(asyncio.Transport, transport)
        self._own_transport.set_write_buffer_limits(0)  # closing waits for even one byte that is left
        self.last_heard = asyncio.get_running_loop().time()
        super().connection_made(transport)
        self._await_headers()
        if len(self.connections) > self.max_connections:
            waiting = (other for other in self.connections if not other.is_being_answered)
            min(waiting, key=lambda other: other.last_heard).drop()

    def data_received(self, data: bytes) -> None:
        self.last_heard = asyncio.get_running_loop().time()
        super().data_received(data)
        if not self._has_request:
            self._await_headers()
        elif self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None

    def pause_writing(self) -> None:
        self._stall_timer = asyncio.get_running_loop().call_later(STALL_SECONDS, self.drop)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._stall_timer, self._header_timer):
            if timer is not None:
                timer.cancel()
        super().connection_lost(exc)

    def drop(self) -> None:
        self.connections.discard(self)
        self._own_transport.abort()

    @property
    def is_being_answered(self) -> bool:
        return self._has_request and not self.cycle.more_body

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _await_headers(self) -> None:
        """Further bytes do not buy further time."""
        if self._header_timer is None:
            self._header_timer = asyncio.get_running_loop().call_later(HEADER_SECONDS, self.drop)


def connection_class(num_answers: int) -> type[Connection]:
    """For a server with room for so many answers. Raises the process's limit on open files as far as that needs."""
    most = num_answers + SPARE_CONNECTIONS
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        allowed = most + _OTHER_FILES if hard == resource.RLIM_INFINITY else min(most + _OTHER_FILES, hard)
        if soft != resource.RLIM_INFINITY and soft < allowed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        most = min(most, allowed * 3 // 4)
    return type("Connection", (Connection,), {"max_connections": most})
