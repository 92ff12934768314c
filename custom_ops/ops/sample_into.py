"""`sample` for a step whose tokens stay on the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op, run_part
from accelerate_awq.custom_ops.ops.sample import make_inputs as sample_inputs
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(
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
    tokens.copy_(run_part("sample", logits.float(), temperature, top_k, top_p, min_p, seeds, positions))


def make_inputs(samples: Samples, rows: int, vocab_size: int, is_greedy: bool = False) -> Arguments:
    logits, *settings, seeds, positions = sample_inputs(samples, rows, vocab_size)
    filters = [None] * len(settings) if is_greedy else settings
    return logits.to(samples.dtype), *filters, seeds, positions, torch.zeros_like(seeds)


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 12, 5008, is_greedy=True)


sample_into = register_op(
    Op(
        name="sample_into",
        reference=reference,
        mutates=("tokens",),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 8, 50),
        model_inputs=model_inputs,
    )
)
