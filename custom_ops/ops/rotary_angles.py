"""The cosines and sines that a rotary embedding takes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(positions: Tensor, inv_freq: Tensor, scale: float, dtype: torch.dtype) -> list[Tensor]:
    """`cos(a) * scale` and `sin(a) * scale` in `dtype`, where `a` is `positions[..., None] * inv_freq` twice over.

    `positions` is int64, and `inv_freq` is float32 `[R / 2]`.
    """
    half = positions[..., None].float() * inv_freq
    angles = torch.cat((half, half), dim=-1).contiguous()
    return [(angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)]


def _fake(positions: Tensor, inv_freq: Tensor, dtype: torch.dtype) -> list[Tensor]:
    shape = (*positions.shape, 2 * inv_freq.shape[0])
    return [positions.new_empty(shape, dtype=dtype), positions.new_empty(shape, dtype=dtype)]


def make_inputs(samples: Samples, tokens: int, rotated: int) -> Arguments:
    inv_freq = 10_000 ** -(torch.arange(0, rotated, 2, device=samples.device).float() / rotated)
    return samples.integers(131_072, tokens, 1), inv_freq, 1.25, samples.dtype


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 9, layer.heads.rotated)


rotary_angles = register_op(
    Op(
        name="rotary_angles",
        reference=reference,
        fake=_fake,
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 32),
        model_inputs=model_inputs,
    )
)
