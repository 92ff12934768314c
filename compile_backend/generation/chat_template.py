"""From messages to tokens, such that control tokens come only from the template and a user's text stays text."""

import contextlib
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from transformers import PreTrainedTokenizerBase

from accelerate_awq.generation.seams import Seams, secret_mark

Message = dict[str, Any]

_PROBE = "Zebra"
_END_OF_THOUGHT = "</think>"


class TemplateRefusal(ValueError):
    pass


class ChatTemplate:
    """Where a message spells a control token, or completes one, the text is cut there and tokenised in pieces."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, source = tokenizer, tokenizer.chat_template or ""
        self.source = "\n".join(source.values()) if isinstance(source, dict) else source
        added = tokenizer.added_tokens_decoder.values()
        control = {token.content for token in added if token.special or token.content in self.source}
        spellings = [text for text in control if len(text) > 1 and not text.isspace()]
        self._starts = _starts_of(spellings)
        self._seams = Seams(spellings, self.source)
        self._cut = secret_mark()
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
        arguments = {"tools": tools, **(variables or {})}
        apply = partial(self._rendered, list(map(self._with_thought_apart, messages)), arguments, add_generation_prompt)
        return self._cut_at_seams(apply).split(self._cut)

    def encode(self, pieces: Sequence[str]) -> list[int]:
        ids, lead = self._encode(pieces[0]), self._encode("\n")
        for piece in pieces[1:]:  # SentencePiece would put a space before a piece that stood alone
            found = self._encode("\n" + piece)
            ids += found[len(lead) :] if found[: len(lead)] == lead else self._encode(piece)
        return ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _cut_at_seams(self, apply: Callable[[Callable[[str], str]], str]) -> str:
        """`apply` renders the prompt, with a change to each of the user's strings.

        A template that reads a string may write another text once that has marks. Then fewer strings get them.
        """
        strings: set[str] = set()

        def noted(text: str) -> str:
            strings.add(text)
            return self._escaped(text)

        def marked(chosen: set[str], text: str) -> str:
            return self._seams.marked(self._escaped(text)) if text in chosen else self._escaped(text)

        plain = apply(noted)
        for is_suspect in (self._seams.could_join, self._seams.resembles_token):
            strings = set(filter(is_suspect, strings))
            if not strings:
                return plain
            with contextlib.suppress(TemplateRefusal):
                text = self._seams.resolve(apply(partial(marked, strings)), self._cut, self._escaped)
                if text.replace(self._cut, "") == plain.replace(self._cut, ""):
                    return text
        raise TemplateRefusal(f"The text {min(strings)[:100]!r} could become part of a control token. Change it.")

    def _rendered(
        self, messages: list[Message], arguments: Message, add_generation_prompt: bool, change: Callable[[str], str]
    ) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                [self._as_wanted(message, change) for message in messages],
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **{name: _with_strings_changed(value, change) for name, value in arguments.items()},
            )
        except Exception as error:  # a template is a program, and may raise anything
            reason = str(error).replace(self._cut, "")[:300]
            raise TemplateRefusal(f"The model's chat template refuses these messages: {reason}") from error
        return str(text)

    def _with_thought_apart(self, message: Message) -> Message:
        """The template would split this itself, but cannot once the spelling has been cut."""
        content = message["content"]
        if message["role"] != "assistant" or _END_OF_THOUGHT not in content or _END_OF_THOUGHT not in self.source:
            return message
        thought, _, answer = content.partition(_END_OF_THOUGHT)
        thought = thought.strip().removeprefix("<think>").strip()
        return {"reasoning_content": thought} | message | {"content": answer.lstrip("\n")}

    def _as_wanted(self, message: Message, change: Callable[[str], str]) -> Message:
        role = message["role"]
        message = {name: x if name == "role" else _with_strings_changed(x, change) for name, x in message.items()}
        parts = [{"type": "text", "text": message["content"]}]
        return message | {"content": parts} if role in self._wants_parts else message

    def _escaped(self, text: str) -> str:
        return self._starts.sub(lambda start: start[0] + self._cut, text)

    def _shows(self, role: str) -> bool:
        roles = {"user": ["user"], "system": ["system", "user"], "assistant": ["user", "assistant", "user"]}[role]
        try:
            return _PROBE in "".join(self.render([{"role": r, "content": _PROBE if r == role else "?"} for r in roles]))
        except TemplateRefusal:
            return False


def _with_strings_changed(item: Any, change: Callable[[str], str]) -> Any:
    if isinstance(item, str):
        return change(item)
    if isinstance(item, Mapping):
        return {_with_strings_changed(name, change): _with_strings_changed(x, change) for name, x in item.items()}
    return [_with_strings_changed(x, change) for x in item] if isinstance(item, list | tuple) else item


def _starts_of(texts: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each. As a trie, so that a thousand control tokens cost no more than ten."""

    def branches(ends: Collection[str], shape: str) -> str:
        groups = [(first, [end[1:] for end in group]) for first, group in groupby(sorted(ends), lambda end: end[0])]
        return "|".join(
            re.escape(first) + ("" if "" in rest else shape.format(branches(rest, "(?:{})"))) for first, rest in groups
        )

    return re.compile(branches(texts, "(?={})") or "(?!)")
