"""Finding the fastest way to run a model that still gives its own logits."""

from functools import cached_property

import torch
from torch import Tensor

from accelerate_awq.compiler.backend import replays_graphs, uses_inductor
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.custom_ops.tuning.tuner import passing_shapes
from accelerate_awq.engine.adapter_slots import AdapterSlots
from accelerate_awq.engine.errors import DEVICE_FAULT_HINT, Unsupported
from accelerate_awq.engine.execution.calibration import Calibration, rounded_specs, why_not_rounded
from accelerate_awq.engine.execution.cuda_graphs import CudaGraphRunner
from accelerate_awq.engine.execution.executor import split_into_passes
from accelerate_awq.engine.execution.model_runner import ModelRunner
from accelerate_awq.engine.execution.paged_model import PagedModel
from accelerate_awq.engine.execution.probe import Probe, without_tuning
from accelerate_awq.engine.execution.rounding import Rounding, relative_errors, tolerance
from accelerate_awq.engine.kv_cache.coordinator import CacheCoordinator
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.paged.cache_specs import LayerSpec
from accelerate_awq.model_patches.paged.decoder import Decoder
from accelerate_awq.model_patches.paged.kv_cache import KVCache
from accelerate_awq.model_patches.paged.taps import TappedStatesSpec, Taps
from accelerate_awq.model_patches.parallel import ranks

_FIRST_BLOCKS = 7  # unlike any other size in the first step, which Dynamo traces
_ROUNDED_MARGIN = 2  # times the error of an eager step over a rounded cache, since other sums tip other codes
_POSITIONS = [1, 2, 0, 1, 3, 2]  # in the text, of the rows of `_two_steps`


class Preparation:
    """Each way of running the model is checked against the probe before it is chosen."""

    def __init__(self, snapshot: ModelSnapshot, tapped_layers: tuple[int, ...] = ()) -> None:
        self._snapshot = snapshot
        self._tapped_layers = tapped_layers
        decoder = Decoder(snapshot.model)
        self._probe = Probe.of(decoder)
        self.vocab_size = self._probe.logits.shape[1]
        self._tolerance = tolerance(decoder.dtype)
        self.calibration = Calibration()
        self._build(decoder, self._probe.specs)

    def _build(self, decoder: Decoder, specs: list[LayerSpec]) -> None:
        snapshot, tapped_layers = self._snapshot, self._tapped_layers
        cache = KVCache(specs, _FIRST_BLOCKS, decoder.device, TappedStatesSpec.of(decoder.model, tapped_layers))
        self.model = PagedModel(decoder, cache, snapshot.config.mode, snapshot.fingerprint, AdapterSlots(snapshot))
        if cache.tapped is not None:
            self.model.taps = Taps(tapped_layers, cache.tapped.tensors)
        self.cache = CacheCoordinator(self.model.cache, self.model.is_tensor_parallel)
        self.runner = ModelRunner(self.model, self.cache.managers)

    def run(self, eager_reason: str | None) -> None:
        """Raises `Unsupported` if the model does not work with a paged cache at all."""
        with without_tuning(self.model.decoder):
            self._choose_attention()
            if self._snapshot.config.kv_cache_bits:
                self._round_the_cache(self._snapshot.config.kv_cache_bits)
        model = self.model
        model.eager_reason = eager_reason
        if eager_reason is None:
            self._compile()
        if model.eager_reason is None and replays_graphs(device_for(model.decoder.device), model.mode):
            self.runner.cuda_graphs = CudaGraphRunner(model.decoder.device, model.is_tensor_parallel)

    def _choose_attention(self) -> None:
        model = self.model
        problem = model.latent_weights.use(self._snapshot) or self._problem()
        if problem is None:
            return
        model.latent_weights.stop_using()
        model.own_attention_reason = f"with ours the step {problem}"
        model.bind(model.weights)
        for layer, spec in zip(model.cache.layers, self._probe.specs, strict=True):
            if layer.attention is not None and spec.attention is not None:
                layer.attention.spec = spec.attention  # without the mask that the failed step has noted
        upstream = model.decoder.model
        if model.cache.is_recurrent or not hf_compat.takes_static_cache(upstream) or self._problem():
            raise Unsupported(f"{type(upstream).__name__} does not work with a paged cache: its step {problem}")

    def _round_the_cache(self, bits: int) -> None:
        """Only now, because our attention was checked more strictly than a rounded cache would allow."""
        reason = why_not_rounded(self.model)
        if reason is not None:
            fallback_log.record(self.model, f'kv_cache_dtype="int{bits}" has no effect, because {reason}')
            return
        self._build(self.model.decoder, rounded_specs(self.model, bits))
        self.calibration.update(self.model, self.cache, self._snapshot)
        self._tolerance += _ROUNDED_MARGIN * self._error()

    def _error(self) -> float:
        return float(relative_errors(self._logits(self._probe.token_ids), self._probe.logits[_POSITIONS]).max())

    def _compile(self) -> None:
        model = self.model
        problem = self._problem()
        if problem and model.num_loaded:
            model.discard_saved_graphs()
            problem = self._problem()
        if problem and uses_inductor(device_for(model.decoder.device), model.mode):
            model.skips_inductor = True
            reason = f"the step is called directly, because in its self-check Inductor's {problem}"
            problem = self._problem()
            if problem is None:
                fallback_log.record(model, reason)
        if problem:
            model.stop_compiling(f"in its self-check it {problem}")

    def _problem(self) -> str | None:
        """What is wrong with a step as the model would run it now. All ranks agree."""
        decoder = self.model.decoder
        failure = None
        deviation = None
        try:
            error = self._error()
            if self._probe.logits.isfinite().all() and not error <= self._tolerance:
                deviation = f"gave logits that are {error:.0%} off"
        except torch.OutOfMemoryError:
            raise
        except Exception as cause:
            raise_if_broken(decoder.device, "the check of a step", DEVICE_FAULT_HINT)
            failure = f"failed with {first_line(cause)}"
        failure = self._on_any_rank(failure)
        if failure is not None:
            return failure
        deviation = self._on_any_rank(deviation)
        if deviation is None:
            return None
        return self._on_any_rank(None if self._is_within_rounding() else deviation)

    def _on_any_rank(self, problem: str | None) -> str | None:
        if self.model.is_tensor_parallel:
            return next(filter(None, ranks.all_gather(problem)), None)
        return problem

    def _is_within_rounding(self) -> bool:
        try:
            logits = torch.stack([self._logits(text) for text in self._rounding.texts])
            return self._rounding.explains(logits, _POSITIONS)
        except Exception:  # such as no memory for float32: then nothing speaks for the step
            raise_if_broken(self.model.decoder.device, "the check of a step", DEVICE_FAULT_HINT)
            return False

    @cached_property
    def _rounding(self) -> Rounding:
        return Rounding.of(self.model.decoder)

    def _logits(self, token_ids: list[int]) -> Tensor:
        try:
            with passing_shapes():
                return self._two_steps(token_ids)
        finally:
            self.runner.reset()
            self.cache.free_all()

    def _two_steps(self, token_ids: list[int]) -> Tensor:
        """The logits of two prompts of unequal lengths in one step, and then of a token of each."""
        long = Sequence(token_ids)
        short = Sequence(token_ids)
        self.model.adapters.assign([long, short], self._snapshot)
        self.cache.attach(long)
        self.cache.attach(short)
        prefill = [Scheduled(long, 0, 3, 2), Scheduled(short, 0, 2, 2)]
        decode = [Scheduled(long, 3, 4, 1), Scheduled(short, 2, 3, 1)]
        logits = []
        for batch in (prefill, decode):
            for item in reversed(batch):  # so that a block's number is not that of its row
                self.cache.allocate(item)
            for own in split_into_passes(batch, self.model.mixes_prefill):
                logits.append(self.runner.logits(own).to("cpu", copy=True))
            for item in batch:
                self.cache.commit(item.seq, item.stop)
        return torch.cat(logits)
