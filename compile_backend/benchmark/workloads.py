"""The prompts that `bench-serve` sends."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Each is one token in the usual vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work night point home water room mother area money story "
    "month book eye job word business side kind head house friend father power hour game line end law car city name"
)
_CHARACTERS_PER_TOKEN = 4
_MAX_CHARACTERS = 4096  # of a prompt, and of an answer


@dataclass(frozen=True)
class Prompt:
    text: str
    new_tokens: int


def synthetic(count: int, length: int, new_tokens: int, luck: random.Random) -> list[Prompt]:
    """No two start alike, so a server's cache of prefixes does not help it."""
    words = _WORDS.split()
    return [Prompt(" ".join(luck.choices(words, k=length)), new_tokens) for _ in range(count)]


def sharegpt(file: Path) -> list[Prompt]:
    """Each conversation's first question, with about as many new tokens as its first answer has."""
    try:
        text = (raw := file.read_bytes()).decode(json.detect_encoding(raw))
        is_list = text.lstrip().startswith("[")
        entries = json.loads(text) if is_list else [json.loads(line) for line in text.split("\n") if line.strip()]
        pairs = [_first_exchange(entry["conversations"]) for entry in entries]
    except OSError as error:
        raise ValueError(f"{file} cannot be read ({error.strerror}). Name a ShareGPT file.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        shape = '[{"conversations": [{"from": "human", "value": ...}, {"from": "gpt", "value": ...}]}]'
        raise ValueError(f"{file} is not in ShareGPT's format ({cause}). Write {shape} in UTF-8.") from error
    usable = [pair for pair in pairs if pair and all(0 < len(turn) <= _MAX_CHARACTERS for turn in pair)]
    if not usable:
        raise ValueError(f"{file} has no question and answer of up to {_MAX_CHARACTERS} characters each. Use another.")
    return [Prompt(question, max(len(answer) // _CHARACTERS_PER_TOKEN, 2)) for question, answer in usable]


def _first_exchange(turns: list[dict[str, Any]]) -> tuple[str, ...]:
    speakers = [str(turn["from"]).strip().lower() for turn in turns[:-1]]
    start = next((index for index, speaker in enumerate(speakers) if speaker in ("human", "user")), len(turns))
    values = [turn["value"] for turn in turns[start : start + 2]]
    return tuple(values) if all(isinstance(value, str) for value in values) else ()
