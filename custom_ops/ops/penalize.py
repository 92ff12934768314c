"""Logit biases, and the presence, frequency and repetition penalties."""

from collections.abc import Iterator

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(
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


def make_inputs(samples: Samples, rows: int, vocab_size: int, length: int) -> Arguments:
    seq_lens, prompt_lens = (samples.integers(length + 1, rows) for _ in range(2))
    return (
        *(samples.floats(rows, vocab_size).float(), samples.integers(vocab_size, rows, length), seq_lens, prompt_lens),
        *(samples.floats(rows).float().exp(), samples.floats(rows).float(), samples.floats(rows).float()),
        *(
            samples.integers(vocab_size, rows, 5),
            samples.floats(rows, 5).float(),
            samples.integers(2 * length, rows, 5),
        ),
    )


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 3, 5008, 304)


penalize = register_op(
    Op(
        name="penalize",
        reference=reference,
        mutates=("logits",),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 50, 20),
        model_inputs=model_inputs,
    )
)
