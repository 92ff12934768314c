"""What the answers of all routes share: each choice's tokens become parts, until it ends."""

import time
import uuid
from dataclasses import dataclass, field

from accelerate_awq.engine import Output, Sequence, Token
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.output_parser import Call, Parser, Text
from accelerate_awq.serving.processing.detokenizer import Detokenizer, TextStream
from accelerate_awq.serving.processing.request_processor import EngineRequest
from accelerate_awq.serving.request import GenerationRequest, Json


@dataclass
class Choice:
    index: int
    seq: Sequence
    stream: TextStream
    parser: Parser
    finish: str | None = None
    has_begun: bool = False  # whether anything of it was sent
    num_tokens: int = 0
    num_reasoning_tokens: int = 0
    num_calls: int = 0
    length: int = 0  # in characters
    # What has not been sent yet. Tokens and their offsets in the text are kept only for their log-probabilities.
    parts: list[Text | Call] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)

    def text(self, is_reasoning: bool = False) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text) and part.is_reasoning == is_reasoning)


class ResponseBuilder:
    """Subclasses give it the shapes of a route. In those, a long list may be an iterator."""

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
            stream = TextStream(detokenizer, self._continues(seq), request.stops, parser.markers)
            self.choices[seq] = Choice(index, seq, stream, parser)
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
        choice.finish = "stop" if choice.stream.is_stopped else reason
        choice.length += len(text)
        for part in choice.parser.feed(text, is_last=choice.finish is not None):
            choice.parts.append(part)
            choice.num_calls += isinstance(part, Call)
            if choice.num_calls == self._max_calls:
                choice.finish = "stop"
                break
        choice.num_tokens += 1
        choice.num_reasoning_tokens += choice.parser.in_reasoning
