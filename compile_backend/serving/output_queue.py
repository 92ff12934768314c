"""The outputs that an answer has not sent yet. A request waits while it has too many."""

import asyncio
from collections.abc import Callable

from accelerate_awq.engine import Output

MAX_UNSENT = 1 << 16  # tokens and their alternatives


class OutputQueue:
    def __init__(self, alternatives: int, pause: Callable[[bool], None]) -> None:
        """`pause` stops the request's sequences, or lets them go on."""
        self._queue: asyncio.Queue[Output] = asyncio.Queue()
        self._most = MAX_UNSENT // (alternatives + 1)
        self._pause = pause
        self._is_paused = False

    def put(self, output: Output) -> None:
        self._queue.put_nowait(output)
        if not self._is_paused and self._queue.qsize() >= self._most:
            self._is_paused = True
            self._pause(True)

    async def get(self) -> Output:
        if self._is_paused and self._queue.empty():
            self._is_paused = False
            self._pause(False)
        if self._queue.qsize() % 16 == 15:  # a queue that has items does not wait
            await asyncio.sleep(0)
        return await self._queue.get()
