"""Tells a prompt's control tokens that are the template's own from those that a user's text has a part in.

A template is a program, and may do anything to a string. So nothing is concluded from how a string looks: a token
counts as the template's own only if another rendering shows it. In one, the tokens that the template spells out are
replaced by secret stand-ins. In another, the user's strings are masked, which leaves the tokens that the template
puts together alone, such as `'<|' + role + '|>'`. Both keep every length, so that places can be compared.
"""

import re
import secrets
from collections.abc import Collection
from itertools import groupby

Span = tuple[int, int]

_LOOK_UP = re.compile(r"""\.(\w+)|['"]([\w-]+)(?=['"])""")  # an attribute, or a word in quotes
_PUNCTUATION = re.compile(r"[\W_]+")
_QUOTING = "\"'\\"
_STAND_INS = range(0x20000, 0x2A6D0)  # rare ideographs
_MASKS = range(0xA000, 0xA400)  # Yi syllables: printable and without case, so that filters leave them alone
_UNMASKED = re.compile(f"[^{chr(_MASKS[0])}-{chr(_MASKS[-1])}]+")


class ControlTokens:
    """Finds and cuts control tokens in a text."""

    def __init__(self, spellings: Collection[str], template_texts: Collection[str]) -> None:
        """`template_texts` are what the template can spell a token out in: its source, and its variables."""
        self._spellings = set(spellings)
        self._lengths = sorted(set(map(len, spellings)), reverse=True)
        self._starts = _starts_of(spellings)
        spelled_out = {text[start:end] for text in template_texts for start, end in self.spans(text)}
        self._stand_ins = {token: _secret_of_length(len(token)) for token in spelled_out}

    def escaped(self, text: str, cut: str) -> str:
        """Put `cut` inside every token."""
        return self._starts.sub(lambda start: start[0] + cut, text)

    def spans(self, text: str) -> list[Span]:
        """The longest token at each place where one begins. They may overlap."""
        spans = []
        for match in self._starts.finditer(text):
            start = match.start()
            candidates = (text[start : start + length] for length in self._lengths)
            token = next(candidate for candidate in candidates if candidate in self._spellings)
            spans.append((start, start + len(token)))
        return spans

    def with_stand_ins(self, template_text: str) -> str:
        """Replace the tokens, as the tokenizer would find them."""
        pieces = []
        done = 0
        for start, end in self.spans(template_text):
            if start >= done:
                pieces += [template_text[done:start], self._stand_ins[template_text[start:end]]]
                done = end
        return "".join(pieces) + template_text[done:]

    def stand_in_spans(self, rendered: str, text: str) -> set[Span]:
        """Where `rendered` has stand-ins for the tokens of `text`. Nowhere, if the two differ in more than that."""
        spans: set[Span] = set()
        for token, stand_in in self._stand_ins.items():
            spans.update(match.span() for match in re.finditer(stand_in, rendered))
            rendered = rendered.replace(stand_in, token)
        return spans if rendered == text else set()

    def cut_places(self, text: str, own: Collection[Span]) -> list[int]:
        """Where to cut `text`, in order, so that the tokens at `own` are whole and no other is."""
        own_ends = dict(sorted(own))
        places = set()
        own_end = 0
        for start, end in self.spans(text):
            own_end = max(own_end, own_ends.get(start, 0))
            if end > own_end:
                places.add(max(start + 1, own_end))
        return sorted(places)


class Mask:
    """Hides a user's strings, so that they can be no part of `tokens` and yet take the same room in the prompt."""

    def __init__(self, tokens: Collection[str], source: str) -> None:
        self._characters = set("".join(tokens))
        token_words = set(map(_letters, tokens))
        self._kept_words = set()  # the template's own words, such as "type", which it has to recognise
        for attribute, literal in _LOOK_UP.findall(source):
            word = attribute or literal
            letters = _letters(word)
            if not any(letters in other or other in letters for other in token_words):
                self._kept_words.add(word.lower())

    def __call__(self, text: str) -> str:
        if text.lower() in self._kept_words:
            return text
        hidden = map(ord, filter(self._hides, set(text)))
        return text.translate({code: _MASKS[code % len(_MASKS)] for code in hidden})

    def _hides(self, character: str) -> bool:
        """What a template trims or escapes stays, since it would take other room under a mask."""
        if character in self._characters:
            return True
        return character.isprintable() and not character.isspace() and character not in _QUOTING


def lines_up(masked: str, text: str) -> bool:
    """Whether `masked` is `text` with some of its characters hidden."""
    if len(masked) != len(text):
        return False
    return all(text.startswith(run[0], run.start()) for run in _UNMASKED.finditer(masked))


def secret_mark() -> str:
    """Digits pass unchanged through a template's filters, and no message can hold a secret."""
    return str(10**17 + secrets.randbelow(10**17))


def _secret_of_length(length: int) -> str:
    return "".join(chr(secrets.choice(_STAND_INS)) for _ in range(length))


def _letters(text: str) -> str:
    return _PUNCTUATION.sub("", text).lower()


def _starts_of(texts: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each. As a trie, so that a thousand control tokens cost no more than ten."""

    def branches(ends: Collection[str], shape: str) -> str:
        groups = [(first, [end[1:] for end in group]) for first, group in groupby(sorted(ends), lambda end: end[0])]
        return "|".join(
            re.escape(first) + ("" if "" in rest else shape.format(branches(rest, "(?:{})"))) for first, rest in groups
        )

    return re.compile(branches(texts, "(?={})") or "(?!)")
