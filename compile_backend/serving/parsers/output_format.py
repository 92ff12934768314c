"""Which of the formats one model uses, found by what its chat template writes."""

import json
from collections.abc import Container, Iterator
from dataclasses import astuple
from enum import Enum, auto

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from accelerate_awq.generation.chat_template import ChatTemplate
from accelerate_awq.serving.parsers.formats import CALL_FORMATS, LAYOUTS, THINK, Layout
from accelerate_awq.serving.parsers.markup import Markup
from accelerate_awq.serving.parsers.probe import probe
from accelerate_awq.serving.request import Json


class Start(Enum):
    """Where a prompt leaves the model."""

    BEFORE_REASONING = auto()
    IN_REASONING = auto()
    AFTER_REASONING = auto()
    IN_CONTENT = auto()


class OutputFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate) -> None:
        added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        ids = {token.content: token_id for token_id, token in added.items()}
        written, self.conventions = probe(template)
        self.name = next((name for name, each in CALL_FORMATS.items() if each.sample in written), None)
        self.calls = CALL_FORMATS[self.name] if self.name else None
        self.end_ids = {ids[text] for text in (self.calls.end_tokens if self.calls else ()) if text in ids}

        # Some models begin with <think> although nothing shows it. They are understood, but no grammar offers it.
        layout = (self.calls and self.calls.layout) or _layout_in(template.source, ids)
        self.has_reasoning = layout is not None
        self.layout = layout or THINK

        around_text = list(_texts(astuple(self.layout)))
        all_markup = "\0".join([*around_text, *_texts(astuple(self.calls)[1:] if self.calls else ())])
        tokens = {key: token for key, token in added.items() if _is_atomic(token) and token.content in all_markup}
        self.markup = Markup(tokens)
        special = {token.content for token in tokens.values() if token.special}
        self.special_markup = {text for text in around_text if special.intersection(self.markup.split(text))}
        hidden = special.intersection(word for text in around_text for word in self.markup.split(text))
        self.visible_spellings = {
            ord(self.markup.stand_ins[token_id]): "" if token.content in hidden else token.content
            for token_id, token in tokens.items()
        }

        # The model's own description of its answers serves where none of ours does. It gives no grammar.
        self.response_template: Json | None = None if self.calls else getattr(tokenizer, "response_template", None)
        described = json.dumps(self.response_template or {}, ensure_ascii=False).replace("\\", "")
        self.response_template_tokens = {token_id: text for text, token_id in ids.items() if text in described}
        describes_calls = self.response_template is not None and "tool_calls" in self.response_template["fields"]
        self.takes_tools = self.calls is not None or (bool(written) and describes_calls)

    def start_after(self, prompt: str) -> Start:
        end = prompt[-64:].rstrip()
        if end.endswith(self.layout.content_starts):
            return Start.IN_CONTENT
        if end.endswith(self.layout.reasoning_start):
            return Start.IN_REASONING
        if not self.has_reasoning or end.endswith(self.layout.reasoning_end):
            return Start.AFTER_REASONING
        return Start.BEFORE_REASONING


def _layout_in(source: str, added: Container[str]) -> Layout | None:
    for layout in LAYOUTS:
        if layout.reasoning_end in source:
            return layout
    return next((layout for layout in LAYOUTS if layout.reasoning_end in added), None)


def _is_atomic(token: AddedToken) -> bool:
    """llguidance's rule for the tokens that no text in a grammar can stand for."""
    text = token.content
    return len(text.strip()) > 1 and (token.special or (text.startswith("<") and text.endswith(">")))


def _texts(fields: tuple[object, ...]) -> Iterator[str]:
    for field in fields:
        if isinstance(field, str):
            yield field
        elif isinstance(field, tuple):
            yield from _texts(field)
