"""From logits to tokens."""

import torch
from torch import Tensor

from accelerate_awq.custom_ops.reference.simple import run_part

PEAK_WEIGHT = 1 << 30
"""The likeliest token's. Weights are integers, so that their sums are the same in any order."""
FRACTION_BITS = 24


def feed(
    input_ids: Tensor, last_tokens: Tensor | None, history: Tensor | None, logits_indices: Tensor, seq_lens: Tensor
) -> None:
    """Bring a step's int64 inputs up to date with tokens that the host may not have seen. Doing so again is harmless.

    Each `~row` in `input_ids` becomes `last_tokens[row]`, or 0 if that is -1. Then each row of `history` `[B, any]`
    gets its input at `logits_indices` `[B]`, as the last of its `seq_lens` `[B]` tokens.
    """
    if last_tokens is not None:
        chosen = last_tokens.index_select(0, input_ids.bitwise_not().clamp_(min=0))
        input_ids.copy_(chosen.clamp_(min=0).where(input_ids < 0, input_ids))
    if history is not None:
        latest = input_ids.index_select(0, logits_indices)
        history.scatter_(1, (seq_lens - 1).clamp_(min=0)[:, None], latest[:, None])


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
    ids = token_ids * is_token  # an id that repeats, or pads, is written the same score each time
    seen, said = (
        torch.zeros_like(logits).scatter_add_(1, ids, counted.float()).gather(1, ids)
        for counted in (is_token, is_token & (column >= prompt_lens[:, None]))
    )
    scores = logits.gather(1, ids) - ((said > 0) * presence_penalty[:, None] + said * frequency_penalty[:, None])
    penalty = repetition_penalty[:, None].where(seen > 0, 1)
    logits.scatter_(1, ids, torch.where(scores < 0, scores * penalty, scores / penalty))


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
        shares = ((logits - peak) / temperature.clamp(min=1e-30)[:, None]).exp().nan_to_num(0)
        weights = (shares * PEAK_WEIGHT + 0.5).long()
        if top_k is not None or top_p is not None:
            ranked, order = logits.sort(dim=1, descending=True, stable=True)
            kept = weights.gather(1, order)
            if top_k is not None:
                last = top_k.where(top_k > 0, logits.shape[1]).clamp(max=logits.shape[1])[:, None] - 1
                kept = kept * (ranked >= ranked.gather(1, last))
            if top_p is not None:
                reached = kept.cumsum(1)
                fraction = (top_p.clamp(0, 1) * (1 << FRACTION_BITS)).long()
                kept[:, 1:] *= reached[:, :-1] < _part_of(reached[:, -1], fraction)[:, None]
            weights = weights.scatter(1, order, kept)
        if min_p is not None:
            weights = weights * (shares >= min_p.clamp(max=1)[:, None])
        reached = weights.cumsum(1)
        point = _part_of(reached[:, -1], _shifted(split_mix(seeds, positions), 64 - FRACTION_BITS))
        tokens = (reached <= point[:, None]).sum(1).where(temperature > 0, tokens)
    return tokens.where(peak[:, 0].isfinite(), -1)


def sample_into(
    logits: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    seeds: Tensor,
    positions: Tensor,
    tokens: Tensor,
) -> None:
    """`sample` from `logits` of any floating-point type, into int64 `tokens` `[B]`."""
    tokens.copy_(run_part(sample, logits.float(), temperature, top_k, top_p, min_p, seeds, positions))


def _part_of(total: Tensor, fraction: Tensor) -> Tensor:
    """`total * fraction >> FRACTION_BITS`, though that product may not fit in 64 bits."""
    high = total >> FRACTION_BITS
    low = total & (1 << FRACTION_BITS) - 1
    return high * fraction + (low * fraction >> FRACTION_BITS)


def split_mix(seeds: Tensor, positions: Tensor) -> Tensor:
    """SplitMix64's output at each position, but for its last shift, which changes only the low bits."""
    bits = seeds + (positions + 1) * (0x9E3779B97F4A7C15 - (1 << 64))
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - (1 << 64))
    return (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - (1 << 64))


def _shifted(bits: Tensor, count: int) -> Tensor:
    return bits >> count & (1 << 64 - count) - 1
