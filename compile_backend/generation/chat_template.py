"""From messages to tokens, such that control tokens come only from the template and a user's text stays text."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from transformers import PreTrainedTokenizerBase

from accelerate_awq.generation.seams import ControlTokens, Mask, Span, lines_up, secret_mark

Message = dict[str, Any]

_PROBE = "Zebra"
_END_OF_THOUGHT = "</think>"
_IMAGE_SECRET = secret_mark()
_IMAGE_MARK = re.compile(f"<{_IMAGE_SECRET} ([0-9]+)>")


class TemplateRefusal(ValueError):
    pass


def image_mark(number: int) -> str:
    """Stands for an image in a message's content, which so stays a string until the template gets it."""
    return f"<{_IMAGE_SECRET} {number}>"


def image_numbers(messages: Sequence[Message]) -> list[int]:
    return [int(number) for message in messages for number in _IMAGE_MARK.findall(message["content"] or "")]


class ChatTemplate:
    """Where a message spells a control token, or completes one, the text is cut there and tokenised in pieces."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, source = tokenizer, tokenizer.chat_template or ""
        self.source = "\n".join(source.values()) if isinstance(source, dict) else source
        added = tokenizer.added_tokens_decoder.values()
        control = {token.content for token in added if token.special or token.content in self.source}
        spellings = [text for text in control if len(text) > 1 and not text.isspace()]
        self._special_tokens = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
        self._control = ControlTokens(spellings, [self.source, *self._special_tokens.values()])
        self._cut = secret_mark()
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, *self._special_tokens}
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
        """The prompt's text, in the pieces that `encode` takes. A message's content is a string or None."""
        if taken := self._reserved.intersection(variables or ()):
            raise TemplateRefusal(f"{min(taken)} is not a variable that a request may set. Leave it out.")
        if not tools:  # of several templates, the one for tools is chosen by a list, even an empty one
            has_calls = any("tool_calls" in message for message in messages)
            tools = [] if has_calls and isinstance(self._tokenizer.chat_template, dict) else None
        arguments = {"tools": tools, **(variables or {})}
        conversation = list(map(self._with_thought_apart, messages))
        apply = partial(self._rendered, conversation, arguments, add_generation_prompt)
        text = apply(self._escaped)
        places = self._control.cut_places(text, self._own_tokens(text, apply))
        pieces = [text[start:end] for start, end in pairwise([0, *places, len(text)])]
        return self._cut.join(pieces).split(self._cut)

    def encode(self, pieces: Sequence[str]) -> list[int]:
        ids, lead = self._encode(pieces[0]), self._encode("\n")
        for piece in pieces[1:]:  # SentencePiece would put a space before a piece that stood alone
            found = self._encode("\n" + piece)
            ids += found[len(lead) :] if found[: len(lead)] == lead else self._encode(piece)
        return ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _own_tokens(self, text: str, apply: Callable[..., str]) -> set[Span]:
        """The control tokens in `text` that no string of the user's has a part in. `apply` renders it again."""
        spelled_out = self._spelled_out(text, partial(apply, self._escaped))
        if not self._control.cut_places(text, spelled_out):
            return spelled_out

        doubtful = {text[start:end] for start, end in self._control.spans(text) if (start, end) not in spelled_out}
        refusal = f"A text in this request could become part of a control token, such as {min(doubtful)}. Change it."
        mask = Mask(doubtful, self.source)
        apply_masked = partial(apply, lambda string: mask(self._escaped(string)))
        try:
            masked = apply_masked()
        except TemplateRefusal as error:
            raise TemplateRefusal(refusal) from error
        if lines_up(masked, text):
            return spelled_out.union(self._control.spans(masked))

        # The template has read a string, so places cannot be compared. That matters if it puts tokens together alone.
        if self._control.cut_places(masked, self._spelled_out(masked, apply_masked)):
            raise TemplateRefusal(refusal)
        return spelled_out

    def _spelled_out(self, text: str, apply: Callable[..., str]) -> set[Span]:
        """The control tokens in `text` that come whole from the template's source or from a variable like bos_token."""
        try:
            return self._control.stand_in_spans(apply(stand_ins=True), text)
        except TemplateRefusal:  # a spelling such as [IMG] can also be Jinja's syntax, which its stand-in is not
            return set()

    def _rendered(
        self,
        messages: list[Message],
        arguments: Message,
        add_generation_prompt: bool,
        change: Callable[[str], str],
        stand_ins: bool = False,
    ) -> str:
        """The prompt with `change` made to each of the user's strings."""
        options = {name: _with_strings_changed(value, change) for name, value in arguments.items()}
        try:
            if stand_ins:
                source = self._tokenizer.get_chat_template(tools=options["tools"])
                options["chat_template"] = self._control.with_stand_ins(source)
                options |= {name: self._control.with_stand_ins(token) for name, token in self._special_tokens.items()}
            text = self._tokenizer.apply_chat_template(
                [self._as_wanted(message, change) for message in messages],
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            reason = str(error).replace(self._cut, "")[:300]
            raise TemplateRefusal(f"The model's chat template refuses these messages: {reason}") from error
        return str(text)

    def _with_thought_apart(self, message: Message) -> Message:
        """The template would split this itself, but cannot once the spelling has been cut."""
        content = message["content"]
        if (
            message["role"] != "assistant"
            or _END_OF_THOUGHT not in (content or "")
            or _END_OF_THOUGHT not in self.source
        ):
            return message
        thought, _, answer = content.partition(_END_OF_THOUGHT)
        thought = thought.strip().removeprefix("<think>").strip()
        return {"reasoning_content": thought} | message | {"content": answer.lstrip("\n")}

    def _as_wanted(self, message: Message, change: Callable[[str], str]) -> Message:
        role = message["role"]
        changed = {name: x if name == "role" else _with_strings_changed(x, change) for name, x in message.items()}
        if _IMAGE_SECRET in (message["content"] or ""):
            return changed | {"content": _parts_with_images(message["content"], change)}
        parts = [{"type": "text", "text": changed["content"]}]
        return changed | {"content": parts} if role in self._wants_parts else changed

    def _escaped(self, text: str) -> str:
        return self._control.escaped(text, self._cut)

    def _shows(self, role: str) -> bool:
        roles = {"user": ["user"], "system": ["system", "user"], "assistant": ["user", "assistant", "user"]}[role]
        try:
            return _PROBE in "".join(self.render([{"role": r, "content": _PROBE if r == role else "?"} for r in roles]))
        except TemplateRefusal:
            return False


def _parts_with_images(content: str, change: Callable[[str], str]) -> list[Message]:
    parts = []
    for index, text in enumerate(_IMAGE_MARK.split(content)):
        if index % 2:
            parts.append({"type": "image"})
        elif text:
            parts.append({"type": "text", "text": change(text)})
    return parts


def _with_strings_changed(item: Any, change: Callable[[str], str]) -> Any:
    if isinstance(item, str):
        return change(item)
    if isinstance(item, Mapping):
        return {_with_strings_changed(name, change): _with_strings_changed(x, change) for name, x in item.items()}
    return [_with_strings_changed(x, change) for x in item] if isinstance(item, list | tuple) else item
