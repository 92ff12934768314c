"""A model's own `forward` over a packed batch and the paged KV cache.

With `paged_forward` every token is a row of length 1, and our attention op is all that mixes rows. A model whose
attention that op cannot stand for keeps its own, and is handed its keys and values as a static cache would hold them.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin
from transformers.masking_utils import sdpa_mask

from accelerate_awq.custom_ops import ops, torch_compat
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.paged.cache_specs import (
    BLOCK_SIZE,
    NULL_BLOCK,
    FullAttentionSpec,
    SlidingWindowSpec,
    read_slots,
    write_slots,
)
from accelerate_awq.model_patches.paged.forward_batch import ForwardBatch
from accelerate_awq.model_patches.paged.kv_cache import CacheEntry, LayerCache
from accelerate_awq.model_patches.paged.latent import HeadWeights
from accelerate_awq.model_patches.paged.recurrent import StateLayer, class_with_our_ops
from accelerate_awq.model_patches.proxies import with_changes

_NAME = "accelerate_awq_paged"
# The mask already holds all that these say.
_IRRELEVANT = ("sliding_window", "position_ids", "use_cache", "is_causal", "output_attentions", "cache_position")


class _AttentionLayer(CacheLayerMixin):
    is_compileable = True
    is_sliding = False

    def __init__(self, cache: LayerCache, batch: ForwardBatch, offset: Tensor) -> None:
        CacheLayerMixin.__init__(self)
        self.cache = cache
        self.batch = batch
        self.offset = offset
        self.is_initialized = True
        self.keys = batch.positions[:0]  # by this and by its length, a layer for pictures knows that there are none

    @property
    def entry(self) -> CacheEntry[FullAttentionSpec]:
        if self.cache.attention is None:
            raise NotImplementedError("it caches keys in a layer that had none in the probe")
        return self.cache.attention

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The tensors exist from the start."""

    def get_seq_length(self) -> Tensor | int:  # type: ignore[override]
        return 0 if self.cache.attention is None and self.cache.recurrent is None else self.offset

    def get_max_length(self) -> int:
        return _table_width(self.batch) * BLOCK_SIZE

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0


class PagedStates(NamedTuple):
    """Stands for a layer's keys or values, so that a model fails if it does more with them than pass them on."""

    new: Tensor | None  # None for a layer that only reads what another model has cached
    layer: "PagedLayer"

    def to(self, device: torch.device) -> "PagedStates":
        return self if self.new is None else PagedStates(self.new.to(device), self.layer)


class PagedLayer(_AttentionLayer):
    def __init__(self, cache: LayerCache, batch: ForwardBatch) -> None:
        super().__init__(cache, batch, batch.positions[:, None])
        self.mask: _Causal | None = None  # later layers may read the same keys

    def update(  # type: ignore[override]
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[PagedStates, PagedStates]:
        return PagedStates(key_states, self), PagedStates(value_states, self)


class _PagedStateLayer(PagedLayer, StateLayer):  # type: ignore[misc]
    def __init__(self, cache: LayerCache, batch: ForwardBatch) -> None:
        assert cache.recurrent is not None
        PagedLayer.__init__(self, cache, batch)
        StateLayer.__init__(self, cache.recurrent, batch)


class _GatheredLayer(_AttentionLayer):
    def __init__(self, cache: LayerCache, batch: ForwardBatch, offset: Tensor, slots: list[Tensor]) -> None:
        """`slots` has, for each group of the cache, the slot of each row and column."""
        super().__init__(cache, batch, offset)
        self.slots = slots

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        keys = self.entry.tensors["keys"]
        values = self.entry.tensors["values"]
        new_slots = self.batch.groups[self.entry.group]["slot_mapping"]
        write_slots(keys, new_slots, key_states)
        write_slots(values, new_slots, value_states)
        all_slots = self.slots[self.entry.group]
        return read_slots(keys, all_slots), read_slots(values, all_slots)


class _Causal(NamedTuple):
    sliding_window: int = 0
    chunk_size: int = 0

    @property
    def ndim(self) -> int:
        """A wrapper may hand its mask to the language model, which asks whether it is finished."""
        return 4


def _mask(*, local_size: int | None = None, **settings: object) -> _Causal | None:
    """An eager step finds out which of the op's masks this is, and notes that in the spec for traced steps."""
    if torch.compiler.is_compiling():
        return None
    if local_size == 0:  # a window that is turned off, whose mask no layer takes
        return None
    size = local_size or 4
    rule = {name: settings[name] for name in ("mask_function", "use_vmap", "device") if name in settings}
    found = sdpa_mask(1, 3, 2 * size + 2, q_offset=2 * size - 1, allow_is_causal_skip=False, **rule)  # type: ignore[arg-type]
    query, key = torch.arange(2 * size - 1, 2 * size + 2)[:, None], torch.arange(2 * size + 2)
    firsts = {_Causal(): 0 * query, _Causal(size, 0): query - size + 1, _Causal(0, size): query // size * size}
    for kind, first in firsts.items():
        if found is not None and torch.equal(found[0, 0].cpu(), (key >= first) & (key <= query)):
            return kind
    raise NotImplementedError("its mask is neither causal, nor a sliding window, nor chunked")


def _note_mask(layer: PagedLayer, mask: _Causal) -> None:
    spec = layer.entry.spec
    looks_past_window = isinstance(spec, SlidingWindowSpec) and not 0 < max(mask) <= spec.window_size
    if looks_past_window or layer.mask not in (None, mask):
        raise NotImplementedError("its mask does not fit the keys that it reads")
    layer.mask = mask
    layer.entry.spec = replace(spec, sliding_window=mask.sliding_window, chunk_size=mask.chunk_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    keys: PagedStates,
    values: PagedStates,
    attention_mask: _Causal | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    **others: object,
) -> tuple[Tensor, None]:
    layer, batch, head_dim = keys.layer, keys.layer.batch, query.shape[-1]
    scale = head_dim**-0.5 if scaling is None else scaling
    unknown = [name for name, value in others.items() if name not in _IRRELEVANT and value not in (None, False)]
    head_weights: HeadWeights | None = getattr(module, "head_weights", None)
    is_alike = keys.new is None or values.new is None or keys.new.shape == values.new.shape
    if unknown or dropout or (head_weights is None and not is_alike) or values.layer is not layer:
        raise NotImplementedError(
            f"paged_attention lacks {unknown[0] if unknown else 'dropout and values of another size'}"
        )
    if not torch.compiler.is_compiling():
        if not isinstance(attention_mask, _Causal):
            raise NotImplementedError("it builds its mask itself")
        _note_mask(layer, attention_mask)
    if module.was_sdpa:  # transformers' sdpa leaves these out
        softcap = s_aux = None
    if isinstance(tuning := module.temperature_tuning, tuple):
        steps = ((batch.positions + 1) // tuning[0]).float()
        query = (query * (steps.log1p() * tuning[1] + 1).view(-1, 1, 1, 1)).to(query.dtype)
    if head_weights is not None:
        if softcap or s_aux is not None:
            raise NotImplementedError("latent_attention lacks capped scores and sinks")
        return _latent_attention(query, keys, values, head_weights, scale), None
    spec, tensors, inputs = layer.entry.spec, layer.entry.tensors, batch.groups[layer.entry.group]
    if layer.entry.watch is not None and keys.new is not None:
        layer.entry.watch(query, keys.new)
    mixed = ops.paged_attention(
        *(None if states is None else states.transpose(1, 2).flatten(2) for states in (query, keys.new, values.new)),
        *(None, None, 0.0, 0.0, None, None),  # a pass moves the norms and the rotary in
        *(tensors["keys"], tensors["values"], inputs["slot_mapping"], inputs["block_table"]),
        *(batch.seq_lens, batch.query_start_loc, s_aux),
        *(scale, softcap or 0.0, spec.sliding_window, spec.chunk_size),
        _last_visible(batch, spec),
        *((None, None) if spec.statistics is None else spec.statistics),
    )
    return mixed.unflatten(-1, (-1, head_dim)), None


def _latent_attention(
    query: Tensor, latents: PagedStates, rotary_keys: PagedStates, weights: HeadWeights, scale: float
) -> Tensor:
    """transformers caches the latents in the place of keys, and the rotary keys in that of values."""
    entry, batch = latents.layer.entry, latents.layer.batch
    if entry.spec.sliding_window or entry.spec.chunk_size or _last_visible(batch, entry.spec) is not None:
        raise NotImplementedError("latent_attention has only a causal mask")
    assert latents.new is not None
    assert rotary_keys.new is not None
    inputs = batch.groups[entry.group]
    mixed: Tensor = ops.latent_attention(
        *(states.transpose(1, 2).flatten(2) for states in (query, latents.new, rotary_keys.new)),
        *(weights.key, weights.value, entry.tensors["keys"], entry.tensors["values"]),
        *(inputs["slot_mapping"], inputs["block_table"], batch.seq_lens, batch.query_start_loc, scale),
    )
    return mixed.unflatten(-1, (query.shape[1], -1))


def _last_visible(batch: ForwardBatch, spec: FullAttentionSpec) -> Tensor | None:
    kind = "sliding_attention" if spec.sliding_window else "full_attention"
    return batch.images.last_visible if batch.images is not None and kind in batch.images.both_ways else None


def with_paged_attention(model: PreTrainedModel) -> PreTrainedModel:
    """`model` as it is now, sharing its weights, for `paged_forward`."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    was_sdpa = hf_compat.attention_name(model) == "sdpa"
    configs: dict[int, PreTrainedConfig] = {}

    def with_ours(config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in configs:
            configs[id(config)] = changed = hf_compat.with_attention(config, _NAME)
            for name in config.sub_configs:  # from which a multimodal wrapper builds the masks
                if isinstance(part := getattr(config, name, None), PreTrainedConfig):
                    vars(changed)[name] = with_ours(part)
        return configs[id(config)]

    def changes(module: nn.Module) -> dict[str, object]:
        found: dict[str, object] = {} if (kind := class_with_our_ops(module)) is type(module) else {"__class__": kind}
        if not isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            return found
        # Such a layer scales its queries by the length of the cache, as if all rows had the same. We go by position.
        found["temperature_tuning"] = None
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            found |= {"attn_temperature_tuning": False, "temperature_tuning": (module.floor_scale, module.attn_scale)}
        return found | {"config": with_ours(config), "was_sdpa": was_sdpa}

    return with_changes(model, changes)


def paged_forward(model: PreTrainedModel, caches: list[LayerCache], batch: ForwardBatch) -> Tensor:
    _share_sizes(caches, batch)
    layers = [PagedLayer(own, batch) if own.recurrent is None else _PagedStateLayer(own, batch) for own in caches]
    mask = torch.ones_like(batch.input_ids[:, None], dtype=torch.bool)
    return _forward(model, Cache(layers=[*layers]), batch, 1, mask)


def gathered_decode(model: PreTrainedModel, caches: list[LayerCache], batch: ForwardBatch) -> Tensor:
    """One token of each sequence."""
    torch_compat.check(len(batch.seq_lens) == len(batch.input_ids))
    return _gathered(model, caches, batch, 1)


def gathered_prefill(model: PreTrainedModel, caches: list[LayerCache], batch: ForwardBatch) -> Tensor:
    """Several tokens of one sequence."""
    return _gathered(model, caches, batch, 0)


def _gathered(model: PreTrainedModel, caches: list[LayerCache], batch: ForwardBatch, new_dim: int) -> Tensor:
    """Shorter sequences are padded on the left, as in `generate`."""
    _share_sizes(caches, batch)
    rows, columns = batch.input_ids.unsqueeze(new_dim).shape
    seq_lens = batch.seq_lens[:rows, None]
    longest = seq_lens.max().long()
    index = torch.arange(_table_width(batch) * BLOCK_SIZE, device=seq_lens.device) - (longest - seq_lens)
    mask = (index >= 0) & (index < seq_lens)
    slots = []
    for inputs in batch.groups:
        blocks = inputs["block_table"].gather(1, index.clamp(min=0) // BLOCK_SIZE).where(mask, NULL_BLOCK)
        slots.append(blocks * BLOCK_SIZE + index % BLOCK_SIZE)
    offset = longest - columns
    layers = [_GatheredLayer(own, batch, offset, slots) for own in caches]
    return _forward(model, Cache(layers=[*layers]), batch, new_dim, mask)


def _table_width(batch: ForwardBatch) -> int:
    return batch.groups[0]["block_table"].shape[1]


def _share_sizes(caches: list[LayerCache], batch: ForwardBatch) -> None:
    """This leaves the compiler one symbol for each group's number of blocks, and not two for each layer."""
    num_blocks: dict[int, int] = {}
    for own in caches:
        for entry in (own.attention, own.recurrent):
            if entry is not None:
                for tensor in entry.tensors.values():
                    size = tensor.shape[entry.spec.block_dim]
                    torch_compat.check(size == num_blocks.setdefault(entry.group, size))
    for inputs in batch.groups[1:]:
        if "block_table" in inputs:
            torch_compat.check(inputs["block_table"].shape[1] == _table_width(batch))
    if batch.inputs_embeds is not None:
        torch_compat.check(len(batch.inputs_embeds) == len(batch.input_ids))
    if batch.images is not None:
        for _, tensor, (dim,) in batch.images.named_tensors():
            torch_compat.check(tensor.shape[dim] == len(batch.input_ids))


def _forward(model: PreTrainedModel, cache: Cache, batch: ForwardBatch, new_dim: int, mask: Tensor) -> Tensor:
    """The packed tokens become one row if `new_dim` is 0, and a row each if it is 1."""
    arguments: dict[str, object] = {hf_compat.CACHE_ARGUMENT: cache}
    if batch.inputs_embeds is None:
        arguments["input_ids"] = batch.input_ids.unsqueeze(new_dim)
    else:
        arguments["inputs_embeds"] = batch.inputs_embeds.unsqueeze(new_dim)
    if batch.images is not None and batch.images.positions is not None:
        arguments["position_ids"] = batch.images.positions.unsqueeze(1 + new_dim)
    elif model.takes_positions:
        arguments["position_ids"] = batch.positions.unsqueeze(new_dim)
    return model.forward(attention_mask=mask, use_cache=True, return_dict=True, **arguments).logits
