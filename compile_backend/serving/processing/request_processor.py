"""From an internal request to the engine's sequences, or to an error."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from transformers import PreTrainedTokenizerBase

from accelerate_awq.engine import Bias, OutputKind, Request, SamplingParams, Sequence, StopRules
from accelerate_awq.generation.chat_template import image_numbers
from accelerate_awq.generation.config import ConfigDefaults, ConfigReader
from accelerate_awq.model_patches.images.prompt import PromptImages
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.output_format import Start
from accelerate_awq.serving.parsers.output_parser import FormatParser, Parser, WholeCalls
from accelerate_awq.serving.parsers.response_template import ResponseTemplateParser
from accelerate_awq.serving.parsers.schemas import SchemaError
from accelerate_awq.serving.parsers.tools import ToolUse
from accelerate_awq.serving.processing.conversation import template_messages, text_of, tool_use
from accelerate_awq.serving.processing.detokenizer import Detokenizer
from accelerate_awq.serving.processing.image_reader import ImageReader
from accelerate_awq.serving.processing.prompt_encoder import PromptEncoder, TooLong
from accelerate_awq.serving.request import MAX_CHOICES, ChatRequest, CompletionRequest, GenerationRequest, Json
from accelerate_awq.serving.structured_output.answer import answer_grammar
from accelerate_awq.serving.structured_output.grammar import GrammarError, Grammars, Matcher
from accelerate_awq.serving.structured_output.limits import check_limits

MAX_LOGPROBS = 1 << 21  # that a request makes the server hold

_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_COMPLETION_TOKENS = 16  # OpenAI's default

Encoded = TypeVar("Encoded")


class ChatPrompt(NamedTuple):
    token_ids: list[int]
    last_piece: str  # of its text
    images: PromptImages | None


@dataclass(frozen=True)
class EngineRequest:
    model: str
    seqs: list[Sequence]  # `n` for each prompt
    settings: Json  # the sampling settings that take the place of the generation config's
    parser: Callable[[], Parser] = Parser
    max_calls: int | None = None


class RequestProcessor:
    """For one model, under its own name and those of its adapters."""

    def __init__(
        self, names: list[str], tokenizer: PreTrainedTokenizerBase, reader: ConfigReader, vocabulary: int, context: int
    ) -> None:
        self.names = names
        self.vocabulary = vocabulary
        self.context = context
        self.prompts = PromptEncoder(tokenizer)
        self.detokenizer = Detokenizer(tokenizer)
        self.images: ImageReader | None = None
        self.no_images_reason = "The model takes none in the place of tokens."
        self._defaults = ConfigDefaults(reader, vocabulary)
        self._own_ends = self._defaults.stop.eos_token_ids | (frozenset({tokenizer.eos_token_id}) - {None})
        self._chat_ends = self._own_ends | self.prompts.output_format.end_ids
        self.grammars = Grammars(tokenizer, vocabulary, self._chat_ends)

    def check_name(self, name: str | None) -> str:
        if name is not None and name not in self.names:
            models = f"model{'s' * (len(self.names) > 1)} {', '.join(map(repr, self.names))}"
            raise APIError(404, f"This server has only the {models}.", "model", "model_not_found")
        return name or self.names[0]

    def process_chat(self, chat: ChatRequest, cache_scope: str = "") -> EngineRequest:
        model = self.check_name(chat.model)
        output_format = self.prompts.output_format
        tools = tool_use(chat, output_format)
        prompt, last_piece, images = self._fitting(partial(self.chat_prompt, chat, tools.offered), "messages")
        counts = self._num_new_tokens(chat, [prompt], "messages")
        start = output_format.start_after(last_piece) if chat.starts_a_turn else Start.IN_CONTENT
        grammar = self._grammar(chat, tools, start)
        seqs = self._sequences(chat, [prompt], counts, grammar, cache_scope)
        for seq in seqs:
            seq.request = seq.request.with_images(images)
        parser: Callable[[], Parser] = partial(FormatParser, output_format, tools, start, grammar is not None)
        if output_format.response_template and grammar is None:
            parser = partial(ResponseTemplateParser, output_format, tools, last_piece)
        if tools.allowed and not chat.stream:
            parser = partial(WholeCalls, parser)
        return EngineRequest(model, seqs, self._settings(chat), parser, None if tools.is_parallel else 1)

    def chat_prompt(self, chat: ChatRequest, tools: list[Json], limit: int) -> ChatPrompt:
        """Raises `TooLong` for one that is far over the `limit`."""
        urls = chat.image_urls
        if not urls:
            pieces = self.prompts.render_chat(chat, tools)
            return ChatPrompt(self.prompts.encode_chat(pieces, limit), pieces[-1], None)
        if self.images is None:
            problem = "This server cannot read images, and no address is fetched."
            raise APIError(400, f"{problem} {self.no_images_reason}", "messages")
        order = image_numbers(template_messages(chat.messages, self.prompts.output_format))  # results may be moved
        pieces = self.prompts.render_chat(chat, tools, self.images.prompts.template)
        token_ids, images = self.images.read(urls, order, pieces, self.prompts.encode_chat, limit)
        return ChatPrompt(token_ids, pieces[-1], images)

    def process_completion(self, request: CompletionRequest, cache_scope: str = "") -> EngineRequest:
        model = self.check_name(request.model)
        if len(request.prompts) * (request.n or 1) > MAX_CHOICES:
            raise APIError(400, f"A request may have {MAX_CHOICES} choices. Send fewer prompts at a time.", "prompt")
        prompts = []
        for prompt in request.prompts:
            if isinstance(prompt, str):
                encode = partial(self.prompts.encode, prompt, request.add_special_tokens is not False)
                prompt = self._fitting(encode, "prompt")
            prompts.append(prompt)
        counts = self._num_new_tokens(request, prompts, "prompt")
        grammar = self._grammar(request, ToolUse(), start=None)
        return EngineRequest(
            model, self._sequences(request, prompts, counts, grammar, cache_scope), self._settings(request)
        )

    def config_rules(self, prompt: list[int], count: int, settings: Json) -> tuple[SamplingParams, StopRules]:
        """What the generation config asks for under a request's `settings`, for `count` new tokens."""
        return self._defaults.rules_for(prompt, count, settings)

    def _fitting(self, encode: Callable[[int], Encoded], param: str) -> Encoded:
        try:
            return encode(self.context)
        except TooLong:
            raise self._too_long("this request's prompt alone has more", param) from None

    def _too_long(self, sizes: str, param: str) -> APIError:
        # LangChain and LiteLLM know this error by its first words.
        message = f"This model's maximum context length is {self.context} tokens, but {sizes}."
        return APIError(400, f"{message} Shorten it, or lower max_tokens.", param, "context_length_exceeded")

    def _num_new_tokens(self, request: GenerationRequest, prompts: list[list[int]], param: str) -> list[int]:
        """The most that the answer to each prompt may have."""
        counts = []
        for prompt in prompts:
            is_open = request.max_tokens is None or request.lowers_max_tokens
            needed = len(prompt) + (1 if is_open else request.max_tokens or 0)
            if needed > self.context:
                raise self._too_long(f"this request needs {needed}, of which {len(prompt)} are its prompt", param)
            if not prompt or min(prompt) < 0 or max(prompt) >= self.vocabulary:
                raise APIError(400, f"A prompt must have tokens, with ids under {self.vocabulary}.", param)
            default = self.context if isinstance(request, ChatRequest) else _COMPLETION_TOKENS
            wanted = default if request.max_tokens is None else request.max_tokens
            count = min(wanted, self.context - len(prompt))
            if (request.min_tokens or 0) > count:
                raise APIError(400, f"min_tokens is over the {count} that the answer may have. Lower it.", "min_tokens")
            counts.append(max(count, 1))  # the response drops a token that was not asked for
        _check_logprobs(request, prompts, counts)
        return counts

    def _grammar(self, request: GenerationRequest, tools: ToolUse, start: Start | None) -> Matcher | None:
        structure = request.structure
        if structure is None and not (tools.is_required or tools.is_strict):
            return None
        for name in ("ignore_eos", "min_tokens"):
            if getattr(request, name):
                raise APIError(400, f"An answer that follows a schema has to end. Leave out {name}.", name)
        if isinstance(request, ChatRequest) and request.continue_final_message:
            problem = "A message that is continued cannot be held to a schema."
            raise APIError(400, f"{problem} Leave out its beginning, or the schema.", "continue_final_message")
        if tools.allowed and self.prompts.output_format.calls is None:
            problem = "This model's tool calls can be read, but not held to a schema."
            raise APIError(400, f"{problem} Use tool_choice auto, without strict or response_format.", "tools")
        param = "response_format" if request.structured_outputs is None else "structured_outputs"
        param = "tools" if structure is None else param
        check_limits(structure, tools, param)
        try:
            return self.grammars.compile(answer_grammar(self.prompts.output_format, structure, tools, start))
        except (GrammarError, SchemaError) as error:
            raise APIError(
                400, f"The schema cannot be compiled: {error}. Change it, or leave it out.", param
            ) from error

    def _sequences(
        self,
        request: GenerationRequest,
        prompts: list[list[int]],
        counts: list[int],
        grammar: Matcher | None,
        cache_scope: str,
    ) -> list[Sequence]:
        """All of a request's sequences are made here."""
        is_chat = isinstance(request, ChatRequest)
        ends = self._ends(request, self._chat_ends if is_chat or grammar else self._own_ends)
        biases = self._biases(request, ends)
        settings = self._settings(request)
        output = OutputKind.PROMPT_LOGPROBS if _scores_prompt(request) else OutputKind.TOKENS
        prediction = self._prediction(request)
        seqs: list[Sequence] = []
        for prompt, count in zip(prompts, counts, strict=True):
            seeds = random.Random(None if request.seed is None else str(request.seed))  # an int would lose its sign
            for _ in range(request.n or 1):
                sampling, stop = self.config_rules(prompt, count, settings)
                sampling = replace(
                    sampling,
                    presence_penalty=request.presence_penalty or 0.0,
                    frequency_penalty=request.frequency_penalty or 0.0,
                    biases=sampling.biases + biases,
                    top_logprobs=request.alternatives,
                )
                own = Request(
                    sampling,
                    replace(stop, eos_token_ids=ends),
                    seeds.getrandbits(62),
                    output=output,
                    grammar=None if grammar is None else grammar.copy(),
                    prediction=() if seqs else prediction,  # each further choice would build an index of its own
                    cache_scope=cache_scope,
                )
                seqs.append(Sequence(prompt, own))
        return seqs

    def _prediction(self, request: GenerationRequest) -> tuple[int, ...]:
        if not isinstance(request, ChatRequest) or request.prediction is None:
            return ()
        return tuple(self.prompts.encode_start(text_of(request.prediction.content, "prediction"), self.context))

    def _ends(self, request: GenerationRequest, own: frozenset[int]) -> frozenset[int]:
        ends = frozenset(request.stop_token_ids or ())
        self._check_ids(ends, "stop_token_ids")
        return ends if request.ignore_eos else ends | own

    def _biases(self, request: GenerationRequest, ends: frozenset[int]) -> tuple[Bias, ...]:
        self._check_ids(frozenset(request.logit_bias or ()), "logit_bias")
        biases = [Bias(*item) for item in sorted((request.logit_bias or {}).items())]
        if request.min_tokens:
            biases += [Bias(end, -math.inf, request.min_tokens) for end in sorted(ends) if end < self.vocabulary]
        return tuple(biases)

    def _check_ids(self, token_ids: frozenset[int], param: str) -> None:
        if not all(0 <= token_id < self.vocabulary for token_id in token_ids):
            raise APIError(400, f"{param} takes token ids under {self.vocabulary}.", param)

    def _settings(self, request: GenerationRequest) -> Json:
        """What the request leaves open is as in the model's generation config, and otherwise as at OpenAI."""
        settings = {}
        for name in (*_FILTERS, "repetition_penalty"):
            given = getattr(request, name)
            settings[name] = getattr(self._defaults.sampling, name) if given is None else max(given, 0)
        if not settings["temperature"]:
            settings |= {name: getattr(SamplingParams, name) for name in _FILTERS}
        return settings


def _scores_prompt(request: GenerationRequest) -> bool:
    return isinstance(request, CompletionRequest) and bool(request.echo) and request.logprobs is not None


def _check_logprobs(request: GenerationRequest, prompts: list[list[int]], counts: list[int]) -> None:
    if request.alternatives is None:
        return
    echoed = sum(map(len, prompts)) if _scores_prompt(request) else 0
    held = (echoed + (0 if request.stream else sum(counts))) * (request.n or 1) * (request.alternatives + 1)
    if held > MAX_LOGPROBS:
        problem = f"An answer may have {MAX_LOGPROBS} log-probabilities, and this one could have {held}."
        raise APIError(400, f"{problem} Ask for fewer choices, tokens or alternatives.", "logprobs")
