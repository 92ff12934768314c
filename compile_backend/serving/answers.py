"""OpenAI's shapes for an answer, whole or in chunks."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from accelerate_awq.engine.sequence import Output, Sequence, Token
from accelerate_awq.serving.admission import Served
from accelerate_awq.serving.protocol import Asking, Chat
from accelerate_awq.serving.text import TextStream

Json = dict[str, Any]

_CONTEXT_TOKENS = 4
_IMPOSSIBLE = -9999.0  # JSON has no infinity


@dataclass
class _Choice:
    index: int
    stream: TextStream
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of each token, in the choice's text
    finish: str | None = None
    sent: tuple[int, int] = (0, 0)  # characters and tokens


class Answer:
    def __init__(
        self, served: Served, asking: Asking, seqs: list[Sequence], spell: Callable[[int], tuple[str, bytes]]
    ) -> None:
        self._asking, self._is_chat, self._spell = asking, isinstance(asking, Chat), spell
        self._choices = {}
        for index, seq in enumerate(seqs):
            context = [] if self._is_chat else seq.token_ids[-_CONTEXT_TOKENS:].tolist()
            self._choices[seq] = _Choice(index, TextStream(served.tokenizer, context, asking.stops))
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": served.name}

    @property
    def is_finished(self) -> bool:
        return all(choice.finish for choice in self._choices.values())

    def has_ended(self, seq: Sequence) -> bool:
        return self._choices[seq].finish is not None

    def take(self, output: Output) -> Json | None:
        """The chunk that `output` completes, if the answer is streamed."""
        seq, token, reason = output
        if (choice := self._choices[seq]).finish or token is None:
            return None
        choice.tokens.append(token)
        choice.offsets.append(len(choice.text))
        choice.text += choice.stream.add(None if token.id in seq.stop.eos_token_ids else token.id, reason is not None)
        choice.finish = "stop" if choice.stream.is_stopped else reason
        if not self._asking.stream or not (choice.finish or len(choice.text) > choice.sent[0]):
            return None
        chunk = self._body([self._news(choice)])
        choice.sent = len(choice.text), len(choice.tokens)
        return chunk

    def ending(self) -> Json | None:
        """The whole answer, or a stream's last chunk if it wants one."""
        prompts = list(self._choices)[:: self._asking.n or 1]
        read, written = sum(seq.prompt_len for seq in prompts), sum(len(c.tokens) for c in self._choices.values())
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        details = {"prompt_tokens_details": {"cached_tokens": sum(seq.num_cached for seq in prompts)}}
        if not self._asking.stream:
            return self._body(list(map(self._news, self._choices.values()))) | {"usage": usage | details}
        options = self._asking.stream_options
        return self._body([]) | {"usage": usage | details} if options and options.include_usage else None

    def _body(self, choices: list[Json]) -> Json:
        kind = "chat.completion" + ".chunk" * bool(self._asking.stream) if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices}

    def _news(self, choice: _Choice) -> Json:
        text, first = choice.text[choice.sent[0] :], choice.sent[1]
        logprobs = None if self._asking.alternatives is None else self._logprobs(choice, first)
        news: Json = {"index": choice.index, "logprobs": logprobs, "finish_reason": choice.finish}
        if not self._is_chat:
            return news | {"text": text}
        message = {"content": text} if first else {"role": "assistant", "content": text}
        return news | {"delta" if self._asking.stream else "message": message}

    def _logprobs(self, choice: _Choice, first: int) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            text, raw = self._spell(token)
            is_number = logprob is not None and logprob > _IMPOSSIBLE
            return {"token": text, "logprob": logprob if is_number else _IMPOSSIBLE, "bytes": list(raw)}

        content = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top_logprobs]}
            for token in choice.tokens[first:]
        ]
        if self._is_chat:
            return {"content": content}
        return {
            "tokens": [own["token"] for own in content],
            "token_logprobs": [own["logprob"] for own in content],
            "top_logprobs": [{e["token"]: e["logprob"] for e in (*own["top_logprobs"], own)} for own in content],
            "text_offset": choice.offsets[first:],
        }
