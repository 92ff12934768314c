"""One call of `generate`: it gives transformers our cache, and answers each step's `forward` from a graph."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

from accelerate_awq.decoding import obstacles
from accelerate_awq.decoding.head import ScreenedHead
from accelerate_awq.decoding.loop import choose_tokens, wants_only_tokens
from accelerate_awq.decoding.memory import check_room
from accelerate_awq.decoding.prefill import MAX_KEPT_LOGITS, prefill
from accelerate_awq.decoding.programs import DECODE, DRAFT, MAX_DRAFT_TOKENS, PROMPT, PROMPT_BUCKETS
from accelerate_awq.decoding.step import CaptureError
from accelerate_awq.decoding.workspace import StepInputs, Workspace
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.cache import SlotCache, capacity_for
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.parallel import ranks
from accelerate_awq.model_patches.rotaries import frequencies_at, moving_rotaries
from accelerate_awq.model_patches.stand_ins import shallow_copy

if TYPE_CHECKING:
    from accelerate_awq.decoding.engine import Engine

_MAX_PROMPT_TOKENS = 1024  # in all rows together


@dataclass
class Tally:
    """How a request's prompt and the steps after it ran."""

    prompt_bucket: int | None = None  # None if it ran eagerly
    compiled: int = 0
    screened: int = 0  # of the compiled steps, those whose head was screened
    drafts: int = 0  # of the compiled steps, those that checked several tokens
    eager: Counter[str] = field(default_factory=Counter)  # by reason


class Request:
    def __init__(self, engine: "Engine") -> None:
        self.engine, self.model = engine, engine.model
        self.tally = Tally()
        self.workspace: Workspace | None = None
        self._obstacle = engine.obstacle()
        self._prompt_done = False
        self._cache_refused = False
        self._is_custom = False
        self._settings = GenerationConfig()
        self._rotaries = moving_rotaries(self.model)
        self._given_cache: DynamicCache | None = None  # the caller's, which ours continues
        self._stock_cache: DynamicCache | None = None  # the one to return
        self._steps: dict[int, tuple[StepInputs, Callable[..., Tensor]]] = {}  # by tokens; bound to the cache as it is
        self.head: ScreenedHead | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        # AutoAWQ saves `use_cache: false`, which changes nothing but the speed. Only the caller's own is obeyed.
        self._cache_refused = "use_cache" in kwargs or self.model.generation_config.use_cache is not False
        self._is_custom = kwargs.get("custom_generate") is not None
        stand_in: Any = shallow_copy(self.model)
        del vars(stand_in)["generate"]
        vars(stand_in)["forward"] = wraps(self.model.forward)(lambda *a, **k: self._agreed(self._forward(*a, **k)))
        vars(stand_in)["get_compiled_call"] = self._stock_compiled_call
        hf_compat.intercept_cache_choice(stand_in, self._choose_cache)
        hf_compat.intercept_sampling(stand_in, self._sample)
        try:
            result = stand_in.generate(*args, **kwargs)
        finally:
            vars(stand_in).clear()  # it refers to itself, and would hold the request's tensors until a collection
        self._update_given_cache()
        cache = getattr(result, CACHE_ARGUMENT, None)
        if isinstance(cache, SlotCache) and self._stock_cache is not None:  # the caller's must outlive our next request
            result[CACHE_ARGUMENT] = cache.copy_into(self._stock_cache)
        return result

    def _stock_compiled_call(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """With a static cache transformers compiles by itself. That must trace the model, and stay with the model."""
        compiled = self.model.get_compiled_call(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            self.tally.eager[f"{self._obstacle}, for which transformers compiles the model itself"] += 1
            return self._agreed(compiled(*args, **kwargs))

        return call

    def _agreed(self, outputs: Any) -> Any:
        """Ranks whose arithmetic differs in the last bit must still choose the same tokens."""
        if ranks.is_split(self.model):
            outputs["logits"] = ranks.first_ones_tensor(outputs["logits"])
        return outputs

    def next_step(self, tokens: Tensor) -> Tensor | None:
        """The logits after `tokens`, if they follow a compiled step and fit the cache as it is."""
        if 1 not in self._steps or self.workspace is None:
            return None
        (inputs, step), cache = self._steps[1], self.workspace.cache
        if (slot := cache.slots[0].length) == inputs.attention_mask.shape[1]:
            return None
        inputs.advance(tokens)
        self._turn_rotaries(self.workspace, inputs)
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
        model, given, self._settings = self.model, model_kwargs.get(CACHE_ARGUMENT), settings
        if not self._cache_refused:
            settings.use_cache = True
        if settings.max_time is not None and ranks.is_split(model):
            raise ValueError("With max_time the ranks would stop at different tokens. Use max_new_tokens.")
        if settings.do_sample and ranks.is_split(model):
            ranks.share_seed()
        stock()
        if reason := self._obstacle or obstacles.in_settings(settings, model):
            self._obstacle = reason
            return
        own: Any = model_kwargs.get(CACHE_ARGUMENT) if given is None else DynamicCache(config=model.config)
        if not SlotCache.can_replace(own):
            self._obstacle = "the model keeps more than keys and values in its cache"
        elif given is not None and (self._is_custom or (settings.num_beams or 1) > 1):
            self._obstacle = "the caller's cache is reordered by beams or by a custom method"
        elif given is not None and not SlotCache.can_continue(given, own, model.dtype, model.device):
            self._obstacle = "the caller's cache is not a DynamicCache like the model's own"
        else:
            self._given_cache, self._stock_cache = given, own if given is None else given
            self.workspace = self.engine.borrow_workspace(len(own.layers))
            model_kwargs[CACHE_ARGUMENT] = self.workspace.cache
            hf_compat.mark_as_kept(self.workspace.cache, given is not None)
            if given is not None:
                self.workspace.cache.fill_from(given)

    def _update_given_cache(self) -> None:
        if self.workspace is not None and self._given_cache is not None:
            self.workspace.cache.copy_into(self._given_cache)
            self._given_cache = None

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if (workspace := self.workspace) is None:
            if self._prompt_done:
                self.tally.eager[str(self._obstacle)] += 1
            elif _grows_in_place(kwargs.get(CACHE_ARGUMENT), self.model) and kwargs.get("input_ids") is not None:
                self._check_room(*kwargs["input_ids"].shape)
            self._prompt_done = True
            return self.model.forward(*args, **kwargs)
        cache = workspace.cache
        if kwargs.get(CACHE_ARGUMENT) is None and kwargs.get("use_cache") and not self._is_custom:
            # Phi-3 drops its cache to start over, once the text outgrows its short rotary.
            self._update_given_cache()
            self._stock_cache = DynamicCache(config=self.model.config)
            cache.reset()
            kwargs[CACHE_ARGUMENT] = cache
        is_ours = not args and kwargs.get(CACHE_ARGUMENT) is cache
        is_plain = is_ours and not obstacles.in_call(kwargs, ignored=set())
        rows, tokens = kwargs["input_ids"].shape if is_plain else (0, 0)
        is_prompt, self._prompt_done = not self._prompt_done, True
        if is_prompt and is_plain:
            self._check_room(rows, cache.get_seq_length() + tokens + max((self._settings.min_new_tokens or 0) - 1, 0))
            is_prompt = not (cache.get_seq_length() and (tokens == 1 or self._settings.is_assistant))

        if not is_prompt:
            outcome = self._try_step(workspace, kwargs) if is_ours else "a custom decoding method calls the model"
            if not isinstance(outcome, str):
                return outcome
            self.tally.eager[outcome] += 1
        elif is_plain and self.engine.replays_graphs and (bucket := self._prompt_bucket(workspace, kwargs)):
            try:
                return self._prefill(workspace, bucket, kwargs)
            except CaptureError as error:
                self.engine.give_up(PROMPT, error)
        self._steps.clear()  # an eager call may move the cache
        if is_plain and 0 < (kwargs.get("logits_to_keep") or 0) <= MAX_KEPT_LOGITS:
            return prefill(self.model, cache.get_seq_length(), kwargs)
        return self.model.forward(*args, **kwargs)

    def _check_room(self, rows: int, tokens: int) -> None:
        check_room(self.model, rows, capacity_for(tokens), 0 if self.workspace is None else self.workspace.cache.nbytes)

    def _try_step(self, workspace: Workspace, kwargs: dict[str, Any]) -> CausalLMOutputWithPast | str:
        """The step's output, or the reason why it must run eagerly."""
        ignored = set() if kwargs.get("position_ids") is None else obstacles.ABOUT_IMAGES
        if reason := obstacles.in_call(kwargs, ignored):
            return reason
        (rows, tokens), slots = kwargs["input_ids"].shape, workspace.cache.slots
        if not slots[0].length or rows != slots[0].rows:
            return "the model starts its cache afresh"
        if not self._steps and not all(layer.length for layer in slots):
            return "some layers do not use the cache"
        if tokens > 1 and (rows > 1 or tokens > MAX_DRAFT_TOKENS):
            return f"it has several tokens in each of several rows, or more than {MAX_DRAFT_TOKENS} tokens"
        program = DECODE if tokens == 1 else DRAFT
        while (reason := self.engine.failure(program)) is None:
            try:
                return self._decode(workspace, kwargs)
            except CaptureError as error:
                self._steps.clear()
                self.engine.give_up(program, error)
        return reason

    def _prompt_bucket(self, workspace: Workspace, kwargs: dict[str, Any]) -> int | None:
        """The length to pad the prompt to, if it is short enough to be bound by launches and a graph can take it."""
        is_special = self._rotaries or workspace.cache.get_seq_length() or self.engine.step.program.own_attention
        if is_special or self.engine.failure(PROMPT) or kwargs.get("logits_to_keep") != 1:
            return None
        rows, length = kwargs["input_ids"].shape
        tokens = next((bucket for bucket in PROMPT_BUCKETS if length <= bucket), None)
        # Flash attention's wrapper reads the padding mask on the host.
        is_traceable = hf_compat.attention_name(self.model) in ("sdpa", "eager")
        if tokens is None or rows * tokens > _MAX_PROMPT_TOKENS or not is_traceable:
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
        workspace.axes = _axes(kwargs)
        inputs = PROMPT.inputs(workspace, tokens)
        inputs.set(0, kwargs["input_ids"], kwargs.get("position_ids"), kwargs.get("attention_mask"))
        logits, _ = self.engine.prompt_step.start(self.model, workspace, inputs)
        self.tally.prompt_bucket = tokens
        return _advanced(workspace.cache, length, logits)

    def _decode(self, workspace: Workspace, kwargs: dict[str, Any]) -> CausalLMOutputWithPast:
        cache, (rows, tokens) = workspace.cache, kwargs["input_ids"].shape
        slot, compiled = cache.slots[0].length, self.engine.step if tokens == 1 else self.engine.draft_step
        if slot + tokens > cache.slots[0].buffers[0].shape[2] or workspace.axes != _axes(kwargs):
            self._check_room(rows, slot + tokens)
            self._steps.clear()
            workspace.axes = _axes(kwargs)
        for layer in cache.slots:
            layer.reserve(slot + tokens)
            layer.touched = max(layer.touched, slot + tokens)
        inputs, step = self._steps.get(tokens) or (compiled.program.inputs(workspace, tokens), None)
        inputs.set(slot, kwargs["input_ids"], kwargs.get("position_ids"), kwargs.get("attention_mask"))
        self._turn_rotaries(workspace, inputs)
        if step is not None:
            logits = self._again(step)
        else:
            logits, step = compiled.start(self.model, workspace, inputs)
            self._steps[tokens] = inputs, step
            self.tally.compiled += 1
        self.tally.drafts += tokens > 1
        return _advanced(cache, slot + tokens, logits[:, -(kwargs.get("logits_to_keep") or 0) :])

    def _turn_rotaries(self, workspace: Workspace, inputs: StepInputs) -> None:
        if self._rotaries:
            position_ids = inputs.position_ids[..., : workspace.cache.slots[0].rows, :]
            workspace.set_frequencies(frequencies_at(self._rotaries, position_ids))


def _grows_in_place(cache: Any, model: Any) -> bool:
    """Whether all of a stock cache stays on the model's one device."""
    return SlotCache.can_replace(cache) and not any(cache.is_sliding) and not hasattr(model, "_hf_hook")


def _axes(kwargs: dict[str, Any]) -> tuple[int, ...]:
    return tuple(getattr(kwargs.get("position_ids"), "shape", ())[:-2])


def _advanced(cache: SlotCache, length: int, logits: Tensor) -> CausalLMOutputWithPast:
    for layer in cache.slots:
        layer.length = length
    outputs: dict[str, Any] = {"logits": logits[: cache.slots[0].rows], CACHE_ARGUMENT: cache}
    return CausalLMOutputWithPast(**outputs)
