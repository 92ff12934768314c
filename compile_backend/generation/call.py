"""One call of `generate`. transformers' own method runs, on a proxy of the model that turns to the engine.

An ordinary call hands its whole loop over. Any other keeps transformers' loop, in which the engine runs `forward`.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache, wraps
from types import MethodType
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation.streamers import BaseStreamer
from transformers.generation.utils import GenerateDecoderOnlyOutput

from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.engine import Engine, NonFiniteLogits, Session, Unsupported
from accelerate_awq.generation import fallback_reasons, rules
from accelerate_awq.generation.adapter_names import check_adapter_names, name_adapters
from accelerate_awq.generation.arguments import Arguments
from accelerate_awq.generation.engine_loop import decode
from accelerate_awq.generation.engine_rows import Prepared, Rows, make_rows
from accelerate_awq.generation.image_arguments import CallImages
from accelerate_awq.generation.paged_cache import OpenCaches
from accelerate_awq.generation.paged_forward import compute_logits, extend_cache
from accelerate_awq.generation.stats import CallStats
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.parallel import ranks
from accelerate_awq.model_patches.proxies import shallow_copy

_EXTRA_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


class GenerateCall:
    def __init__(self, session: Session, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.stats = CallStats()
        self._session = session
        self._model = session.model
        self._arguments = Arguments(self._model, args, kwargs)
        self._eager_reason = session.eager_reason or fallback_reasons.in_settings(self._arguments.setting, self._model)
        self._caches = OpenCaches()
        self._images: CallImages | None = None
        self._image_reason: str | None = None  # why the engine does not take them

    def run(self) -> Any:
        arguments = self._arguments
        if ranks.is_tensor_parallel(self._model):
            if arguments.setting("max_time") is not None:
                raise ValueError(rules.NO_MAX_TIME)
            if arguments.setting("do_sample"):
                ranks.share_seed()
        if arguments.kwargs.get("pixel_values") is not None and self._eager_reason is None:
            self._take_images()
        proxy = self._proxy()
        generate = cast(Any, type(self._model)).generate
        result = None
        with interrupts.deferred():
            try:
                result = interrupts.allowed(lambda: generate(proxy, *arguments.args, **arguments.kwargs))
                self._warn_of_eager_steps()
                return result
            finally:
                vars(proxy).clear()  # it refers to itself, and would hold the call's tensors until a collection
                self._caches.close(lambda cache: result is not None and self._is_seen(cache, result))

    def _take_images(self) -> None:
        try:
            engine = self._session.engine
            if engine.eager_reason is None:
                self._images = CallImages(engine, self._model, self._arguments)
        except Unsupported as error:
            self._image_reason = f"the compiled step does not take these images: {error}"

    def _warn_of_eager_steps(self) -> None:
        if self.stats.eager and not fallback_reasons.asks_for_eager(self._arguments.setting):
            self._session.warn_of_eager_steps(next(iter(self.stats.eager)))

    def _proxy(self) -> PreTrainedModel:
        model = self._model
        forward = wraps(model.forward)(lambda *args, **kwargs: self._checked(self._forward(*args, **kwargs)))
        if isinstance(model.forward, MethodType):  # transformers asks for it several times
            function = type(model).forward if hf_compat.has_trainer_forward(model) else model.forward.__func__
            vars(forward)["__signature__"] = _bound_signature(function)
        proxy = shallow_copy(model, {"forward": forward, "get_compiled_call": self._upstream_compiled_call})
        if self._eager_reason is None:
            hf_compat.intercept_sampling(proxy, self._sample)
        return proxy

    def _is_seen(self, cache: object, result: object) -> bool:
        is_custom = self._arguments.kwargs.get("custom_generate") is not None
        return is_custom or self._arguments.includes(cache) or getattr(result, CACHE_ARGUMENT, None) is cache

    def _engine_for(self, call: dict[str, Any]) -> Engine:
        """Raises `Unsupported` if these arguments of `forward` cannot have a compiled step."""
        reason = self._eager_reason or fallback_reasons.in_call(call)
        if reason is not None:
            raise Unsupported(reason)
        try:
            self._eager_reason = self._session.engine.eager_reason
        except Unsupported as error:
            self._eager_reason = str(error)
        if self._eager_reason is not None:
            raise Unsupported(self._eager_reason)
        check_adapter_names(self._session, len(call["input_ids"]))
        return self._session.engine

    def _sample(
        self,
        upstream: Callable[..., object],
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **model_kwargs: Any,
    ) -> object:
        """In the place of transformers' loop."""
        settings = generation_config
        cache = model_kwargs.get(CACHE_ARGUMENT)
        shows_cache = bool(settings.return_dict_in_generate) or self._arguments.includes(cache)
        call: dict[str, Any] = model_kwargs | {"input_ids": input_ids}
        embeds = call.pop("inputs_embeds", None)
        prepared = Prepared(call, embeds, logits_processor, stopping_criteria, bool(settings.do_sample), shows_cache)
        wants_more = any(getattr(settings, name) for name in _EXTRA_OUTPUTS)
        rows = None if synced_gpus or wants_more or hf_compat.prepares_own_inputs(model) else self._rows(prepared)
        if rows is None:
            return upstream(
                model, input_ids, logits_processor, stopping_criteria, settings, synced_gpus, streamer, **model_kwargs
            )
        name_adapters(self._session, rows.seqs)
        sequences = self._decode(rows, input_ids, settings, streamer, shows_cache)
        results: dict[str, Any] = {"sequences": sequences, CACHE_ARGUMENT: cache}
        return GenerateDecoderOnlyOutput(**results) if settings.return_dict_in_generate else sequences

    def _rows(self, prepared: Prepared) -> Rows | None:
        """None if the engine cannot choose the tokens. `explain` then says that the call kept transformers' loop."""
        try:
            engine = self._engine_for(prepared.call | {"logits_to_keep": 1})
            if self._images is not None:
                call, images = self._images.for_engine(prepared.call)
                prepared = prepared._replace(call=call, images=images)
            return make_rows(engine, self._caches, prepared, self._arguments)
        except Unsupported:
            return None

    def _decode(
        self,
        rows: Rows,
        input_ids: Tensor,
        settings: GenerationConfig,
        streamer: BaseStreamer | None,
        shows_cache: bool,
    ) -> Tensor:
        engine = self._session.engine
        stats = self.stats
        stats.on_engine = True
        with interrupts.deferred():
            try:
                sequences = interrupts.allowed(lambda: decode(engine, rows, input_ids, settings, streamer, shows_cache))
            finally:
                stats.cached = sum(seq.stats.num_cached for seq in rows.seqs)
                if rows.paged is None:
                    engine.abort(rows.seqs)
        num_decoded = sequences.shape[1] - input_ids.shape[1] - 1  # the last token is chosen, and not computed
        if rows.paged is not None:
            rows.paged.mask = F.pad(rows.paged.mask, (0, num_decoded), value=True)
        stats.screened = max(seq.stats.num_screened_steps for seq in rows.seqs)
        stats.accepted = max(num_decoded - max(seq.stats.num_steps for seq in rows.seqs), 0)
        stats.count(engine.eager_reason)
        stats.count(engine.eager_reason, num_decoded - stats.accepted)
        return sequences

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        call = kwargs | dict(zip(("input_ids", "further positional arguments"), args, strict=False))
        is_prompt = not self.stats.has_prefilled
        room_for = max((self._arguments.setting("min_new_tokens") or 0) - 1, 0) if is_prompt else None
        try:
            engine = self._engine_for(call)
            images = None
            if is_prompt and self._images is not None:
                call, images = self._images.for_engine(call)
            paged = extend_cache(engine, self._caches, call, room_for, images)
        except Unsupported as error:
            reason = str(error)
        else:
            name_adapters(self._session, paged.seqs)
            output = compute_logits(engine, paged)
            if is_prompt:
                self.stats.cached = sum(seq.stats.num_cached for seq in paged.seqs)
            elif call["input_ids"].shape[1] > 1:
                self.stats.drafts += 1
            self.stats.count(engine.eager_reason)
            return output.to_tuple() if call.get("return_dict") is False else output
        if is_prompt:
            reason = self._image_reason or reason
            if self._images is not None:
                kwargs = self._images.for_upstream(kwargs)
        self.stats.count(reason)
        return self._model.forward(*args, **kwargs)

    def _upstream_compiled_call(self, *args: Any, **kwargs: Any) -> Callable[..., object]:
        """With a static cache transformers compiles by itself. That must trace the model, and stay with the model."""
        compiled = self._model.get_compiled_call(*args, **kwargs)
        reason = f"{self._eager_reason or 'the cache is static'}, for which transformers compiles the model itself"

        def call(*args: object, **kwargs: object) -> object:
            self.stats.count(reason)
            return self._checked(compiled(*args, **kwargs))

        return call

    def _checked(self, outputs: Any) -> Any:
        logits = getattr(outputs, "logits", None)
        if logits is None:
            return outputs
        if ranks.is_tensor_parallel(self._model):  # ranks whose arithmetic differs in the last bit must still agree
            logits = ranks.broadcast_tensor(logits)
            outputs["logits"] = logits
        if not self._arguments.setting("remove_invalid_values") and not logits[:, -1].amax(-1).isfinite().all():
            raise NonFiniteLogits
        return outputs


@lru_cache(16)
def _bound_signature(function: Callable[..., object]) -> inspect.Signature:
    return inspect.signature(MethodType(function, object))
