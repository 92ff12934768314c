"""The shapes of /v1/chat/completions and /v1/completions, whole or in chunks."""

from collections.abc import Iterator

from accelerate_awq.engine import Sequence, Token
from accelerate_awq.serving.parsers.parts import Arguments, Call
from accelerate_awq.serving.processing.detokenizer import Detokenizer, TextStream
from accelerate_awq.serving.processing.request_processor import EngineRequest
from accelerate_awq.serving.processing.response_builder import Choice, ResponseBuilder
from accelerate_awq.serving.request import ChatRequest, CompletionRequest, Json

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class _Choices(ResponseBuilder):
    kinds = ("", "")  # of a whole answer, and of a chunk

    def whole(self) -> Json:
        return self._body(map(self._choice, self.choices.values())) | self._usage()

    def last_events(self) -> list[Json]:
        return [self._body([]) | self._usage()] if self._ends_with_usage else []

    @property
    def _ends_with_usage(self) -> bool:
        return bool(self.request.stream_options and self.request.stream_options.include_usage)

    def _events(self, choice: Choice) -> list[Json]:
        chunk = self._body([self._choice(choice)])
        options = self.request.stream_options
        if options and options.include_usage:
            chunk |= self._usage() if options.continuous_usage_stats else {"usage": None}
        return [chunk]

    def _choice(self, choice: Choice) -> Json:
        raise NotImplementedError

    def _body(self, choices: list[Json] | Iterator[Json]) -> Json:
        head = {"id": self.id, "created": self.created, "model": self.model}
        return head | {"object": self.kinds[self.streams], "choices": choices}

    def _usage(self) -> Json:
        read, written = self.num_prompt_tokens, self.num_new_tokens
        usage: Json = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        usage["prompt_tokens_details"] = {"cached_tokens": self.num_cached_tokens}
        reasoning = sum(choice.num_reasoning_tokens for choice in self.choices.values())
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return {"usage": usage}


class ChatBuilder(_Choices):
    id_prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, detokenizer: Detokenizer, request: ChatRequest, engine_request: EngineRequest) -> None:
        super().__init__(detokenizer, request, engine_request)
        self._calls: dict[int, list[Call]] = {choice.index: [] for choice in self.choices.values()}  # sent so far

    def _choice(self, choice: Choice) -> Json:
        message: Json = {} if choice.has_begun else {"role": "assistant"}
        calls = self._tool_calls(choice)
        message["content"] = choice.text() or (None if self._calls[choice.index] else "")
        reasoning = choice.text(is_reasoning=True)
        if reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        finish = "tool_calls" if choice.awaits_results else choice.finish
        logprobs = {"content": map(self._logprobs, choice.tokens)} if self.has_logprobs else None
        fields = {"index": choice.index, "logprobs": logprobs, "finish_reason": finish}
        return fields | {"delta" if self.streams else "message": message}

    def _tool_calls(self, choice: Choice) -> list[Json]:
        """An entry for each call that has begun or grown."""
        calls = self._calls[choice.index]
        num_sent = len(calls)
        pieces: dict[int, list[str]] = {}
        for part in choice.parts:
            if isinstance(part, Call):
                pieces[len(calls)] = []
                calls.append(part)
            elif isinstance(part, Arguments):
                pieces.setdefault(len(calls) - 1, []).append(part.text)
        return [self._tool_call(calls[i], i, "".join(texts), is_new=i >= num_sent) for i, texts in pieces.items()]

    def _tool_call(self, call: Call, index: int, text: str, is_new: bool) -> Json:
        kind, field = ("custom", "input") if call.is_custom else ("function", "arguments")
        entry: Json = {kind: {field: text}}
        if self.streams:
            entry["index"] = index
        if is_new:
            entry["id"] = call.id
            entry[kind]["name"] = call.name
            if not (self.streams and call.is_custom):  # OpenAI's chunks know only the type function
                entry["type"] = kind
        return entry

    def _logprobs(self, token: Token) -> Json:
        def entry(token_id: int, logprob: float | None) -> Json:
            text, raw = self.detokenizer.spelling(token_id)
            return {"token": text, "logprob": _finite(logprob), "bytes": list(raw)}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top_logprobs]}


class CompletionBuilder(_Choices):
    id_prefix, kinds = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, detokenizer: Detokenizer, request: CompletionRequest, engine_request: EngineRequest) -> None:
        super().__init__(detokenizer, request, engine_request)
        self._echoes = list(map(self._echo, request.prompts, self.prompts)) if request.echo else []
        for choice in self.choices.values() if request.echo else ():
            choice.length = len(self._echoes[choice.index // (request.n or 1)][0])

    def _continues(self, seq: Sequence) -> bool:
        return not self.detokenizer.special_ids.issuperset(seq.token_ids)

    def _echo(self, prompt: str | list[int], seq: Sequence) -> tuple[str, list[int]]:
        """The prompt's text, and the offset of each token in it."""
        stream, texts, offsets = TextStream(self.detokenizer, skip_special_tokens=False), [], [0]
        for number, token_id in enumerate(seq.token_ids, 1):
            texts.append(stream.add(token_id, is_last=number == seq.prompt_len))
            offsets.append(offsets[-1] + len(texts[-1]))
        text = prompt if isinstance(prompt, str) else "".join(texts)
        added = max(offsets.pop() - len(text), 0)  # by the tokenizer, before a text
        return text, [max(offset - added, 0) for offset in offsets]

    def _choice(self, choice: Choice) -> Json:
        text, tokens, offsets = choice.text(), choice.tokens, choice.offsets
        if self._echoes and not choice.has_begun:
            prompt, starts = self._echoes[choice.index // (self.request.n or 1)]
            text, offsets = prompt + text, starts + offsets
            tokens = [Token(choice.seq.token_ids[0]), *choice.seq.prompt_logprobs, *tokens]
        logprobs = {
            "tokens": (self.detokenizer.spelling(token.id)[0] for token in tokens),
            "token_logprobs": (None if token.logprob is None else _finite(token.logprob) for token in tokens),
            "top_logprobs": map(self._top_logprobs, tokens),
            "text_offset": iter(offsets),
        }
        fields = {"index": choice.index, "text": text, "finish_reason": choice.finish}
        return fields | {"logprobs": logprobs if self.has_logprobs else None}

    def _top_logprobs(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:  # a prompt's first
            return None
        found: dict[str, float] = {}
        for token_id, logprob in (*token.top_logprobs, (token.id, token.logprob)):
            found.setdefault(self.detokenizer.spelling(token_id)[0], _finite(logprob))  # two may be spelled alike
        return found


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _IMPOSSIBLE else _IMPOSSIBLE
