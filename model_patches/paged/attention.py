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
from accelerate_awq.model_patches.paged.forward_batch import ForwardBatch
from accelerate_awq.model_patches.paged.kv_cache import (
    BLOCK_SIZE,
    NULL_BLOCK,
    LayerSpec,
    Pools,
    read_slots,
    write_slots,
)
from accelerate_awq.model_patches.paged.recurrent import StateLayer, class_with_our_ops
from accelerate_awq.model_patches.stand_ins import with_changes

_NAME = "accelerate_awq_paged"
# The mask already holds all that these say.
_IRRELEVANT = ("sliding_window", "position_ids", "use_cache", "is_causal", "output_attentions", "cache_position")


class _Layer(CacheLayerMixin):
    is_compileable = True
    is_sliding = False

    def __init__(self, pools: list[Tensor], batch: ForwardBatch, offset: Tensor) -> None:
        CacheLayerMixin.__init__(self)
        self.pools, self.batch, self.offset, self.is_initialized = pools, batch, offset, True
        self.keys = batch.positions[:0]  # by this and by its length, a layer for pictures knows that there are none

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The pools exist from the start."""

    def get_seq_length(self) -> Tensor | int:  # type: ignore[override]
        return self.offset if self.pools else 0

    def get_max_length(self) -> int:
        return self.batch.block_table.shape[1] * BLOCK_SIZE

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0


class PagedStates(NamedTuple):
    """Stands for a layer's keys or values, so that a model fails if it does more with them than pass them on."""

    new: Tensor
    layer: "PagedLayer"

    def to(self, device: torch.device) -> "PagedStates":
        return PagedStates(self.new.to(device), self.layer)


class PagedLayer(_Layer):
    def __init__(self, pools: list[Tensor], batch: ForwardBatch, specs: list[LayerSpec], index: int) -> None:
        super().__init__(pools, batch, batch.positions[:, None])
        self.specs, self.index = specs, index
        self.mask: _Causal | None = None  # later layers may read the same keys

    def update(  # type: ignore[override]
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[PagedStates, PagedStates]:
        return PagedStates(key_states, self), PagedStates(value_states, self)


class _PagedStateLayer(PagedLayer, StateLayer):  # type: ignore[misc]
    def __init__(self, pools: list[Tensor], batch: ForwardBatch, specs: list[LayerSpec], index: int) -> None:
        PagedLayer.__init__(self, pools, batch, specs, index)
        StateLayer.__init__(self, pools[len(specs[index].shapes) :], batch, specs, index)


class _GatheredLayer(_Layer):
    def __init__(self, pools: list[Tensor], batch: ForwardBatch, offset: Tensor, slots: Tensor) -> None:
        super().__init__(pools, batch, offset)
        self.slots = slots

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        for pool, states in zip(self.pools, (key_states, value_states), strict=True):
            write_slots(pool, self.batch.slot_mapping, states)
        return read_slots(self.pools[0], self.slots), read_slots(self.pools[1], self.slots)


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
    spec = layer.specs[layer.index]
    if mask != (layer.mask or mask) or (spec.reach and not 0 < max(mask) <= spec.reach):
        raise NotImplementedError("its mask does not fit the keys that it reads")
    layer.mask, layer.specs[layer.index] = mask, replace(spec, **mask._asdict())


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
    unknown = [name for name, value in others.items() if name not in _IRRELEVANT and value not in (None, False)]
    if unknown or dropout or keys.new.shape != values.new.shape or values.layer is not layer:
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
    spec = layer.specs[layer.index]
    mixed = ops.paged_attention(
        *(states.transpose(1, 2).flatten(2) for states in (query, keys.new, values.new)),
        *(None, None, 0.0, 0.0, None, None),  # a pass moves the norms and the rotary in
        *(*layer.pools[:2], batch.slot_mapping, batch.block_table, batch.seq_lens, batch.query_start_loc, s_aux),
        *(head_dim**-0.5 if scaling is None else scaling, softcap or 0.0, spec.sliding_window, spec.chunk_size),
    )
    return mixed.unflatten(-1, (-1, head_dim)), None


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


def paged_forward(model: PreTrainedModel, specs: list[LayerSpec], pools: Pools, batch: ForwardBatch) -> Tensor:
    layers = [
        (_PagedStateLayer if spec.states else PagedLayer)(pools[index], _as_seen_by(spec, batch), specs, index)
        for index, spec in enumerate(specs)
    ]
    _share_sizes(specs, pools, batch)
    input_ids, mask = batch.input_ids[:, None], torch.ones_like(batch.input_ids[:, None], dtype=torch.bool)
    return _forward(model, Cache(layers=[*layers]), input_ids, batch.positions[:, None], mask)


def gathered_decode(model: PreTrainedModel, specs: list[LayerSpec], pools: Pools, batch: ForwardBatch) -> Tensor:
    """One token of each sequence."""
    torch_compat.check(len(batch.seq_lens) == len(batch.input_ids))
    return _gathered(model, specs, pools, batch, batch.input_ids[:, None], batch.positions[:, None])


def gathered_prompt(model: PreTrainedModel, specs: list[LayerSpec], pools: Pools, batch: ForwardBatch) -> Tensor:
    """Several tokens of one sequence."""
    return _gathered(model, specs, pools, batch, batch.input_ids[None], batch.positions[None])


def _gathered(
    model: PreTrainedModel,
    specs: list[LayerSpec],
    pools: Pools,
    batch: ForwardBatch,
    input_ids: Tensor,
    positions: Tensor,
) -> Tensor:
    """Shorter sequences are padded on the left, as in `generate`."""
    _share_sizes(specs, pools, batch)
    seq_lens = batch.seq_lens[: len(input_ids), None]
    longest = seq_lens.max().long()
    index = torch.arange(batch.block_table.shape[1] * BLOCK_SIZE, device=input_ids.device) - (longest - seq_lens)
    mask, offset = (index >= 0) & (index < seq_lens), longest - input_ids.shape[1]
    layers, slots = [], {}
    for spec, own in zip(specs, pools, strict=True):
        seen = _as_seen_by(spec, batch)
        if spec.reach not in slots:
            blocks = seen.block_table.gather(1, index.clamp(min=0) // BLOCK_SIZE).where(mask, NULL_BLOCK)
            slots[spec.reach] = blocks * BLOCK_SIZE + index % BLOCK_SIZE
        layers.append(_GatheredLayer(own, seen, offset, slots[spec.reach]))
    return _forward(model, Cache(layers=[*layers]), input_ids, positions, mask)


def _as_seen_by(spec: LayerSpec, batch: ForwardBatch) -> ForwardBatch:
    if not spec.reach or batch.window_slot_mapping is None or batch.window_block_table is None:
        return batch
    return batch._replace(slot_mapping=batch.window_slot_mapping, block_table=batch.window_block_table)


def _share_sizes(specs: list[LayerSpec], pools: Pools, batch: ForwardBatch) -> None:
    """This leaves the compiler one symbol for each pool's number of blocks, and not two for each layer."""
    first: dict[bool | None, int] = {}
    for spec, tensors in zip(specs, pools, strict=True):
        for place, pool in enumerate(tensors):
            kind, size = (spec.reach > 0, pool.shape[1]) if place < len(spec.shapes) else (None, pool.shape[0])
            torch_compat.check(size == first.setdefault(kind, size))
    if batch.window_block_table is not None:
        torch_compat.check(batch.window_block_table.shape[1] == batch.block_table.shape[1])


def _forward(model: PreTrainedModel, cache: Cache, input_ids: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
    given = {hf_compat.CACHE_ARGUMENT: cache} | ({"position_ids": positions} if model.takes_positions else {})
    return model.forward(input_ids=input_ids, attention_mask=mask, use_cache=True, return_dict=True, **given).logits
