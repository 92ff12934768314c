"""The model's own `forward` over the paged cache, as a compiled graph or eagerly."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq.compiler.backend import Summary, uses_inductor
from accelerate_awq.compiler.fingerprint import Fingerprint
from accelerate_awq.compiler.function import CompiledFunction
from accelerate_awq.compiler.passes.head import HeadSpec
from accelerate_awq.compiler.tracing import CaptureError
from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.engine.adapter_slots import AdapterSlots
from accelerate_awq.engine.execution.latent_weights import LatentWeights
from accelerate_awq.engine.execution.lm_head import LMHead
from accelerate_awq.model_patches.images.step import with_image_inputs
from accelerate_awq.model_patches.images.tower import decoder_path
from accelerate_awq.model_patches.paged import attention
from accelerate_awq.model_patches.paged.decoder import Decoder, SelectingHead
from accelerate_awq.model_patches.paged.dynamic_rope import frequencies_at
from accelerate_awq.model_patches.paged.forward_batch import ForwardBatch
from accelerate_awq.model_patches.paged.kv_cache import KVCache, LayerCache
from accelerate_awq.model_patches.paged.latent import with_head_weights
from accelerate_awq.model_patches.paged.lora import CurrentBatch, with_stacks
from accelerate_awq.model_patches.paged.taps import Taps, with_taps
from accelerate_awq.model_patches.parallel import ranks

ForwardFunction = Callable[[PreTrainedModel, list[LayerCache], ForwardBatch], Tensor]


class Forward(NamedTuple):
    """One pass through the model, bound to its inputs."""

    run_layers: Callable[[], Sequence[Tensor]]
    head_spec: HeadSpec | None = None  # None if the head could not be cut off, so that `run_layers` gives the logits
    graph: partial[Sequence[Tensor]] | None = None  # None if it is eager

    def logits(self, head: LMHead) -> Tensor:
        """`[rows, vocabulary]`."""
        results = self.run_layers()
        logits = results[0] if self.head_spec is None else head(self.head_spec.inputs(results))
        return logits[:, 0]


class PagedModel:
    """For one structure of a model. Its weights are lent with `bind`, so that the model is free to drop them."""

    def __init__(
        self, decoder: Decoder, cache: KVCache, mode: str, fingerprint: Fingerprint, adapters: AdapterSlots
    ) -> None:
        self.decoder = decoder
        self.cache = cache
        self.adapters = adapters
        self.latent_weights = LatentWeights(decoder)
        self.mode = mode
        self.is_tensor_parallel = ranks.is_tensor_parallel(decoder.model)
        # `preparation.py` settles these:
        self.eager_reason: str | None = "the step is being checked"
        self.own_attention_reason: str | None = None  # why our ops cannot stand for the model's
        self.skips_inductor = False
        self.taps: Taps | None = None

        self.summary: Summary | None = None  # of the latest graph
        self._device = device_for(decoder.device)
        self._functions: dict[tuple[ForwardFunction, str], CompiledFunction] = {}  # and what it takes
        self._is_fingerprint_complete = fingerprint.is_complete
        # All ranks must take one path through the collectives, whatever their disks hold.
        is_saved = fingerprint.is_complete and not (self.is_tensor_parallel or uses_inductor(self._device, mode))
        tapped_layers = () if cache.tapped is None else cache.tapped.spec.layers
        self._disk_key = "-".join(map(str, (fingerprint.key, cache.bits, *tapped_layers))) if is_saved else None
        frequencies = decoder.long_rope.frequencies(decoder.device) if decoder.long_rope else self._frequencies_at(0)
        self._frequencies = {name: x.clone() for name, x in frequencies.items()}
        self._current = CurrentBatch()
        self.bind(fingerprint.tensors)

    @property
    def mixes_prefill(self) -> bool:
        """Whether a step can have several tokens of one sequence beside others. Only the kernel does that cheaply."""
        op = "latent_attention" if self.latent_weights.is_used else "paged_attention"
        has_kernel = op in self._device.kernels.by_op and self.decoder.dtype in FLOAT_TYPES
        is_refused = self.summary is not None and op in self.summary.without_kernel
        return has_kernel and not is_refused and self.own_attention_reason is None

    @property
    def ends_at_hidden_states(self) -> bool:
        return self.summary is not None and self.summary.ends_at_hidden_states

    @property
    def num_compiled(self) -> int:
        return sum(function.num_compiled for function in self._functions.values())

    @property
    def num_loaded(self) -> int:
        return sum(function.num_loaded for function in self._functions.values())

    def bind(self, weights: dict[str, Tensor]) -> None:
        self.weights = weights
        self._proxy: tuple[PreTrainedModel, SelectingHead] | None = None
        for function in self._functions.values():  # only Dynamo's guards can tell whether the others still hold
            function.graphs = [graph for graph in function.graphs if self._is_fingerprint_complete and graph.is_named]

    def update_rope(self, last_position: int) -> None:
        """Give a dynamic RoPE the frequencies that it has in a text that reaches this far."""
        for name, frequencies in self._frequencies_at(last_position).items():
            self._frequencies[name].copy_(frequencies)

    def forward_for(self, batch: ForwardBatch, is_decode: bool, may_compile: bool) -> Forward:
        function: ForwardFunction = attention.paged_forward
        if self.own_attention_reason is not None:
            function = attention.gathered_decode if is_decode else attention.gathered_prefill
        if may_compile and self.eager_reason is None:
            try:
                return self._compiled(function, batch)
            except CaptureError as error:
                kind = _input_kind(batch)
                if kind == "ids":
                    self.stop_compiling(str(error))
                else:
                    fallback_log.record(self, f"{kind} are prefilled eagerly, because tracing failed with {error}")
        return Forward(lambda: [function(*self._arguments(batch))])

    def stop_compiling(self, cause: str) -> None:
        self.eager_reason = f"the step could not be compiled ({cause})"
        self.summary = None
        fallback_log.record(self, f"the decode step is eager, because {self.eager_reason}")

    def discard_saved_graphs(self) -> None:
        for function in self._functions.values():
            function.discard_saved()

    def _compiled(self, function: ForwardFunction, batch: ForwardBatch) -> Forward:
        kind = _input_kind(batch)
        if (function, kind) not in self._functions:
            key = self._disk_key and f"{self._disk_key}-{kind}"
            self._functions[function, kind] = CompiledFunction(function, self.mode, key)
        tensors = self.weights | self._frequencies | dict(self.cache.named_statistics())
        tensors.update(self.latent_weights.named_tensors())
        varying: dict[str, tuple[int, ...]] = {}
        for name, tensor, dims in batch.named_tensors():
            tensors[name] = tensor
            varying[name] = dims
        for name, tensor, dim in self.cache.named_tensors():
            tensors[name] = tensor
            varying[name] = (dim,)
        for name, tensor in self.adapters.named_tensors():
            tensors[name] = tensor
            varying[name] = (0,)
        graph = self._functions[function, kind].graph_for(tensors, varying, partial(self._arguments, batch))
        if graph.compiled.failure is not None:
            fallback_log.record(self, f"the step is called directly, because {graph.compiled.failure}")
        if kind == "ids":
            self.summary = graph.compiled.summary
        call = graph.bind(tensors, self.skips_inductor)
        return Forward(call, graph.compiled.head, call)

    def _arguments(self, batch: ForwardBatch) -> tuple[PreTrainedModel, list[LayerCache], ForwardBatch]:
        if self._proxy is None:
            model, head = self.decoder.proxy(self._frequencies)
            model = with_stacks(model, self.adapters.stacks, self._current)
            if self.own_attention_reason is None:
                model = attention.with_paged_attention(model)
                model = with_head_weights(model, self.latent_weights.by_path)
            if self.taps is not None:
                model = with_taps(model, self.taps)
            self._proxy = model, head
        model, head = self._proxy
        head.logits_indices = batch.logits_indices
        self._current.batch = batch
        if self.taps is not None:
            self.taps.slot_mapping = batch.groups[0]["slot_mapping"]
        if self.decoder.long_rope is not None and batch.uses_long_rope is not None:
            model.get_submodule(self.decoder.long_rope.path).uses_long_rope = batch.uses_long_rope
        if batch.images is not None:
            model = with_image_inputs(model, decoder_path(self.decoder.model), batch.images)
        return model, self.cache.layers, batch

    def _frequencies_at(self, position: int) -> dict[str, Tensor]:
        return frequencies_at(self.decoder.dynamic_ropes, position, self.decoder.device)


def _input_kind(batch: ForwardBatch) -> str:
    """Each has graphs of its own."""
    if batch.images is not None:
        return "images" if batch.images.positions is None else "M-RoPE-images"
    return "ids" if batch.inputs_embeds is None else "embeddings"
