"""Text to calibrate or evaluate on: the shipped one or the user's, as windows of token ids."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.model_patches.quantize.excerpts import excerpts, naming_faults, read_whole

Document = str | list[dict[str, Any]]  # a text, or chat messages

_SHIPPED = Path(__file__).with_name("texts")
HELD_OUT = _SHIPPED / "held_out.txt"
MIN_CALIBRATION_TOKENS, MAX_CALIBRATION_TOKENS = 512, 65536
_CALIBRATION_WINDOW = 512
_MAX_CHARACTERS_PER_TOKEN, _EXCERPTS = 8, 32
_COMMA = re.compile(r"\s*(,\s*|$)")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def read_documents(file: Path, most_tokens: int = MAX_CALIBRATION_TOKENS) -> list[Document]:
    """A text file is one document. In JSON Lines, or a JSON list, each entry is one.

    Of a file with far more than `most_tokens`, evenly spaced excerpts are read; of such a JSON list, the first entries.
    """
    is_json, budget = file.suffix.lower() in (".jsonl", ".ndjson", ".json"), _budget(most_tokens)
    with naming_faults(file):
        if file.stat().st_size > 2 * budget and (sample := _sample(file, budget, is_json)):
            return sample
        text = read_whole(file)
    if not text.strip():
        raise ValueError(f"{file} is empty. Give a file with text in it.")
    if not is_json:
        return [text]
    try:
        whole = json.loads(text)
    except ValueError:
        return [_line(line, f"Line {n} of {file}") for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    return _entries(whole, file)


def _budget(most_tokens: int) -> int:
    """In characters."""
    return _MAX_CHARACTERS_PER_TOKEN * max(most_tokens, MAX_CALIBRATION_TOKENS)


def _sample(file: Path, budget: int, is_json: bool) -> list[Document]:
    """Empty for a file that is one JSON value and no list of documents."""
    if not is_json:
        return [text for _, text in excerpts(file, _EXCERPTS, budget // _EXCERPTS, whole_lines=False)]
    [(_, start)] = excerpts(file, 1, budget, whole_lines=False)
    if entries := _first_entries(start):
        return _entries(entries, file)
    try:
        json.loads(start.lstrip().partition("\n")[0])
    except ValueError:
        return []
    return [
        _line(line, f"A line after byte {at} of {file}")
        for at, text in excerpts(file, _EXCERPTS, budget // _EXCERPTS, whole_lines=True)
        for line in text.split("\n")
        if line.strip()
    ]


def _first_entries(start: str) -> list[object]:
    """The whole entries of a JSON list that goes on after `start`."""
    entries: list[object] = []
    separator = re.match(r"\s*\[\s*", start)
    while separator:
        try:
            entry, end = json.JSONDecoder().raw_decode(start, separator.end())
        except ValueError:
            return entries
        entries.append(entry)
        separator = _COMMA.match(start, end)
    return []


def _entries(whole: object, file: Path) -> list[Document]:
    if isinstance(whole, list) and not _are_messages(whole):
        return [_document(entry, f"Entry {number} of {file}") for number, entry in enumerate(whole, 1)]
    return [_document(whole, str(file))]


def _line(line: str, where: str) -> Document:
    try:
        return _document(json.loads(line), where)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where} is not JSON ({error.msg}). For plain text use .txt.") from error


def calibration_windows(tokenizer: Any, documents: Sequence[Document] | None, longest: int) -> list[Tensor]:
    if documents is None:
        documents = [*read_documents(_SHIPPED / "calibration.txt"), *read_documents(_SHIPPED / "conversations.jsonl")]
    elif isinstance(documents, str | Path):
        raise TypeError("calibration takes a list of strings. Read the file first, or put the one text in a list.")
    checked = [_document(entry, f"Entry {number} of calibration") for number, entry in enumerate(documents, 1)]
    found = windows(tokenizer, checked, min(_CALIBRATION_WINDOW, longest), MAX_CALIBRATION_TOKENS)
    if (count := sum(map(len, found))) < MIN_CALIBRATION_TOKENS:
        raise ValueError(
            f"The calibration text has {count} tokens, and at least {MIN_CALIBRATION_TOKENS} are needed. "
            "Give more (10,000 are plenty), or leave it out to use the text that comes with this package."
        )
    return found


def windows(tokenizer: Any, documents: Sequence[Document], length: int, most_tokens: int) -> list[Tensor]:
    """The documents end to end, cut to `length`. Of too many windows, evenly spaced ones are kept."""
    first = getattr(tokenizer, "bos_token_id", None)
    start = [first] if first is not None and tokenizer("a")["input_ids"][:1] == [first] else []
    ids: list[int] = []
    for text in _thinned(tokenizer, documents, _budget(most_tokens)):
        own = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        ids += own[len(start) :] if own[:1] == start else own
    step = length - len(start)
    firsts = range(0, len(ids) - 1, step)
    count = min(len(firsts), max(most_tokens // length, 1))
    kept = (firsts[index * len(firsts) // count] for index in range(count))
    return [torch.tensor(start + ids[at : at + step]) for at in kept]


def _thinned(tokenizer: Any, documents: Sequence[Document], budget: int) -> Iterator[str]:
    """Evenly spaced pieces, where there is far too much: a tokenizer needs many times a text's size in memory."""
    sizes = [len(each) if isinstance(each, str) else sum(len(turn["content"]) for turn in each) for each in documents]
    if (total := sum(sizes)) <= 2 * budget:
        yield from (_as_text(tokenizer, document) for document in documents)
        return
    length = budget // _EXCERPTS
    pieces = ((each, at, size) for each, size in zip(documents, sizes, strict=True) for at in range(0, size, length))
    for document, at, size in islice(pieces, 0, None, total // budget):
        text = _as_text(tokenizer, document)
        yield text if size <= length else text[at : at + length]


def _document(entry: Any, where: str) -> Document:
    if isinstance(entry, dict):
        fields = {str(key).lower(): value for key, value in entry.items()}
        entry = next((fields[key] for key in ("messages", "conversations", "text") if key in fields), None)
    if isinstance(entry, str):
        return entry
    if not _are_messages(entry):
        raise ValueError(
            f'{where} is neither text nor a conversation. Write a string, {{"text": ...}} or '
            '{"messages": [{"role": ..., "content": ...}]}.'
        )
    turns = (
        turn if "role" in turn else {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
        for turn in entry
    )
    return [turn | {"content": _text_of(turn.get("content"))} for turn in turns]


def _text_of(content: object) -> str:
    """Beside a call of a tool it is null, and beside a picture it is a list of parts."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    return "\n".join(filter(None, (_text_of(part.get("text") if isinstance(part, dict) else part) for part in content)))


def _are_messages(entry: Any) -> bool:
    def is_turn(turn: Any) -> bool:
        kinds = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
        return isinstance(turn, dict) and any(turn.keys() >= kind for kind in kinds)

    return isinstance(entry, list) and bool(entry) and all(map(is_turn, entry))


def _as_text(tokenizer: Any, document: Document) -> str:
    if isinstance(document, str):
        return document.strip("\n") + "\n\n"
    if tokenizer.chat_template:
        from jinja2 import TemplateError

        try:
            return str(tokenizer.apply_chat_template(document, tokenize=False))
        except (TemplateError, TypeError):  # some have no system role, or want other calls of tools
            pass
    return "".join(f"{turn['content']}\n\n" for turn in document)
