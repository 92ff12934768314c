"""Reading a text file in UTF-8, 16 or 32: all of it, or only parts that are spread over it."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_BLOCK = 4096


@contextmanager
def naming_faults(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{file} cannot be read ({error.strerror}). Name a text or JSON Lines file.") from error
    except UnicodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def read_whole(file: Path) -> str:
    content = file.read_bytes()
    return _checked(content.decode(json.detect_encoding(content)))


def excerpts(file: Path, count: int, length: int, whole_lines: bool) -> Iterator[tuple[int, str]]:
    """Up to `count` texts of about `length` characters that do not overlap, each with the byte at which it starts."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        reached = 0
        for index in range(count):
            start = max(size * index // count, reached) // 4 * 4
            parts, kept, is_at_line = [], 0, not whole_lines or not start
            for block in _blocks(stream, start):
                if not is_at_line:
                    _, newline, block = block.partition("\n")
                    is_at_line = bool(newline)
                if kept >= length and (not whole_lines or "\n" in block):
                    parts.append(block.partition("\n")[0] * whole_lines)
                    break
                parts.append(block)
                kept += len(block)
            reached = stream.tell()
            if text := "".join(parts):
                yield start, _checked(text)


def _blocks(stream: BinaryIO, start: int) -> Iterator[str]:
    """From the first whole character after `start`."""
    stream.seek(0)
    mark = stream.read(4)
    decoder = codecs.getincrementaldecoder(json.detect_encoding(mark))()
    stream.seek(start)
    if start:
        decoder.decode(mark)
        state, first = (b"", decoder.getstate()[1]), stream.read(8)  # this keeps the byte order
        for skipped in (0, 2, 1, 3):  # an odd number would shift UTF-16 without an error
            decoder.setstate(state)
            with suppress(UnicodeError):
                decoder.decode(first[skipped:])
                break
        decoder.setstate(state)
        stream.seek(start + skipped)
    while block := stream.read(_BLOCK):
        yield decoder.decode(block)


def _checked(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it holds zero bytes")
    return text.replace("\r\n", "\n").replace("\r", "\n")
