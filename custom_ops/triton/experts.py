"""`expert_matmul`: one GEMV for each token and each expert that it chose, all in one launch."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.layouts import ROWS
from accelerate_awq.custom_ops.packing import ceil_div, round_up
from accelerate_awq.custom_ops.samples import Arguments
from accelerate_awq.custom_ops.triton.launching import aligned, launch
from accelerate_awq.custom_ops.triton.products import gemv_tile
from accelerate_awq.custom_ops.triton.projection import Tiling


@triton.jit
def expert_kernel(
    x: tl.tensor,
    chosen: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    inputs: int,  # were it a constant, the loop over it would be unrolled, and spill on RDNA
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    pair, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    expert = tl.minimum(tl.maximum(tl.load(chosen + pair), 0), EXPERTS - 1)
    groups = expert * (inputs // GROUP * WIDTH)
    layer = words + expert * (inputs // 8 * WIDTH), scales + groups, zeros + groups, WIDTH, WIDTH
    total = gemv_tile(x + pair // PAIRS_PER_ROW * inputs, None, 0.0, layer, column, 0, inputs, GROUP, BLOCK_K)
    tl.store(out + pair * WIDTH + column[None, :], total, column[None, :] < WIDTH)


def tilings(lanes: int) -> list[Tiling]:
    return [Tiling("gemv", 1, outputs, 128 * 4 // outputs * 32, warps=128 // lanes) for outputs in (32, 64, 16)]


def check_shapes(args: Arguments) -> None:
    """The kernel trusts these, and a wrong one would read outside a tensor."""
    x, chosen, words, scales, zeros, _, group_size, width = args
    (experts, groups, _), (tokens, each) = scales.shape, chosen.shape
    expected = (
        (x, (tokens, 1 if x.shape[1] == 1 else each, groups * group_size)),
        (chosen, (tokens, each)),
        (words, (experts, groups * round_up(group_size, ROWS.group_multiple) // 8, width)),
        (scales, (experts, groups, width)),
        (zeros, (experts, groups, width)),
    )
    for tensor, shape in expected:
        if tensor.shape != shape or tensor.device != x.device:
            found = f"a tensor of shape {list(tensor.shape)} on {tensor.device}"
            raise RuntimeError(f"{found} does not fit: expected {list(shape)} on {x.device}")


def expert_matmul(args: Arguments, tiling: Tiling) -> Tensor:
    check_shapes(args)
    x, chosen, *stacks, _, group_size, width = args
    group = round_up(group_size, ROWS.group_multiple)
    if group != group_size:
        x = F.pad(x.unflatten(-1, (-1, group_size)), (0, group - group_size)).flatten(2)
    out: Tensor = x.new_empty((*chosen.shape, width))
    launch(
        expert_kernel,
        (chosen.numel(), ceil_div(width, tiling.outputs)),
        *map(aligned, (x, chosen, *stacks)),
        *(out, x.shape[2], len(stacks[0]), chosen.shape[1] // x.shape[1], group, width, tiling.outputs, tiling.inputs),
        num_warps=tiling.warps,
        num_stages=1,
    )
    return out
