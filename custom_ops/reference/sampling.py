"""From logits to tokens."""

import torch
from torch import Tensor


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
