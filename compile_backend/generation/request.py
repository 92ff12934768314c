"""One call of `generate`. An ordinary one becomes sequences of the engine; the others keep transformers' loop."""

import copy
import inspect
from array import array
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, wraps
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation.streamers import BaseStreamer
from transformers.generation.utils import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.engine.probe import Unsupported
from accelerate_awq.engine.sampler import NonFiniteLogits
from accelerate_awq.engine.session import Session
from accelerate_awq.generation import cache, obstacles, rules
from accelerate_awq.generation.cache import PagedCache
from accelerate_awq.generation.loop import decode
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.parallel import ranks
from accelerate_awq.model_patches.stand_ins import shallow_copy

_MAX_CACHES = 2  # with guidance, a request has a second
_EXTRAS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


@dataclass
class Tally:
    """How a request ran."""

    on_engine: bool = False  # False if transformers' loop chose the tokens
    eager_prompt: str | None = None  # why
    cached: int = 0  # prompt tokens that were not computed again
    compiled: int = 0  # steps after the prompt
    screened: int = 0  # of the compiled steps, those whose head was screened
    drafts: int = 0  # compiled steps that checked several tokens for transformers' loop
    accepted: int = 0  # tokens that speculation gained beyond one for each step
    eager: Counter[str] = field(default_factory=Counter)  # by reason

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.accepted / max(self.compiled, 1)


class Request:
    def __init__(self, session: Session, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tally, self._session, self._model = Tally(), session, session.model
        self._args, self._kwargs = args, dict(kwargs)
        self._config: GenerationConfig | None = args[1] if len(args) > 1 else kwargs.get("generation_config")
        # AutoAWQ saves `use_cache: false`, which changes nothing but the speed. Only the caller's own is obeyed.
        if self._model.generation_config.use_cache is False and "use_cache" not in kwargs:
            self._turn_cache_on()
        self._obstacle = session.obstacle or obstacles.in_settings(self._setting, self._model)
        self._caches: list[PagedCache] = []
        self._is_prompt = True

    def run(self) -> Any:
        model, result = self._model, None
        if ranks.is_split(model) and self._setting("max_time") is not None:
            raise ValueError(rules.NO_MAX_TIME)
        if ranks.is_split(model) and self._setting("do_sample"):
            ranks.share_seed()
        forward = wraps(model.forward)(lambda *args, **kwargs: self._checked(self._forward(*args, **kwargs)))
        if isinstance(model.forward, MethodType):  # transformers asks for it several times
            vars(forward)["__signature__"] = _bound_signature(model.forward.__func__)
        stand_in = shallow_copy(model, {"forward": forward, "get_compiled_call": self._stock_compiled_call})
        if self._obstacle is None:
            hf_compat.intercept_sampling(stand_in, self._sample)
        generate = cast(Any, type(model)).generate
        with interrupts.deferred():
            try:
                result = interrupts.allowed(lambda: generate(stand_in, *self._args, **self._kwargs))
                return result
            finally:
                vars(stand_in).clear()  # it refers to itself, and would hold the request's tensors until a collection
                self._close_caches(result)

    def _close_caches(self, result: object) -> None:
        seen = [*self._kwargs.values(), getattr(result, CACHE_ARGUMENT, None)]
        for paged in self._caches:
            is_seen = self._kwargs.get("custom_generate") is not None or any(x is paged.cache for x in seen)
            paged.close(hands_back=is_seen and result is not None)

    def _setting(self, name: str) -> Any:
        given = self._kwargs.get(name, getattr(self._config, name, None))
        return (
            getattr(self._model.generation_config, name, None) if given is None and name not in self._kwargs else given
        )

    def _turn_cache_on(self) -> None:
        if self._config is None:
            self._kwargs["use_cache"] = True
            return
        self._config = copy.copy(self._config)
        self._config.use_cache = True
        if len(self._args) > 1:
            self._args = (self._args[0], self._config, *self._args[2:])
        else:
            self._kwargs["generation_config"] = self._config

    def _sample(
        self,
        stock: Callable[..., object],
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **model_kwargs: Any,
    ) -> object:
        settings = generation_config
        is_plain = not (
            synced_gpus or hf_compat.prepares_own_inputs(model) or any(getattr(settings, x) for x in _EXTRAS)
        )
        started = is_plain and self._start(input_ids, logits_processor, stopping_criteria, settings, model_kwargs)
        if not started:
            return stock(
                model, input_ids, logits_processor, stopping_criteria, settings, synced_gpus, streamer, **model_kwargs
            )
        paged, others = started
        try:
            sequences = decode(
                self._session, paged.seqs, input_ids, others, settings, streamer, self._is_seen(settings, paged.cache)
            )
        finally:
            self.tally.on_engine, self.tally.cached = True, sum(seq.num_cached for seq in paged.seqs)
        steps = sequences.shape[1] - input_ids.shape[1] - 1
        paged.mask = torch.nn.functional.pad(paged.mask, (0, steps), value=True)
        self.tally.screened = max(seq.screened_steps for seq in paged.seqs)
        self.tally.accepted = max(steps - max(seq.num_steps for seq in paged.seqs), 0)
        self._count(self._session.engine.runner.obstacle)
        self._count(self._session.engine.runner.obstacle, steps - self.tally.accepted)
        results: dict[str, Any] = {"sequences": sequences, CACHE_ARGUMENT: paged.cache}
        return GenerateDecoderOnlyOutput(**results) if settings.return_dict_in_generate else sequences

    def _start(
        self,
        input_ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        settings: GenerationConfig,
        model_kwargs: dict[str, Any],
    ) -> tuple[PagedCache, StoppingCriteriaList] | None:
        """If the engine can choose the tokens: the request's sequences, and the criteria that they do not cover."""
        call: dict[str, Any] = model_kwargs | {"input_ids": input_ids, "logits_to_keep": 1}
        rows, length = input_ids.shape
        if obstacles.in_call(call) or self._engine_obstacle():
            return None
        runner, given = self._session.engine.runner, call[CACHE_ARGUMENT]
        known, widths = (
            int(given.get_seq_length()),
            {x.shape[-1] for x in map(call.get, ("attention_mask", "position_ids")) if x is not None},
        )
        is_seen = self._is_seen(settings, given)
        if widths - {length} or (known and not widths) or known >= length or (is_seen and rows > 1):
            return None
        mask = _mask_of(call, length)
        pads = (~mask).sum(1).tolist()
        sampling = rules.sampling_params(processors, bool(settings.do_sample), length, pads, runner.vocab_size)
        stop = rules.stop_rules(criteria, length)
        if sampling.processors or (mask[:, :-1] > mask[:, 1:]).any() or input_ids.max() >= runner.vocab_size:
            return None
        if runner.decoder.rotaries:
            positions = call.get("position_ids")
            first_new = length if positions is None else max(length, int(positions.max()) + 1)
            if first_new + stop.max_new_tokens > runner.decoder.rotary_limit:
                return None
        if isinstance(paged := self._extend(call | {"input_ids": input_ids[:, known:]}), str):
            return None
        seeds = torch.randint(1 << 62, (rows,), device="cpu").tolist() if sampling.temperature else [0] * rows
        for seq, row, count, seed in zip(paged.seqs, input_ids.tolist(), pads, seeds, strict=True):
            seq.token_ids = array("q", row[count:])
            seq.prompt_len, seq.sampling, seq.stop, seq.seed = (
                length - count,
                sampling,
                replace(stop, criteria=()),
                seed,
            )
        return paged, StoppingCriteriaList(stop.criteria)

    def _is_seen(self, settings: GenerationConfig, given: object) -> bool:
        """Whether the caller gets this cache."""
        return bool(settings.return_dict_in_generate) or any(x is given for x in self._kwargs.values())

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        call = kwargs | dict(zip(("input_ids", "further positional arguments"), args, strict=False))
        paged = self._obstacle or obstacles.in_call(call) or self._engine_obstacle() or self._extend(call)
        if isinstance(paged, str):
            self._count(paged)
            return self._model.forward(*args, **kwargs)
        engine, is_prompt = self._session.engine, self._is_prompt
        if not paged.seqs[0].num_computed and not engine.runner.decoder.rotaries:
            self._session.share_prefixes(paged.seqs)
        outputs: dict[str, Any] = {"logits": engine.logits(paged.seqs), CACHE_ARGUMENT: paged.cache}
        self.tally.cached += is_prompt * sum(seq.num_cached for seq in paged.seqs)
        self.tally.drafts += not is_prompt and call["input_ids"].shape[1] > 1
        self._count(engine.runner.obstacle)
        output = CausalLMOutputWithPast(**outputs)
        return output.to_tuple() if call.get("return_dict") is False else output

    def _extend(self, call: Mapping[str, Any]) -> PagedCache | str:
        """Append the tokens of a call of `forward` to its cache's sequences, or say why the engine cannot take it."""
        engine, given, input_ids = self._session.engine, call[CACHE_ARGUMENT], call["input_ids"].cpu()
        paged = next((own for own in self._caches if own.cache is given and own.is_open), None)
        if paged is None and not cache.fits(given, engine):
            return obstacles.FOREIGN_CACHE
        known, (rows, count) = int(given.get_seq_length()), input_ids.shape
        if known and (held := len(paged.seqs) if paged else cache.num_rows(given)) != rows:
            raise RuntimeError(f"The cache holds {held} rows and the input {rows}. Make them agree.")
        mask, num_logits = _mask_of(call, known + count), min(call.get("logits_to_keep") or count, count)
        has_windows = engine.runner.cache.counts_padding
        if reason := obstacles.in_mask(mask, known + count, num_logits, has_windows):
            return reason
        if (offsets := _position_offsets(call.get("position_ids"), mask, count)) is None:
            return "the positions of its tokens do not follow one another"
        if self._is_prompt:
            tokens = known + count + max((self._setting("min_new_tokens") or 0) - 1, 0)
            engine.limits.check_room(rows, tokens, engine.runner.vocab_size)
        if paged is None or not torch.equal(paged.mask, mask[:, :known]):
            self._caches = [own for own in self._caches if own.is_open]
            if older := paged or (len(self._caches) == _MAX_CACHES and self._caches[0]):
                older.close(hands_back=True)
            with interrupts.deferred():
                paged = PagedCache(given, engine, mask[:, :known])
                self._caches.append(paged)
        for seq, row, own, offset in zip(paged.seqs, input_ids, mask[:, known:], offsets, strict=True):
            seq.token_ids.extend(row[own].tolist())
            if seq.num_computed and offset != seq.position_offset:
                seq.salt = None  # a block's hash stands for one offset
            seq.num_logits = num_logits
            seq.position_offset = offset
        paged.mask = mask
        return paged

    def _engine_obstacle(self) -> str | None:
        try:
            self._obstacle = self._session.engine.runner.obstacle
        except Unsupported as error:
            self._obstacle = str(error)
        return self._obstacle

    def _count(self, obstacle: str | None, steps: int = 1) -> None:
        if self._is_prompt:
            self._is_prompt, self.tally.eager_prompt = False, obstacle
        elif obstacle is None:
            self.tally.compiled += steps
        elif steps:
            self.tally.eager[obstacle] += steps

    def _stock_compiled_call(self, *args: Any, **kwargs: Any) -> Callable[..., object]:
        """With a static cache transformers compiles by itself. That must trace the model, and stay with the model."""
        compiled = self._model.get_compiled_call(*args, **kwargs)

        def call(*args: object, **kwargs: object) -> object:
            self._count(f"{self._obstacle or 'the cache is static'}, for which transformers compiles the model itself")
            return self._checked(compiled(*args, **kwargs))

        return call

    def _checked(self, outputs: Any) -> Any:
        if (logits := getattr(outputs, "logits", None)) is None:
            return outputs
        if ranks.is_split(self._model):  # ranks whose arithmetic differs in the last bit must still agree
            outputs["logits"] = logits = ranks.first_ones_tensor(logits)
        if not self._setting("remove_invalid_values") and not logits[:, -1].amax(-1).isfinite().all():
            raise NonFiniteLogits
        return outputs


@lru_cache(16)
def _bound_signature(function: Callable[..., object]) -> inspect.Signature:
    return inspect.signature(MethodType(function, object))


def _mask_of(call: Mapping[str, Any], columns: int) -> Tensor:
    if (mask := call.get("attention_mask")) is None:
        return torch.ones((len(call["input_ids"]), columns), dtype=torch.bool, device="cpu")
    return mask.to("cpu", torch.bool, copy=True)


def _position_offsets(position_ids: Tensor | None, mask: Tensor, count: int) -> list[int] | None:
    """How far each row's last `count` positions lie from its tokens' indices, if that is one number."""
    if position_ids is None:
        position_ids = torch.arange(mask.shape[1], device="cpu")[None]
    elif position_ids.ndim == 3:  # the last three axes are time, height and width, which agree for text
        position_ids = position_ids[-3:]
    offsets = position_ids[..., -count:].cpu() - (mask.cumsum(1)[:, -count:] - 1)
    last = offsets.reshape(-1, *offsets.shape[-2:])[0, :, -1:]
    return None if ((offsets != last) & mask[:, -count:]).any() else last.flatten().tolist()
