"""A format's markup in one model's vocabulary, where some of it is tokens and some is text."""

import re
from collections.abc import Mapping
from functools import cache

from tokenizers import AddedToken

from accelerate_awq.serving.parsers.scanner import END, Pattern

KEY = r'[^\n<>"\ud800-\udfff]{1,256}'

_FIRST_STAND_IN = 0xD800
_NAME_CHARACTER = r"[\w.:/-]"
_PLACEHOLDERS = {
    "\n": r"\s{0,16}",
    "$NAME": rf"(?P<name>{_NAME_CHARACTER}{{1,128}})",
    "$KEY": f"(?P<key>{KEY})",
    "$TYPE": r"(?P<type>\w{1,16})",
    "$ID": r"\w{0,64}",
    "$ANY": f"[^{END}]{{0,32}}?",
    "$PADDING": r"\n?",
    "$BREAK": r" {0,16}[\r\n<\ud800-\udfff]",  # the end of a line, or more markup
    "$END": END,
}


class Markup:
    """A parser gets each token of the markup as a surrogate, so that text which only spells it is not mistaken."""

    def __init__(self, tokens: Mapping[int, AddedToken]) -> None:
        self.token_ids = {token.content: token_id for token_id, token in tokens.items()}
        self.stand_ins = {token_id: chr(_FIRST_STAND_IN + index) for index, token_id in enumerate(tokens)}
        self._spellings = {ord(self.stand_ins[token_id]): token.content for token_id, token in tokens.items()}
        words = sorted([*self.token_ids, *_PLACEHOLDERS], key=len, reverse=True)
        self._words = re.compile(f"({'|'.join(map(re.escape, words))})")
        self.pattern = cache(self._pattern)

    def split(self, markup: str) -> list[str]:
        """Into tokens, placeholders and the texts between them."""
        return list(filter(None, self._words.split(markup)))

    def as_read(self, text: str) -> str:
        """`text` as a parser gets it."""
        return "".join(map(self._stand_in, self.split(text)))

    def spelled(self, text: str) -> str:
        """What a parser has got, with its tokens written out."""
        return text if text.isascii() else text.translate(self._spellings)

    def _pattern(self, markup: str, *followers: str) -> Pattern:
        """For `markup` where one of `followers` comes next, which is left to be read."""
        source = self._source(markup)
        if followers:
            source += f"(?P<ahead>{'|'.join(map(self._source, followers))})"
        elif markup.endswith("$NAME"):
            source += f"(?P<ahead>[^{_NAME_CHARACTER[1:]})"
        return Pattern(source, "".join(self._starts(markup + follower) for follower in followers or [""]))

    def _source(self, markup: str) -> str:
        return "".join(_PLACEHOLDERS.get(word) or re.escape(self._stand_in(word)) for word in self.split(markup))

    def _starts(self, markup: str) -> str:
        rest = markup.removeprefix("$PADDING")
        return ("" if rest == markup else "\n") + self.as_read(rest)[:1]

    def _stand_in(self, word: str) -> str:
        return self.stand_ins[self.token_ids[word]] if word in self.token_ids else word
