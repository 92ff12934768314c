"""The last step's tokens, into the next step's inputs."""

from collections.abc import Iterator

from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(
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


def make_inputs(samples: Samples, tokens: int, rows: int, length: int) -> Arguments:
    """About half of the inputs are still on the device, and the first row of the last step has failed."""
    input_ids = samples.integers(2 * rows, tokens) - rows
    last_tokens = samples.integers(1000, rows)
    last_tokens[:1] = -1
    history = samples.integers(1000, rows, length)
    return input_ids, last_tokens, history, samples.integers(tokens, rows), samples.integers(length + 1, rows)


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 20, 3, 64)


feed = register_op(
    Op(
        name="feed",
        reference=reference,
        mutates=("input_ids", "history"),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 7, 3, 20),
        model_inputs=model_inputs,
    )
)
