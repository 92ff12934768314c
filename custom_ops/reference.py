"""Each op in plain PyTorch: its specification, and what runs where a device has no kernel.

A function's signature is its op's schema. Nothing here reads a value on the host, so all of it can be captured in a
CUDA graph. Fused ops call the simple *ops*, so a device's kernels for those are used inside them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.layouts import DENSE, Packed, layout_named
from accelerate_awq.custom_ops.recurrent import causal_conv as causal_conv
from accelerate_awq.custom_ops.recurrent import gated_delta_rule as gated_delta_rule
from accelerate_awq.custom_ops.registry import device_for

_ops = torch.ops.accelerate_awq

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def awq_matmul(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bias: Tensor | None,
    layout: str,
    group_size: int,
    out_features: int,
) -> Tensor:
    """`x @ W.T + bias` for a packed 4-bit `W`, summed in float32 and returned in `x`'s dtype."""
    weight = layout_named(layout).unpack(Packed(words, scales, zeros), group_size, out_features)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    result = torch.cat([F.linear(wide, slab.dequantize().to(wide.dtype)) for slab in weight.slabs()], dim=-1)
    return (result if bias is None else result + bias).to(x.dtype)


def expert_matmul(
    x: Tensor,
    chosen: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor,
    layout: str,
    group_size: int,
    out_features: int,
) -> Tensor:
    """`awq_matmul` of each token with each of its `chosen` experts (int64 `[T, k]`), as `[T, k, N]`.

    `x` is `[T, 1 or k, K]`, and the experts' packed tensors are stacked. No other expert is read.
    """
    rows, picks = x.expand(*chosen.shape, -1).flatten(0, 1), chosen.flatten()
    result = x.new_empty((len(picks), out_features))
    for pair in range(len(picks)):
        expert = [stack.index_select(0, picks[pair : pair + 1])[0] for stack in (words, scales, zeros)]
        result[pair] = _part(awq_matmul, rows[pair], *expert, None, layout, group_size, out_features)
    return result.unflatten(0, chosen.shape)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate channel `i` with channel `i + R / 2` in the first `R` channels of each head.

    `query` and `key` are `[B, heads, T, D]`; `cos` and `sin` are `[B or 1, T, R]`. The results are contiguous.
    """
    width, cos, sin = cos.shape[-1], cos.unsqueeze(1).float(), sin.unsqueeze(1).float()

    def rotate(heads: Tensor) -> Tensor:
        if width < heads.shape[-1]:
            return torch.cat((rotate(heads[..., :width]), heads[..., width:]), dim=-1).contiguous()
        first, second = (wide := heads.float()).chunk(2, dim=-1)
        return (wide * cos + torch.cat((-second, first), dim=-1) * sin).type_as(heads).contiguous()

    return rotate(query), rotate(key)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None) -> Tensor:
    """`x / rms(x) * (weight + offset) + residual`. The offset is 0 in Llama and 1 in Gemma."""
    wide, gain = x.float(), weight.float() + offset if offset else weight.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain
    return (normed if residual is None else normed + residual).type_as(x).contiguous()


def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, position: Tensor, scale: float, softcap: float
) -> Tensor:
    """One token's attention over a cache, as `[B, 1, heads, D]`.

    `query` is `[B, heads, 1, D]`, the cache `[B, kv_heads, S, D]`, and `mask` is `[B or 1, 1, 1, S]` and true where
    visible. The mask hides every slot after `position` (int64 `[1]`), so a kernel need not read them.
    A `softcap` of 0 means none. A cache with one row serves all `B`, which are then tokens of one text.

    An int32 `mask` makes it paged attention. The cache is then one pool `[1, kv_heads, N, D]` for all rows, and the
    mask says where in the pool each of a row's `S` slots lies, or -1 to hide it.
    """
    batch = len(query)
    if mask.dtype == torch.int32:
        places, mask = mask.flatten().clamp(min=0), mask >= 0
        keys, values = (x[0].index_select(1, places).unflatten(1, (batch, -1)).transpose(0, 1) for x in (keys, values))
    keys, values = (cache.expand(batch, -1, -1, -1) for cache in (keys, values))
    return _attend(query, keys, values, mask, None, scale, softcap)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None, scale: float, softcap: float
) -> Tensor:
    """From `[B, heads, T, D]` to `[B, T, heads, D]`, under a `mask` `[B or 1, 1, T, S]`."""
    (batch, heads, tokens, head_dim), dtype = query.shape, query.dtype
    if query.is_cpu and dtype != torch.float64:  # where few processors multiply 16-bit floats
        query, keys, values = query.float(), keys.float(), values.float()
    group = heads // keys.shape[1]
    grouped = query.reshape(batch, keys.shape[1], -1, head_dim)  # the heads of a GQA group act as rows of one head
    mask = mask if tokens == 1 else mask.repeat(1, 1, group, 1)
    if softcap or sinks is not None:
        scores = grouped.float() @ keys.float().mT * scale
        scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill(~mask, -torch.inf)
        if sinks is not None:
            column = sinks.float().repeat_interleave(tokens).view(1, keys.shape[1], -1, 1)
            scores = torch.cat((scores, column.expand(batch, -1, -1, -1)), dim=-1)
        mixed = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values
    else:
        mixed = F.scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale)
    return mixed.reshape(batch, heads, tokens, head_dim).transpose(1, 2).to(dtype=dtype).contiguous()


def _part(function: Callable[..., Any], *args: Any) -> Any:
    """A simple op inside a fused one.

    Unless the step is replayed, the dispatcher costs as much as a small matmul, and only a tracer or autograd needs it.
    Inductor can fuse a norm or attention that has no kernel, so it is given their references.
    """
    kernel = (device := device_for(args[0].device)).kernel_for(function.__name__, args)
    if not (device.captures_graphs or torch.is_grad_enabled()) and type(args[0]) is Tensor:
        return (kernel or function)(*args)
    is_opaque = kernel is not None or function in (awq_matmul, rotary)
    return (getattr(_ops, function.__name__) if is_opaque else function)(*args)


def norm_linears(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    zeros: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    layout: str,
    group_size: int,
    out_features: Sequence[int],
) -> list[Tensor]:
    """An optional `rms_norm`, then several linear layers on its result. Dense layers have no scales or zeros."""
    if norm_weight is not None:
        x = _part(rms_norm, x, norm_weight, eps, offset, None)
    if layout == DENSE:
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return [
        _part(awq_matmul, x, *tensors, layout, group_size, width)
        for *tensors, width in zip(weights, scales, zeros, biases, out_features, strict=True)
    ]


def norm_gated(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    zeros: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    layout: str,
    group_size: int,
    out_features: Sequence[int],
    activation: str,
) -> Tensor:
    """`activation(gate) * up`, where gate and up are two `norm_linears`, or the halves of one."""
    parts = norm_linears(x, norm_weight, eps, offset, weights, scales, zeros, biases, layout, group_size, out_features)
    gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def linear_residual(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    bias: Tensor | None,
    layout: str,
    group_size: int,
    out_features: int,
) -> Tensor:
    """A linear layer, packed or dense, plus `residual`."""
    if layout == DENSE:
        projected = F.linear(x, weight, bias)
    else:
        projected = _part(awq_matmul, x, weight, scales, zeros, bias, layout, group_size, out_features)
    return (projected + residual).contiguous()


def add_lora(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    bases: Sequence[Tensor],
    lora_a: Sequence[Tensor],
    lora_b: Sequence[Tensor],
    scalings: Sequence[float],
    activation: str | None,
) -> list[Tensor]:
    """An optional `rms_norm`, then `base + x @ A.T @ B.T * scaling` for the result of each of several layers on it.

    All have one rank. With an `activation` the layers are a gate and an up, and the result is `activation(gate) * up`.
    """
    if norm_weight is not None:
        x = _part(rms_norm, x, norm_weight, eps, offset, None)
    results = [
        base + F.linear(F.linear(x.to(a.dtype), a), b) * scaling
        for base, a, b, scaling in zip(bases, lora_a, lora_b, scalings, strict=True)
    ]
    results = results if activation is None else [ACTIVATIONS[activation](results[0]) * results[1]]
    return [result.to(x.dtype).contiguous() for result in results]


def screened_head(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    weight: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    bounds: Tensor,
    columns: Tensor,
    lowered: Tensor | None,
    k: int,
) -> Tensor:
    """The logits of a dense `norm_linears`, widened to float32, for a caller who needs only the best `k` in each row.

    A kernel may give -inf for any logit that lies under the `k`-th best of those that `lowered` does not mark.
    `codes`, `bounds` and `columns` are the weight's `Screen`, from which it can tell without reading the weight.
    """
    return _ops.norm_linears(x, norm_weight, eps, offset, [weight], [], [], [bias], DENSE, 0, [len(weight)])[0].float()


def rotary_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    offset: float,
    cos: Tensor | None,
    sin: Tensor | None,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    position: Tensor,
    scale: float,
    softcap: float,
) -> Tensor:
    """Optional norms on each head, optional `rotary`, a write to the cache at `position`, and `decode_attention`.

    `query`, `key`, `value` and the result are `[B, 1, heads * D]`, as the projections give and take them.
    If it is paged, each row's slot at `position` must be visible, and belong to no other row.
    """
    query, key, value = (_split_heads(flat, keys.shape[-1]) for flat in (query, key, value))
    query, key = _norm_and_rotate(query, key, query_norm, key_norm, eps, offset, cos, sin)
    places = position
    if mask.dtype == torch.int32:
        places, key, value = mask.index_select(3, position).flatten().long(), key.transpose(0, 2), value.transpose(0, 2)
    keys.index_copy_(2, places, key)
    values.index_copy_(2, places, value)
    return _part(decode_attention, query, keys, values, mask, position, scale, softcap).flatten(2)


def _split_heads(flat: Tensor, head_dim: int) -> Tensor:
    return flat.reshape(flat.shape[0], flat.shape[2] // head_dim, 1, head_dim)


def _norm_and_rotate(
    query: Tensor,
    key: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    offset: float,
    cos: Tensor | None,
    sin: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if query_norm is not None:
        query = _part(rms_norm, query, query_norm, eps, offset, None)
    if key_norm is not None:
        key = _part(rms_norm, key, key_norm, eps, offset, None)
    return (query, key) if cos is None else _part(rotary, query, key, cos, sin)


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    offset: float,
    cos: Tensor | None,
    sin: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    sliding_window: int,
    chunk_size: int,
) -> Tensor:
    """Optional norms on each head, optional `rotary`, a write to the KV cache, and causal attention over that.

    The `T` tokens of `n` sequences are packed: sequence `i` has those from `query_start_loc[i]` (int32 `[n + 1]`) to
    the next, and they are the last of its `seq_lens[i]` (int32 `[n]`). If `T` equals `n`, each has one.

    `query`, `key`, `value` and the result are `[T, 1, heads * D]`; `cos` and `sin` are `[T, 1, R]`. The caches are
    `[kv_heads, blocks, block_size, D]`. `block_table` (int32 `[n, width]`) lists each sequence's blocks, and
    `slot_mapping` (int64 `[T]`) is `block * block_size + offset` of each new token. No other slot is read.

    `sinks` (`[heads]`) are scores that join the softmax and have no value. A token sees the last `sliding_window`
    tokens, and only those in its own run of `chunk_size`. For these two and `softcap`, 0 means none.
    """
    (tokens, _, _), (_, _, block_size, head_dim) = query.shape, key_cache.shape
    query, key, value = (_split_heads(flat, head_dim) for flat in (query, key, value))
    query, key = _norm_and_rotate(query, key, query_norm, key_norm, eps, offset, cos, sin)
    pools = [cache.flatten(1, 2) for cache in (key_cache, value_cache)]
    for pool, states in zip(pools, (key, value), strict=True):
        pool.index_copy_(1, slot_mapping, states.squeeze(2).transpose(0, 1))

    seq, seqs, lengths = None, seq_lens.shape[0], seq_lens.unsqueeze(1)
    if not (isinstance(tokens, int) and isinstance(seqs, int) and tokens == seqs):
        token = torch.arange(tokens, device=query.device)
        seq = (token[:, None] >= query_start_loc[1:]).sum(1)
        lengths = (seq_lens[seq] - query_start_loc[seq + 1] + token + 1)[:, None]
    column = torch.arange(block_table.shape[1] * block_size, device=query.device)
    visible = column < lengths
    if sliding_window:
        visible &= column >= lengths - sliding_window
    if chunk_size:
        visible &= column >= (lengths - 1) // chunk_size * chunk_size
    slots = column[:block_size].add(block_table.unsqueeze(2), alpha=block_size).flatten(1)

    if seqs == 1 < tokens:  # one copy of the keys serves all tokens
        query, mask, slots = query.transpose(0, 2), visible[None, None], slots.where(visible.any(0), slot_mapping[:1])
    else:
        mask = visible.view(tokens, 1, 1, -1)
        slots = (slots if seq is None else slots[seq]).where(visible, slot_mapping.unsqueeze(1))
        if sinks is None and "decode_attention" in (device := device_for(query.device)).kernels.by_op:
            older = (query, pools[0][None], pools[1][None], slots[:, None, None].where(mask, -1).int(), column[-1:])
            if device.kernel_for("decode_attention", (*older, scale, softcap)):
                return _ops.decode_attention(*older, scale, softcap).flatten(2)
    places = slots.flatten()
    keys, values = (pool.index_select(1, places).view(-1, *slots.shape, head_dim).transpose(0, 1) for pool in pools)
    return _attend(query, keys, values, mask, sinks, scale, softcap).view(tokens, 1, -1)


def penalize(
    logits: Tensor,
    token_ids: Tensor,
    seq_lens: Tensor,
    prompt_lens: Tensor,
    repetition_penalty: Tensor,
    presence_penalty: Tensor,
    frequency_penalty: Tensor,
    bias_ids: Tensor,
    bias: Tensor,
    bias_until: Tensor,
) -> None:
    """Change float32 `logits` `[B, V]` in place, by each row's own settings `[B]`.

    First `bias` is added at `bias_ids`, where the row has fewer tokens than `bias_until` (all `[B, any]`). Then
    OpenAI's two penalties apply to the tokens of the answer, and transformers' repetition penalty to all tokens.
    These are the first `seq_lens` of `token_ids` `[B, any]`.
    """
    logits.scatter_add_(1, bias_ids, bias.where(seq_lens[:, None] < bias_until, 0))
    column = torch.arange(token_ids.shape[1], device=logits.device)
    is_token = column < seq_lens[:, None]
    seen, said = (
        torch.zeros_like(logits).scatter_add_(1, token_ids * is_token, counted.float())
        for counted in (is_token, is_token & (column >= prompt_lens[:, None]))
    )
    logits -= (said > 0) * presence_penalty[:, None] + said * frequency_penalty[:, None]
    penalty = repetition_penalty[:, None].where(seen > 0, 1)
    logits.copy_(torch.where(logits < 0, logits * penalty, logits / penalty))


def sample(
    logits: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    seeds: Tensor,
    positions: Tensor,
) -> Tensor:
    """A token for each row of float32 `logits` `[B, V]`, or -1 if its largest logit is NaN or infinite.

    Each setting is `[B]`, or None if no row uses it. A `temperature` of 0 takes the first of the likeliest, and a
    `top_k` of 0 keeps all. The cuts are transformers'. The tokens that survive lie side by side in the order of their
    ids, and the point that picks one follows from the row's seed and position alone (int64 `[B]`).
    """
    peak, tokens = logits.amax(1, keepdim=True), logits.argmax(1)
    if temperature is not None:
        weights = ((logits - peak) / temperature.clamp(min=1e-30)[:, None]).exp()
        if top_k is not None or top_p is not None:
            ranked, order = logits.sort(dim=1, descending=True, stable=True)
            kept = weights.gather(1, order)
            if top_k is not None:
                last = top_k.where(top_k > 0, logits.shape[1]).clamp(max=logits.shape[1])[:, None] - 1
                kept = kept * (ranked >= ranked.gather(1, last))
            if top_p is not None:
                reached = kept.cumsum(1)
                is_short = (reached[:, :-1] < top_p[:, None] * reached[:, -1:]) | (top_p[:, None] >= 1)
                kept[:, 1:] *= is_short
            weights = weights.scatter(1, order, kept)
        if min_p is not None:
            weights = weights * (weights >= min_p[:, None])
        reached = weights.cumsum(1)
        is_beyond = (reached > _uniform(seeds, positions)[:, None] * reached[:, -1:]) & (weights > 0)
        tokens = is_beyond.byte().argmax(1).where((temperature > 0) & is_beyond.any(1), tokens)
    return tokens.where(peak[:, 0].isfinite(), -1)


def _uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """The top 24 bits of SplitMix64's output at each position, as a number in [0, 1)."""

    def shifted(bits: Tensor, count: int) -> Tensor:
        return bits >> count & (1 << 64 - count) - 1

    bits = seeds + (positions + 1) * (0x9E3779B97F4A7C15 - (1 << 64))
    bits = (bits ^ shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - (1 << 64))
    bits = (bits ^ shifted(bits, 27)) * (0x94D049BB133111EB - (1 << 64))
    return shifted(bits, 40).float() / (1 << 24)
