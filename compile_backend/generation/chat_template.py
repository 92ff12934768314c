"""From messages to tokens, such that control tokens come only from the template and a user's text stays text."""

import inspect
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]

_PROBE = "Zebra"
_END_OF_THOUGHT = "</think>"


class TemplateRefusal(ValueError):
    pass


class ChatTemplate:
    """Where a message spells a control token, the text is cut inside that spelling and tokenised in two pieces."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, source = tokenizer, tokenizer.chat_template or ""
        self.source = "\n".join(source.values()) if isinstance(source, dict) else source
        added = tokenizer.added_tokens_decoder.values()
        control = {token.content for token in added if token.special or token.content in self.source}
        self._starts = _starts_of([text for text in control if len(text) > 1 and not text.isspace()])
        # Digits pass unchanged through a template's filters, and no message can hold a secret.
        self._cut = str(10**17 + secrets.randbelow(10**17))
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, *tokenizer.special_tokens_map}
        self._reserved |= {"messages", "conversations"}
        self._wants_parts: set[str] = set()
        for role in ("user", "system", "assistant"):
            if not self._shows(role):
                roles = {role, "tool"} if role == "user" else {role}
                self._wants_parts |= roles
                self._wants_parts -= set() if self._shows(role) else roles

    def token_ids(self, messages: Sequence[Message]) -> list[int]:
        return self.encode(self.render(messages))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        variables: Mapping[str, object] | None = None,
        add_generation_prompt: bool = True,
    ) -> list[str]:
        """The prompt's text, in the pieces that `encode` takes. A message's content is a string."""
        if taken := self._reserved.intersection(variables or ()):
            raise TemplateRefusal(f"{min(taken)} is not a variable that a request may set. Leave it out.")
        if not tools:  # of several templates, the one for tools is chosen by a list, even an empty one
            has_calls = any("tool_calls" in message for message in messages)
            tools = [] if has_calls and isinstance(self._tokenizer.chat_template, dict) else None
        try:
            text = self._tokenizer.apply_chat_template(
                [self._as_wanted(message) for message in messages],
                tools=self._marked(tools),
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._marked(variables or {}),
            )
        except Exception as error:  # a template is a program, and may raise anything
            reason = str(error).replace(self._cut, "")[:300]
            raise TemplateRefusal(f"The model's chat template refuses these messages: {reason}") from error
        return str(text).split(self._cut)

    def encode(self, pieces: Sequence[str]) -> list[int]:
        ids, lead = self._encode(pieces[0]), self._encode("\n")
        for piece in pieces[1:]:  # SentencePiece would put a space before a piece that stood alone
            found = self._encode("\n" + piece)
            ids += found[len(lead) :] if found[: len(lead)] == lead else self._encode(piece)
        return ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _as_wanted(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if role == "assistant" and _END_OF_THOUGHT in content and _END_OF_THOUGHT in self.source:
            # The template would split this itself, but cannot once the spelling has been cut.
            thought, _, answer = content.partition(_END_OF_THOUGHT)
            thought = thought.strip().removeprefix("<think>").strip()
            message = {"reasoning_content": thought} | message | {"content": answer.lstrip("\n")}
        message = {name: value if name == "role" else self._marked(value) for name, value in message.items()}
        parts = [{"type": "text", "text": message["content"]}]
        return message | {"content": parts} if role in self._wants_parts else message

    def _marked(self, item: Any) -> Any:
        if isinstance(item, str):
            return self._starts.sub(lambda start: start[0] + self._cut, item)
        if isinstance(item, Mapping):
            return {self._marked(name): self._marked(value) for name, value in item.items()}
        return list(map(self._marked, item)) if isinstance(item, list | tuple) else item

    def _shows(self, role: str) -> bool:
        roles = {"user": ["user"], "system": ["system", "user"], "assistant": ["user", "assistant", "user"]}[role]
        try:
            return _PROBE in "".join(self.render([{"role": r, "content": _PROBE if r == role else "?"} for r in roles]))
        except TemplateRefusal:
            return False


def _starts_of(texts: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each. As a trie, so that a thousand control tokens cost no more than ten."""

    def branches(ends: Collection[str], shape: str) -> str:
        groups = [(first, [end[1:] for end in group]) for first, group in groupby(sorted(ends), lambda end: end[0])]
        return "|".join(
            re.escape(first) + ("" if "" in rest else shape.format(branches(rest, "(?:{})"))) for first, rest in groups
        )

    return re.compile(branches(texts, "(?={})") or "(?!)")
