"""One call of `generate`: it gives transformers our cache, and answers each single-token `forward` from the graph."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

from accelerate_awq.decoding.head import ScreenedHead
from accelerate_awq.decoding.loop import choose_tokens, wants_only_tokens
from accelerate_awq.decoding.prefill import prefill
from accelerate_awq.decoding.programs import DECODE, PROMPT, PROMPT_BUCKETS
from accelerate_awq.decoding.step import CaptureError
from accelerate_awq.decoding.workspace import StepInputs, Workspace
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.attention import shallow_copy
from accelerate_awq.model_patches.cache import SlotCache
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT

if TYPE_CHECKING:
    from accelerate_awq.decoding.engine import Engine

_MOST_PROMPT_TOKENS = 1024  # in all rows together
_STEP_ARGUMENTS = {"input_ids", "position_ids", "attention_mask", "use_cache", "return_dict", CACHE_ARGUMENT}


@dataclass
class Tally:
    """How a request's prompt and the steps after it ran."""

    prompt_bucket: int | None = None  # None if it ran eagerly
    compiled: int = 0
    screened: int = 0  # of the compiled steps, those whose head was screened
    eager: Counter[str] = field(default_factory=Counter)  # by reason


class Request:
    def __init__(self, engine: "Engine") -> None:
        self.engine, self.model = engine, engine.model
        self.tally = Tally()
        self.workspace: Workspace | None = None
        self._obstacle = engine.obstacle()
        self._prompt_done = False
        self._cache_refused = False
        self._stock_cache: DynamicCache | None = None
        self._step: tuple[StepInputs, Callable[..., Tensor]] | None = None
        self.head: ScreenedHead | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        # AutoAWQ saves `use_cache: false`, which changes nothing but the speed. Only the caller's own is obeyed.
        self._cache_refused = "use_cache" in kwargs or self.model.generation_config.use_cache is not False
        stand_in: Any = shallow_copy(self.model)
        del vars(stand_in)["generate"]
        vars(stand_in)["forward"] = wraps(self.model.forward)(lambda *a, **k: self._forward(*a, **k))
        hf_compat.intercept_cache_choice(stand_in, self._choose_cache)
        hf_compat.intercept_sampling(stand_in, self._sample)
        try:
            result = stand_in.generate(*args, **kwargs)
        finally:
            vars(stand_in).clear()  # it refers to itself, and would hold the request's tensors until a collection
        cache = getattr(result, CACHE_ARGUMENT, None)
        if isinstance(cache, SlotCache) and self._stock_cache is not None:  # the caller's must outlive our next request
            result[CACHE_ARGUMENT] = cache.copy_into(self._stock_cache)
        return result

    def next_step(self, tokens: Tensor) -> Tensor | None:
        """The logits after `tokens`, if they follow a compiled step and fit the cache as it is."""
        if self._step is None or self.workspace is None:
            return None
        (inputs, step), cache = self._step, self.workspace.cache
        if (slot := cache.slots[0].length) == inputs.attention_mask.shape[1]:
            return None
        inputs.advance(tokens)
        for layer in cache.slots:
            layer.length = slot + 1
        return self._again(step)[: len(tokens)]

    def _again(self, step: Callable[..., Tensor]) -> Tensor:
        self.tally.compiled += 1
        if self.head is None or not getattr(self.engine.step.summary, "has_open_head", False):
            return step()
        self.tally.screened += 1
        return step(self.head)

    def _sample(
        self,
        stock: Callable[..., Any],
        model: Any,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        rules = (logits_processor, stopping_criteria, generation_config)
        if self.workspace is None or synced_gpus or not wants_only_tokens(generation_config):
            return stock(model, input_ids, *rules, synced_gpus, streamer, **model_kwargs)
        return choose_tokens(self, model, input_ids, *rules, streamer, model_kwargs)

    def _choose_cache(
        self, settings: GenerationConfig, model_kwargs: dict[str, Any], stock: Callable[[], None]
    ) -> None:
        given = model_kwargs.get(CACHE_ARGUMENT) is not None
        if not self._cache_refused:
            settings.use_cache = True
        stock()
        cache = model_kwargs.get(CACHE_ARGUMENT)
        self._obstacle = self._obstacle or _cache_obstacle(settings, cache, given)
        if self._obstacle is None and cache is not None:
            self._stock_cache = cache
            self.workspace = self.engine.borrow_workspace(len(cache.layers))
            model_kwargs[CACHE_ARGUMENT] = self.workspace.cache

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.workspace is not None and kwargs.get(CACHE_ARGUMENT) is None and kwargs.get("use_cache"):
            # Phi-3 drops its cache to start over, once the text outgrows its short rotary.
            self.workspace.cache.reset()
            kwargs[CACHE_ARGUMENT] = self.workspace.cache
        if self._prompt_done:
            reason = self._obstacle or self._step_obstacle(args, kwargs)
            if reason is None and self.workspace is not None:
                try:
                    return self._decode(self.workspace, kwargs)
                except CaptureError as error:
                    reason = self._obstacle = self.engine.give_up(DECODE, error)
            self.tally.eager[str(reason)] += 1
        elif self.workspace is not None and self.engine.replays_graphs:
            self._prompt_done = True
            if (tokens := self._prompt_bucket(self.workspace, args, kwargs)) is not None:
                try:
                    return self._prefill(self.workspace, tokens, kwargs)
                except CaptureError as error:
                    self.engine.give_up(PROMPT, error)
        self._prompt_done = True
        self._step = None  # an eager call may move the cache
        if self.workspace is not None and not self._call_obstacle(args, kwargs) and kwargs.get("logits_to_keep") == 1:
            return prefill(self.model, self.workspace.cache.get_seq_length(), kwargs)
        return self.model.forward(*args, **kwargs)

    def _call_obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if self.workspace is None or args or kwargs.get(CACHE_ARGUMENT) is not self.workspace.cache:
            return "a custom decoding method calls the model"
        for name, given in kwargs.items():
            unset = given is None or given is False or (name == "logits_to_keep" and isinstance(given, int))
            if name not in _STEP_ARGUMENTS and not unset:
                return f"the compiled step does not take {name}"
        if any(getattr(kwargs.get(name), "ndim", 2) != 2 for name in ("position_ids", "attention_mask")):
            return "the model's positions or masks have more than two dimensions"
        return None

    def _step_obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if (reason := self._call_obstacle(args, kwargs)) or self.workspace is None:
            return reason
        if kwargs["input_ids"].shape[1] != 1:
            return "several tokens are checked at once"
        if self._step is None and not all(layer.length for layer in self.workspace.cache.slots):
            return "some layers do not use the cache"
        return None

    def _prompt_bucket(self, workspace: Workspace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        """The length to pad the prompt to, if it is short enough to be bound by launches and a graph can take it."""
        if self._call_obstacle(args, kwargs) or self.engine.failure(PROMPT) or kwargs.get("logits_to_keep") != 1:
            return None
        rows, length = kwargs["input_ids"].shape
        tokens = next((bucket for bucket in PROMPT_BUCKETS if length <= bucket), None)
        # Flash attention's wrapper reads the padding mask on the host.
        is_traceable = hf_compat.attention_name(self.model) in ("sdpa", "eager")
        if tokens is None or rows * tokens > _MOST_PROMPT_TOKENS or not is_traceable:
            return None
        if not workspace.cache.slots[0].buffers:  # one eager token shows what the cache must hold
            self.model.forward(kwargs["input_ids"][:1, :1], use_cache=True, **{CACHE_ARGUMENT: workspace.cache})
            workspace.cache.reset()
        return tokens if all(layer.buffers for layer in workspace.cache.slots) else None

    def _prefill(self, workspace: Workspace, tokens: int, kwargs: dict[str, Any]) -> CausalLMOutputWithPast:
        rows, length = kwargs["input_ids"].shape
        for layer in workspace.cache.slots:
            layer.begin(rows)
            layer.reserve(tokens)
            layer.touched = tokens
        inputs = workspace.inputs(tokens)
        inputs.set(0, kwargs["input_ids"], kwargs.get("position_ids"), kwargs.get("attention_mask"))
        logits, _ = self.engine.prompt_step.start(self.model, workspace, inputs)
        self.tally.prompt_bucket = tokens
        return _advanced(workspace.cache, length, logits)

    def _decode(self, workspace: Workspace, kwargs: dict[str, Any]) -> CausalLMOutputWithPast:
        cache = workspace.cache
        slot = cache.slots[0].length
        is_bound = self._step is not None and slot < self._step[0].attention_mask.shape[1]
        for layer in cache.slots:
            if not is_bound:
                layer.reserve(slot + 1)
            layer.touched = max(layer.touched, slot + 1)
        inputs = self._step[0] if self._step is not None and is_bound else workspace.inputs()
        inputs.set(slot, kwargs["input_ids"], kwargs.get("position_ids"), kwargs.get("attention_mask"))
        if self._step is not None and is_bound:
            logits = self._again(self._step[1])
        else:
            logits, step = self.engine.step.start(self.model, workspace, inputs)
            self._step = inputs, step
            self.tally.compiled += 1
        return _advanced(cache, slot + 1, logits)


def _advanced(cache: SlotCache, length: int, logits: Tensor) -> CausalLMOutputWithPast:
    for layer in cache.slots:
        layer.length = length
    outputs: dict[str, Any] = {"logits": logits[: cache.slots[0].rows], CACHE_ARGUMENT: cache}
    return CausalLMOutputWithPast(**outputs)


def _cache_obstacle(settings: GenerationConfig, cache: Any, given: bool) -> str | None:
    if given:
        return "the caller passed a cache"
    if not settings.use_cache:
        return "use_cache is False"
    if settings.disable_compile:
        return "disable_compile is set"
    if settings.is_assistant:
        return "the model is drafting for another"
    if settings.cache_implementation not in (None, "dynamic"):
        return f"cache_implementation is {settings.cache_implementation!r}"
    return None if SlotCache.can_replace(cache) else "the model keeps more than keys and values in its cache"
