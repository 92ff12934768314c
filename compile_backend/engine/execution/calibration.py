"""The statistics of a rounded cache. They come from one fixed text, so no answer depends on any other request."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.add_lora import NO_ADAPTER
from accelerate_awq.custom_ops.ops.rounded_cache import MEAN_SPAN, RUN
from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine.execution.inputs import InputBuffers
from accelerate_awq.engine.execution.paged_model import PagedModel
from accelerate_awq.engine.execution.probe import without_tuning
from accelerate_awq.engine.execution.shapes import BatchShape
from accelerate_awq.engine.kv_cache.coordinator import CacheCoordinator
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE, LayerSpec
from accelerate_awq.model_patches.paged.key_statistics import fit_statistics, sample_positions
from accelerate_awq.model_patches.paged.kv_cache import KVCache

_NUM_TOKENS = 128
_MAX_POSITIONS = 1 << 17  # later ones share the last mean


def why_not_rounded(model: PagedModel) -> str | None:
    if model.own_attention_reason is not None:
        return "attention is the model's own, which cannot read a rounded cache"
    if model.latent_weights.is_used:
        return "latent attention cannot read a rounded cache"
    widths = {spec.key_shape[1] for spec in model.cache.attention_specs}
    if not widths:
        return "the model keeps no keys and values"
    odd = [width for width in widths if width % RUN]
    return f"its heads have {odd[0]} channels, which is no multiple of {RUN}" if odd else None


def rounded_specs(model: PagedModel, bits: int) -> list[LayerSpec]:
    spans = ceil_div(_num_positions(model), MEAN_SPAN)
    specs = [layer.spec for layer in model.cache.layers]
    device = model.decoder.device
    return [spec._replace(attention=spec.attention and spec.attention.rounded(bits, spans, device)) for spec in specs]


class Calibration:
    def __init__(self) -> None:
        self._weights_hash: bytes | None = None

    def update(self, model: PagedModel, cache: CacheCoordinator, snapshot: ModelSnapshot) -> None:
        """Fit a rounded cache's statistics to the weights, unless they are the same. No sequence may hold a block."""
        if not model.cache.bits or snapshot.weights_hash == self._weights_hash:
            return
        self._weights_hash = None
        for manager in cache.managers:
            manager.pool.evict_all()
        positions = sample_positions(min(_NUM_TOKENS, _num_positions(model)), _num_positions(model))
        for spec, seen in zip(model.cache.attention_specs, _watch_a_step(model, snapshot, positions), strict=True):
            assert spec.statistics is not None
            gains, means = spec.statistics
            found = fit_statistics(torch.cat(seen.queries, dim=1), seen.keys, positions[1:], means.shape[1])
            gains.copy_(found.gains)
            means.copy_(found.means)
        self._weights_hash = snapshot.weights_hash


@dataclass
class _Seen:
    """Without the first token, whose key is like no other. Several layers may have queries for these keys."""

    queries: list[Tensor] = field(default_factory=list)
    keys: Tensor = field(init=False)

    def add(self, query: Tensor, key: Tensor) -> None:
        query, self.keys = (states[1:, :, 0].transpose(0, 1).float().cpu() for states in (query, key))
        self.queries.append(query.reshape(len(self.keys), -1, query.shape[-1]))


def _watch_a_step(model: PagedModel, snapshot: ModelSnapshot, positions: Tensor) -> list[_Seen]:
    """An eager one over random tokens, with an unrounded cache of its own and no adapter."""
    decoder = model.decoder
    specs = [layer.spec for layer in model.cache.layers]
    unrounded = [spec._replace(attention=spec.attention and spec.attention.unrounded()) for spec in specs]
    cache = KVCache(unrounded, ceil_div(len(positions), BLOCK_SIZE) + 1, decoder.device)
    seen = []
    for layer in cache.layers:
        if layer.attention is not None:
            seen.append(_Seen())
            layer.attention.watch = seen[-1].add

    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randint(decoder.config.vocab_size, positions.shape, generator=generator, device="cpu")
    item = Scheduled(Sequence(token_ids.tolist()), 0, len(positions), 1)
    coordinator = CacheCoordinator(cache, model.is_tensor_parallel)
    coordinator.attach(item.seq)
    if not coordinator.allocate(item):
        raise coordinator.out_of_memory(len(positions))
    inputs = InputBuffers(BatchShape.of([item]), coordinator.managers, decoder.device)
    inputs.fill([item])
    batch = inputs.batch._replace(positions=positions.to(decoder.device))
    if decoder.long_rope is not None:
        batch = batch._replace(uses_long_rope=torch.ones_like(batch.positions, dtype=torch.bool))
    if model.adapters.stacks:
        batch = batch._replace(adapter_ids=torch.full_like(batch.positions, NO_ADAPTER))
    watched = PagedModel(decoder, cache, "eager", snapshot.fingerprint, model.adapters)
    with without_tuning(decoder):
        watched.forward_for(batch, is_decode=False, may_compile=False).run_layers()
    return seen


def _num_positions(model: PagedModel) -> int:
    return min(model.decoder.context_length, _MAX_POSITIONS)
