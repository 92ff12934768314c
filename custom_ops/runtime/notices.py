"""What the user is told along the way: progress of long steps, and fallbacks."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.utils.tqdm import tqdm


class FallbackWarning(UserWarning):
    """Something that should have been fast failed, and a slower, correct path took over."""


@contextmanager
def long_step(description: str) -> Iterator[None]:
    """Show a running clock on stderr once the block has taken a second.

    Whatever silences Hugging Face's progress bars silences this too.
    """
    finished = threading.Event()
    with tqdm(desc=description, bar_format="{desc} [{elapsed}]", delay=0.9, miniters=0) as bar:

        def tick() -> None:
            while not finished.wait(1):
                bar.update(0)
                if not sys.stderr.isatty():  # a log needs the start and the end only
                    break

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield
        finally:
            finished.set()
            clock.join()


def first_line(error: BaseException) -> str:
    """The gist of an exception, short enough for a report."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
