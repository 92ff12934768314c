"""OpenAI's shapes for an answer, whole or in chunks."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from accelerate_awq.batching.job import Event, Job, Token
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
        self, served: Served, asking: Asking, jobs: Sequence[Job], spell: Callable[[int], tuple[str, bytes]]
    ) -> None:
        self._asking, self._is_chat, self._spell = asking, isinstance(asking, Chat), spell
        self._choices = {}
        for index, job in enumerate(jobs):
            context = [] if self._is_chat else job.tokens[-_CONTEXT_TOKENS:].tolist()
            self._choices[job] = _Choice(index, TextStream(served.tokenizer, context, asking.stops))
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": served.name}

    @property
    def is_finished(self) -> bool:
        return all(choice.finish for choice in self._choices.values())

    def take(self, event: Event) -> Json | None:
        """The chunk that `event` completes, if the answer is streamed."""
        if (choice := self._choices[event.job]).finish or event.token is None:
            return None
        choice.tokens.append(event.token)
        choice.offsets.append(len(choice.text))
        choice.text += choice.stream.add(None if event.finish == "stop" else event.token.id, event.finish is not None)
        choice.finish = "stop" if choice.stream.is_stopped else event.finish
        if choice.finish:
            event.job.is_cancelled = True
        if not self._asking.stream or not (choice.finish or len(choice.text) > choice.sent[0]):
            return None
        chunk = self._body([self._news(choice)])
        choice.sent = len(choice.text), len(choice.tokens)
        return chunk

    def ending(self) -> Json | None:
        """The whole answer, or a stream's last chunk if it wants one."""
        prompts = list(self._choices)[:: self._asking.n or 1]
        read, written = sum(job.prompt_length for job in prompts), sum(len(c.tokens) for c in self._choices.values())
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        details = {"prompt_tokens_details": {"cached_tokens": sum(job.reused for job in prompts)}}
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
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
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
