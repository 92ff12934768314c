"""Text to calibrate or evaluate on: the shipped one or the user's, as windows of token ids."""

import codecs
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Document = str | list[dict[str, Any]]  # a text, or chat messages

_SHIPPED = Path(__file__).with_name("texts")
HELD_OUT = _SHIPPED / "held_out.txt"
MIN_CALIBRATION_TOKENS, MAX_CALIBRATION_TOKENS = 512, 65536
_CALIBRATION_WINDOW = 512
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def read_documents(file: Path) -> list[Document]:
    """A text file is one document. In JSON Lines, or a JSON list, each entry is one."""
    text = _read_text(file)
    if not text.strip():
        raise ValueError(f"{file} is empty. Give a file with text in it.")
    if file.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [text]
    try:
        whole = json.loads(text)
    except ValueError:
        whole = None
    if isinstance(whole, list) and not _are_messages(whole):
        return [_document(entry, f"Entry {number} of {file}") for number, entry in enumerate(whole, 1)]
    if whole is not None:
        return [_document(whole, str(file))]
    documents = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            documents += [_document(json.loads(line), f"Line {number} of {file}")] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"Line {number} of {file} is not JSON ({error.msg}). For plain text use .txt.") from error
    return documents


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
    for document in documents:
        own = tokenizer(_as_text(tokenizer, document), add_special_tokens=False, verbose=False)["input_ids"]
        ids += own[len(start) :] if own[:1] == start else own
    step = length - len(start)
    firsts = range(0, len(ids) - 1, step)
    count = min(len(firsts), max(most_tokens // length, 1))
    kept = (firsts[index * len(firsts) // count] for index in range(count))
    return [torch.tensor(start + ids[at : at + step]) for at in kept]


def _read_text(file: Path) -> str:
    try:
        content = file.read_bytes()
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise ValueError(f"{file} cannot be read ({error.strerror}). Name a text or JSON Lines file.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{file} is not UTF-8 text (it holds zero bytes). Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
    return [
        turn if "role" in turn else {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
        for turn in entry
    ]


def _are_messages(entry: Any) -> bool:
    def is_turn(turn: Any) -> bool:
        return isinstance(turn, dict) and (turn.keys() >= {"role", "content"} or turn.keys() >= {"from", "value"})

    return isinstance(entry, list) and bool(entry) and all(map(is_turn, entry))


def _as_text(tokenizer: Any, document: Document) -> str:
    if isinstance(document, str):
        return document.strip("\n") + "\n\n"
    if tokenizer.chat_template:
        from jinja2 import TemplateError

        try:
            return str(tokenizer.apply_chat_template(document, tokenize=False))
        except TemplateError:  # some have no system role
            pass
    return "".join(f"{turn['content']}\n\n" for turn in document)
