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
from accelerate_awq.model_patches.kv_cache import BLOCK_SIZE, NULL_BLOCK, LayerSpec, read_slots, write_slots
from accelerate_awq.model_patches.stand_ins import with_changes

Pools = list[tuple[Tensor, ...]]

_NAME = "accelerate_awq_paged"
# The mask already holds all that these say.
_IRRELEVANT = ("sliding_window", "position_ids", "use_cache", "is_causal", "output_attentions", "cache_position")


class ForwardBatch(NamedTuple):
    """All that a step reads. Decoding, a slice of a prompt and a draft differ only in these numbers."""

    input_ids: Tensor  # int64 [tokens], packed without padding between sequences
    positions: Tensor  # int64 [tokens]
    slot_mapping: Tensor  # int64 [tokens]
    logits_indices: Tensor  # int64: the tokens whose logits are wanted
    seq_lens: Tensor  # int32 [sequences], with the new tokens
    query_start_loc: Tensor  # int32 [sequences + 1]
    block_table: Tensor  # int32 [sequences, blocks]


class _Layer(CacheLayerMixin):
    is_compileable = True
    is_sliding = False

    def __init__(self, pools: tuple[Tensor, ...], batch: ForwardBatch, offset: Tensor) -> None:
        super().__init__()
        self.pools, self.batch, self.offset, self.is_initialized = pools, batch, offset, True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The pools exist from the start."""

    def get_seq_length(self) -> Tensor:  # type: ignore[override]
        return self.offset

    def get_max_length(self) -> int:
        return self.batch.block_table.shape[1] * BLOCK_SIZE

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0


class _Paged(NamedTuple):
    """Stands for a layer's keys or values, so that a model fails if it does more with them than pass them on."""

    new: Tensor
    layer: "PagedLayer"


class PagedLayer(_Layer):
    def __init__(self, pools: tuple[Tensor, ...], batch: ForwardBatch, specs: list[LayerSpec], index: int) -> None:
        super().__init__(pools, batch, batch.positions[:, None])
        self.specs, self.index = specs, index

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[_Paged, _Paged]:  # type: ignore[override]
        return _Paged(key_states, self), _Paged(value_states, self)


class _GatheredLayer(_Layer):
    def __init__(self, pools: tuple[Tensor, ...], batch: ForwardBatch, offset: Tensor, slots: Tensor) -> None:
        super().__init__(pools, batch, offset)
        self.slots = slots

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        for pool, states in zip(self.pools, (key_states, value_states), strict=True):
            write_slots(pool, self.batch.slot_mapping, states)
        return read_slots(self.pools[0], self.slots), read_slots(self.pools[1], self.slots)


class _Causal(NamedTuple):
    sliding_window: int = 0
    chunk_size: int = 0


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


def _attention(
    module: nn.Module,
    query: Tensor,
    keys: _Paged,
    values: _Paged,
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
        layer.specs[layer.index] = replace(layer.specs[layer.index], **attention_mask._asdict())
    if module.was_sdpa:  # transformers' sdpa leaves these out
        softcap = s_aux = None
    spec = layer.specs[layer.index]
    mixed = ops.paged_attention(
        *(states.transpose(1, 2).flatten(2) for states in (query, keys.new, values.new)),
        *(None, None, 0.0, 0.0, None, None),  # a pass moves the norms and the rotary in
        *(*layer.pools, batch.slot_mapping, batch.block_table, batch.seq_lens, batch.query_start_loc, s_aux),
        *(head_dim**-0.5 if scaling is None else scaling, softcap or 0.0, spec.sliding_window, spec.chunk_size),
    )
    return mixed.unflatten(-1, (-1, head_dim)), None


def with_paged_attention(model: PreTrainedModel) -> PreTrainedModel:
    """`model` as it is now, sharing its weights, for `paged_forward`."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    was_sdpa = hf_compat.attention_name(model) == "sdpa"
    configs: dict[int, PreTrainedConfig] = {}

    def changes(module: nn.Module) -> dict[str, object]:
        if not isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            return {}
        if id(config) not in configs:
            configs[id(config)] = hf_compat.with_attention(config, _NAME)
        return {"config": configs[id(config)], "was_sdpa": was_sdpa}

    return with_changes(model, changes)


def paged_forward(model: PreTrainedModel, specs: list[LayerSpec], pools: Pools, batch: ForwardBatch) -> Tensor:
    cache = Cache(layers=[PagedLayer(own, batch, specs, index) for index, own in enumerate(pools)])
    input_ids, mask = batch.input_ids[:, None], torch.ones_like(batch.input_ids[:, None], dtype=torch.bool)
    return _forward(model, pools, cache, input_ids, batch.positions[:, None], mask)


def gathered_decode(model: PreTrainedModel, specs: list[LayerSpec], pools: Pools, batch: ForwardBatch) -> Tensor:
    """One token of each sequence."""
    torch_compat.check(len(batch.seq_lens) == len(batch.input_ids))
    return _gathered(model, pools, batch, batch.input_ids[:, None], batch.positions[:, None])


def gathered_prompt(model: PreTrainedModel, specs: list[LayerSpec], pools: Pools, batch: ForwardBatch) -> Tensor:
    """Several tokens of one sequence."""
    one = batch._replace(seq_lens=batch.seq_lens[:1], block_table=batch.block_table[:1])
    return _gathered(model, pools, one, batch.input_ids[None], batch.positions[None])


def _gathered(
    model: PreTrainedModel, pools: Pools, batch: ForwardBatch, input_ids: Tensor, positions: Tensor
) -> Tensor:
    """Shorter sequences are padded on the left, as in `generate`."""
    longest, seq_lens = batch.seq_lens.max().long(), batch.seq_lens[:, None]
    index = torch.arange(batch.block_table.shape[1] * BLOCK_SIZE, device=input_ids.device) - (longest - seq_lens)
    mask = (index >= 0) & (index < seq_lens)
    blocks = batch.block_table.gather(1, index.clamp(min=0) // BLOCK_SIZE).where(mask, NULL_BLOCK)
    slots, offset = blocks * BLOCK_SIZE + index % BLOCK_SIZE, longest - input_ids.shape[1]
    cache = Cache(layers=[_GatheredLayer(own, batch, offset, slots) for own in pools])
    return _forward(model, pools, cache, input_ids, positions, mask)


def _forward(
    model: PreTrainedModel, pools: Pools, cache: Cache, input_ids: Tensor, positions: Tensor, mask: Tensor
) -> Tensor:
    for tensors in pools:  # this leaves the compiler one symbol for the number of blocks, and not two for each layer
        for pool in tensors:
            torch_compat.check(pool.shape[1] == pools[0][0].shape[1])
    given = {hf_compat.CACHE_ARGUMENT: cache} | ({"position_ids": positions} if model.takes_positions else {})
    return model.forward(input_ids=input_ids, attention_mask=mask, use_cache=True, return_dict=True, **given).logits
