"""Ctrl-C at a moment that suits: after the bookkeeping that it would leave half done.

Python runs signal handlers in the main thread only, so in any other thread all of this does nothing.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

Result = TypeVar("Result")


class _Gate:
    """Stands in for SIGINT's handler. While it is closed, the signal waits."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler
        self.is_open = False
        self.is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = True
        self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self.is_open and self.is_pending:
            self.is_pending = False
            self.handler(signal.SIGINT, frame)


@contextmanager
def deferred() -> Iterator[None]:
    """A SIGINT during this block reaches its handler at the end."""
    handler = _handler()
    if handler is None:
        yield
        return
    gate = handler if isinstance(handler, _Gate) else _Gate(handler)
    was_open = gate.is_open or gate is not handler
    gate.is_open = False
    if gate is not handler:
        signal.signal(signal.SIGINT, gate)
    try:
        yield
    finally:
        if gate is not handler and _handler() is gate:  # the caller's code may have set another
            signal.signal(signal.SIGINT, gate.handler)
        gate.is_open = was_open
        gate.deliver()


def allowed(work: Callable[[], Result]) -> Result:
    """Inside `deferred`, let SIGINT interrupt `work`. As a `with` block, this could be interrupted on its way out."""
    gate = _handler()
    if not isinstance(gate, _Gate):
        return work()
    was_open = gate.is_open
    try:
        gate.is_open = True
        gate.deliver()
        return work()
    finally:
        gate.is_open = was_open


def _handler() -> Callable[[int, FrameType | None], object] | None:
    """The Python function that SIGINT would call in this thread."""
    if threading.current_thread() is not threading.main_thread():
        return None
    handler = signal.getsignal(signal.SIGINT)
    return handler if callable(handler) else None
