"""From a request's fields to sequences, or to a refusal."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from accelerate_awq.engine import Bias, OutputKind, Request, SamplingParams, Sequence, StopRules
from accelerate_awq.generation.config import ConfigReader, eos_token_ids
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.output_parser import FormatParser, OwnParser, Parser
from accelerate_awq.serving.parsers.tools import ToolUse
from accelerate_awq.serving.processing.conversation import template_messages, tool_use
from accelerate_awq.serving.processing.detokenizer import Detokenizer
from accelerate_awq.serving.processing.prompt_encoder import PromptEncoder, TooLong
from accelerate_awq.serving.request import MAX_CHOICES, ChatRequest, CompletionRequest, GenerationRequest, Json, text_of
from accelerate_awq.serving.structured_output.grammar import GrammarError, Grammars
from accelerate_awq.serving.structured_output.lark import answer_grammar

MAX_LOGPROBS = 1 << 21  # that a request makes the server hold

_CUTS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}  # with OpenAI's defaults
_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class EngineRequest:
    model: str
    seqs: list[Sequence]  # `n` for each prompt
    settings: Json  # in which they differ from the model's generation config
    parser: Callable[[], Parser] = Parser
    max_calls: int | None = None


class RequestProcessor:
    """The model, under its own name and those of its adapters."""

    def __init__(
        self, names: list[str], tokenizer: PreTrainedTokenizerBase, reader: ConfigReader, vocabulary: int, context: int
    ) -> None:
        self.names, self.vocabulary, self.context, self._reader = names, vocabulary, context, reader
        self.prompts, self.detokenizer = PromptEncoder(tokenizer), Detokenizer(tokenizer)
        self._own_ends = frozenset({tokenizer.eos_token_id} - {None})
        self._chat_ends = eos_token_ids(reader.config) | self._own_ends | self.prompts.output_format.end_ids
        self.grammars = Grammars(tokenizer, vocabulary, self._chat_ends)

    def check_name(self, name: str | None) -> str:
        if name is not None and name not in self.names:
            models = f"model{'s' * (len(self.names) > 1)} {', '.join(map(repr, self.names))}"
            raise APIError(404, f"This server has only the {models}.", "model", "model_not_found")
        return name or self.names[0]

    def process_chat(self, chat: ChatRequest) -> EngineRequest:
        model, output_format = self.check_name(chat.model), self.prompts.output_format
        messages, tools = template_messages(chat.messages, output_format), tool_use(chat, output_format)
        pieces = self.prompts.render(messages, tools.offered, chat.chat_template_kwargs)
        prompt = self._fitting(partial(self.prompts.encode_chat, pieces), "messages")
        seqs = self._sequences(chat, [prompt], "messages", self._chat_ends)
        if chat.prediction is not None:
            predicted = self.prompts.encode_start(text_of(chat.prediction.content, "prediction"), self.context)
            # Each further choice would build an index of its own.
            seqs[0].request = replace(seqs[0].request, prediction=tuple(predicted))
        state = output_format.reasoning_state(pieces[-1])
        is_constrained = self._constrain(chat, seqs, tools, state)
        parser: Callable[[], Parser] = Parser
        if output_format.own and not is_constrained:
            parser = partial(OwnParser, output_format, tools, pieces[-1])
        elif tools.allowed or state != "closed":
            parser = partial(FormatParser, output_format, tools, state)
        return EngineRequest(model, seqs, self._settings(chat), parser, None if tools.is_parallel else 1)

    def process_completion(self, request: CompletionRequest) -> EngineRequest:
        model = self.check_name(request.model)
        if len(request.prompts) * (request.n or 1) > MAX_CHOICES:
            raise APIError(400, f"A request may have {MAX_CHOICES} choices. Send fewer prompts at a time.", "prompt")
        prompts = [
            self._fitting(partial(self.prompts.encode, prompt, True), "prompt") if isinstance(prompt, str) else prompt
            for prompt in request.prompts
        ]
        ends = self._own_ends if request.answer_schema is None else self._chat_ends
        self._constrain(request, seqs := self._sequences(request, prompts, "prompt", ends), ToolUse(), "closed")
        if request.echo and request.logprobs is not None:
            for seq in seqs:
                seq.request = replace(seq.request, output=OutputKind.PROMPT_LOGPROBS)
        return EngineRequest(model, seqs, self._settings(request))

    def config_rules(self, prompt: list[int], count: int, settings: Json) -> tuple[SamplingParams, StopRules]:
        """What the generation config asks for under a request's `settings`, for `count` new tokens."""
        return self._reader.rules_for(prompt, self.vocabulary, **settings, max_new_tokens=count)

    def _fitting(self, encode: Callable[[int], list[int]], param: str) -> list[int]:
        try:
            return encode(self.context)
        except TooLong:
            raise self._too_long("this request's prompt alone has more", param) from None

    def _too_long(self, sizes: str, param: str) -> APIError:
        # LangChain and LiteLLM know this error by its first words.
        message = f"This model's maximum context length is {self.context} tokens, but {sizes}."
        return APIError(400, f"{message} Shorten it, or lower max_tokens.", param, "context_length_exceeded")

    def _sequences(
        self, request: GenerationRequest, prompts: list[list[int]], param: str, ends: frozenset[int]
    ) -> list[Sequence]:
        counts = [self._num_new_tokens(request, prompt, param) for prompt in prompts]
        if request.alternatives is not None:
            echoed = sum(map(len, prompts)) if isinstance(request, CompletionRequest) and request.echo else 0
            held = (echoed + (0 if request.stream else sum(counts))) * (request.n or 1) * (request.alternatives + 1)
            if held > MAX_LOGPROBS:
                problem = f"An answer may have {MAX_LOGPROBS} log-probabilities, and this one could have {held}."
                raise APIError(400, f"{problem} Ask for fewer choices, tokens or alternatives.", "logprobs")
        seqs = []
        for prompt, count in zip(prompts, counts, strict=True):
            seeds = random.Random(None if request.seed is None else str(request.seed))  # an int would lose its sign
            for _ in range(request.n or 1):
                sampling, stop = self._rules(request, prompt, count, ends)
                seqs.append(Sequence(prompt, Request(sampling, stop, seeds.getrandbits(62))))
        return seqs

    def _num_new_tokens(self, request: GenerationRequest, prompt: list[int], param: str) -> int:
        if (needed := len(prompt) + (1 if request.max_tokens is None else request.max_tokens)) > self.context:
            raise self._too_long(f"this request needs {needed}, of which {len(prompt)} are its prompt", param)
        if not prompt or min(prompt) < 0 or max(prompt) >= self.vocabulary:
            raise APIError(400, f"A prompt must have tokens, with ids under {self.vocabulary}.", param)
        if request.max_tokens is not None:
            return max(request.max_tokens, 1)  # the answer drops a token that was not asked for
        return min(self.context - len(prompt), self.context if isinstance(request, ChatRequest) else _COMPLETION_TOKENS)

    def _constrain(
        self, request: GenerationRequest, seqs: list[Sequence], tools: ToolUse, reasoning_state: str
    ) -> bool:
        if (schema := request.answer_schema) is None and not (tools.is_required or tools.is_strict):
            return False
        if request.ignore_eos:
            raise APIError(400, "An answer that follows a schema has to end. Leave out ignore_eos.", "ignore_eos")
        source = answer_grammar(self.prompts.output_format, schema, tools, reasoning_state)
        try:
            matchers = self.grammars.compile(source, len(seqs))
        except GrammarError as error:
            param = "tools" if schema is None else "response_format"
            raise APIError(
                400, f"The schema cannot be compiled: {error}. Change it, or leave it out.", param
            ) from error
        for seq, matcher in zip(seqs, matchers, strict=True):
            seq.request = replace(seq.request, grammar=matcher)
        return True

    def _rules(
        self, request: GenerationRequest, prompt: list[int], count: int, ends: frozenset[int]
    ) -> tuple[SamplingParams, StopRules]:
        biases = tuple(Bias(*item) for item in sorted((request.logit_bias or {}).items()))
        if not all(0 <= bias.token_id < self.vocabulary for bias in biases):
            raise APIError(400, f"logit_bias takes token ids under {self.vocabulary}.", "logit_bias")
        sampling, stop = self.config_rules(prompt, count, self._settings(request))
        penalties: dict[str, Any] = {
            name: getattr(request, name) or 0.0 for name in ("presence_penalty", "frequency_penalty")
        }
        sampling = replace(sampling, **penalties, biases=sampling.biases + biases, top_logprobs=request.alternatives)
        return sampling, replace(stop, eos_token_ids=frozenset() if request.ignore_eos else stop.eos_token_ids | ends)

    def _settings(self, request: GenerationRequest) -> Json:
        """What the request leaves open is as in the model's generation config, and otherwise as at OpenAI."""
        config, changes = self._reader.config, dict[str, Any]()
        for name, default in _CUTS.items():
            values = getattr(request, name), getattr(config, name) if config.do_sample else None, default
            changes[name] = max(next(value for value in values if value is not None), 0)
        if not changes["temperature"]:
            changes = dict.fromkeys(_CUTS)
        changes["do_sample"] = bool(changes["temperature"])
        changes["repetition_penalty"] = request.repetition_penalty or config.repetition_penalty
        return changes
