"""What the responses of all protocols share: each choice's tokens become parts, until it ends."""

import time
import uuid
from dataclasses import dataclass, field

from accelerate_awq.engine import Output, Sequence, Token
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.output_parser import Parser
from accelerate_awq.serving.parsers.parts import CallEnd, Part, Text
from accelerate_awq.serving.processing.detokenizer import Detokenizer, StopStrings, TextStream
from accelerate_awq.serving.processing.request_processor import EngineRequest
from accelerate_awq.serving.request import GenerationRequest, Json


@dataclass
class Choice:
    index: int
    seq: Sequence
    stream: TextStream
    parser: Parser
    stop_strings: StopStrings | None
    finish: str | None = None
    has_begun: bool = False  # whether anything of it was sent
    num_tokens: int = 0
    num_reasoning_tokens: int = 0
    num_calls: int = 0  # that are complete
    has_broken_call: bool = False  # one that was sent in part
    length: int = 0  # in characters
    # What has not been sent yet. Tokens and their offsets in the text are kept only for their log-probabilities.
    parts: list[Part] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)

    @property
    def awaits_results(self) -> bool:
        return self.finish == "stop" and self.num_calls > 0 and not self.has_broken_call

    def text(self, is_reasoning: bool = False) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text) and part.is_reasoning == is_reasoning)


class ResponseBuilder:
    """Subclasses give it the shapes of a protocol. In those, a long list may be an iterator."""

    id_prefix = ""
    trailer = "data: [DONE]\n\n"

    def __init__(self, detokenizer: Detokenizer, request: GenerationRequest, engine_request: EngineRequest) -> None:
        self.id, self.created = self.id_prefix + uuid.uuid4().hex, int(time.time())
        self.engine_request = engine_request
        self.model, self.streams = engine_request.model, bool(request.stream)
        self.has_logprobs = request.alternatives is not None
        self.detokenizer, self.request, self._max_calls = detokenizer, request, engine_request.max_calls
        self.choices: dict[Sequence, Choice] = {}
        for index, seq in enumerate(engine_request.seqs):
            parser = engine_request.parser()
            stream = TextStream(detokenizer, self._continues(seq), parser.markers)
            stop_strings = StopStrings(request.stops) if request.stops else None
            self.choices[seq] = Choice(index, seq, stream, parser, stop_strings)
        self.prompts, self._num_open = engine_request.seqs[:: request.n or 1], len(engine_request.seqs)

    @property
    def is_finished(self) -> bool:
        return not self._num_open

    @property
    def num_prompt_tokens(self) -> int:
        return sum(seq.prompt_len for seq in self.prompts)

    @property
    def num_cached_tokens(self) -> int:
        return sum(seq.stats.num_cached for seq in self.prompts)

    @property
    def num_new_tokens(self) -> int:
        return sum(choice.num_tokens for choice in self.choices.values())

    def take(self, output: Output) -> list[Json]:
        """The events that `output` completes, if the answer is streamed."""
        seq, token, reason = output
        if (choice := self.choices[seq]).finish or token is None:
            return []
        if self.request.max_tokens == 0:
            choice.finish = "length"
        else:
            self._add(choice, token, reason)
        self._num_open -= choice.finish is not None
        if not self.streams or not (choice.finish or choice.parts):
            return []
        events = self._events(choice)
        choice.has_begun, choice.parts, choice.tokens, choice.offsets = True, [], [], []
        return events

    def first_events(self) -> list[Json]:
        return []

    def keep_alive_events(self) -> list[Json]:
        """For a stream that has been silent. Without any, it gets a comment."""
        return []

    def last_events(self) -> list[Json]:
        raise NotImplementedError

    def error_event(self, error: APIError) -> Json:
        return {"error": error.error}

    def whole(self) -> Json:
        raise NotImplementedError

    def _events(self, choice: Choice) -> list[Json]:
        raise NotImplementedError

    def _continues(self, seq: Sequence) -> bool:
        return False

    def _add(self, choice: Choice, token: Token, reason: str | None) -> None:
        if self.has_logprobs:
            choice.tokens.append(token)
            choice.offsets.append(choice.length)
        text = choice.stream.add(
            None if token.id in choice.seq.request.stop.eos_token_ids else token.id, reason is not None
        )
        choice.length += len(text)
        choice.num_tokens += 1
        for part in choice.parser.feed(text, is_last=reason is not None):
            if isinstance(part, Text):
                self._add_text(choice, part)
            else:
                self._add_to_call(choice, part)
            if choice.finish:
                break
        choice.num_reasoning_tokens += choice.parser.in_reasoning
        if reason is not None and not choice.finish:
            self._flush_content(choice)
            choice.finish = reason

    def _add_text(self, choice: Choice, part: Text) -> None:
        """Stop strings apply only to content."""
        if part.is_reasoning:
            if self.request.include_reasoning is not False:
                choice.parts.append(part)
        elif choice.stop_strings is None or choice.num_tokens <= (self.request.min_tokens or 0):
            choice.parts.append(part)
        else:
            text = choice.stop_strings.add(part.text)
            if text:
                choice.parts.append(Text(text))
            if choice.stop_strings.found is not None:
                choice.finish = "stop"

    def _add_to_call(self, choice: Choice, part: Part) -> None:
        self._flush_content(choice)
        choice.parts.append(part)
        if not isinstance(part, CallEnd):
            return
        if part.is_complete:
            choice.num_calls += 1
            if choice.num_calls == self._max_calls:
                choice.finish = "stop"
        else:
            choice.has_broken_call = True

    def _flush_content(self, choice: Choice) -> None:
        text = "" if choice.stop_strings is None else choice.stop_strings.flush()
        if text:
            choice.parts.append(Text(text))
