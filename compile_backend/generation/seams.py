"""Where a user's text meets the template's. A control token must not be put together across such a seam."""

import re
import secrets
from collections.abc import Callable, Collection
from itertools import accumulate

_LOOK_UP = re.compile(r"""\.(\w+)|['"](\w+)(?=['"])""")  # an attribute, or a word in quotes
_PUNCTUATION = re.compile(r"[\W_]+")


class Seams:
    """Strings that could become part of a control token are rendered between marks, to see where they land."""

    def __init__(self, spellings: Collection[str], source: str) -> None:
        """For the control tokens with these `spellings`, and the template with this `source`."""
        self._spellings = set(spellings)
        self._lengths = set(map(len, spellings))
        self._longest = max(self._lengths, default=0)
        self._firsts = {text[0] for text in spellings}
        self._delimiters = self._firsts | {text[-1] for text in spellings}
        self._beginnings = tuple({text[:length] for text in spellings for length in range(2, len(text))})
        self._endings = tuple({text[-length:] for text in spellings for length in range(2, len(text))})
        self._words = set(map(_letters, spellings))
        self._all_words = " ".join(self._words)
        self._looked_up = {attribute or literal for attribute, literal in _LOOK_UP.findall(source)}
        self._marks = secret_mark(), secret_mark()

    def could_join(self, text: str) -> bool:
        """Whether `text` could be part of a control token, also once the template has changed its punctuation."""
        letters = _letters(text)
        if letters in self._words or any(delimiter in text for delimiter in self._delimiters):
            return True
        return text not in self._looked_up and len(letters) < self._longest and letters in self._all_words

    def resembles_token(self, text: str) -> bool:
        """Those of `could_join` that ordinary text hardly ever is, and that the template does not ask for."""
        if text in self._looked_up or not self.could_join(text):
            return False
        core = text.strip()
        return _letters(core) in self._words or core.startswith(self._endings) or core.endswith(self._beginnings)

    def marked(self, text: str) -> str:
        """White space stays outside the marks, where the template can still trim it."""
        core = text.strip()
        if not core:
            return text
        before, _, after = text.partition(core)
        return f"{before}{self._marks[0]}{core}{self._marks[1]}{after}"

    def resolve(self, rendered: str, cut: str, escape: Callable[[str], str]) -> str:
        """Replace each mark by `cut` if it lies inside a control token, and otherwise by nothing.

        What lies between two marks goes through `escape`, since the template may have changed it.
        """
        opening, closing = self._marks
        first, *spans = rendered.split(opening)
        pieces = first.split(closing)
        for span in spans:
            inside, *outside = span.split(closing)
            pieces += [escape(inside) if outside else inside, *outside]
        text, found = "".join(pieces), pieces[:1]
        for place, piece in zip(accumulate(map(len, pieces)), pieces[1:], strict=False):
            if self._is_inside_token(text, place):
                found.append(cut)
            found.append(piece)
        return "".join(found)

    def _is_inside_token(self, text: str, place: int) -> bool:
        for start in range(max(place - self._longest + 1, 0), place):
            if text[start] in self._firsts:
                ends = (start + length for length in self._lengths if start + length > place)
                if any(text[start:end] in self._spellings for end in ends):
                    return True
        return False


def secret_mark() -> str:
    """Digits pass unchanged through a template's filters, and no message can hold a secret."""
    return str(10**17 + secrets.randbelow(10**17))


def _letters(text: str) -> str:
    return _PUNCTUATION.sub("", text).lower()
