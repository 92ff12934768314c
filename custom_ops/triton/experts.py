"""Which experts each token takes, and which tokens each expert then has. The host learns neither."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.ops.samples import Arguments
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.launching import aligned, launch, overlap_options
from accelerate_awq.custom_ops.triton.overlap import await_inputs
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, all_floats, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel

_PAIRS_IN_STEP = 1024
_MOST_EXPERTS = 1024


@triton.jit
def route_kernel(
    scores: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Of equal scores the first wins."""
    await_inputs(OVERLAPS)
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own = tl.load(scores + token * EXPERTS + expert, expert < EXPERTS, other=-float("inf")).to(tl.float32)
    left = tl.where(own == own, own, float("inf"))  # as in `torch.topk`, NaN comes first
    rank = tl.full((BLOCK,), TOP_K, tl.int32)
    for turn in range(TOP_K):
        best = tl.min(tl.where((left == tl.max(left)) & (rank == TOP_K), expert, BLOCK))
        rank = tl.where(expert == best, turn, rank)
        left = tl.where(expert == best, -float("inf"), left)
    if SOFTMAX:
        own = tl.exp(own - tl.max(own))
        own /= tl.sum(own)
    if NORMALIZE:
        own /= tl.sum(tl.where(rank < TOP_K, own, 0.0))
    tl.store(shares + token * TOP_K + rank, own, rank < TOP_K)
    tl.store(chosen + token * TOP_K + rank, expert, rank < TOP_K)


def top_experts(scores: Tensor, k: int, softmax: bool, normalize: bool, chip: Chip) -> tuple[Tensor, Tensor]:
    *tokens, experts = scores.shape
    if k > experts:
        raise RuntimeError(f"a choice of {k} does not fit {experts} experts")
    shares = scores.new_empty((*tokens, k), dtype=torch.float32 if softmax else scores.dtype)
    chosen = scores.new_empty((*tokens, k), dtype=torch.int64)
    sizes = experts, k, softmax, normalize, triton.next_power_of_2(experts)
    grid = (scores.numel() // experts,)
    launch(route_kernel, grid, aligned(scores), shares, chosen, *sizes, num_warps=1, **overlap_options(chip))
    return shares, chosen


@triton.jit
def expert_of(choice: tl.tensor, experts: int) -> tl.tensor:
    """No choice may lead outside the weights."""
    return tl.minimum(tl.maximum(choice, 0), experts - 1)


@triton.jit(do_not_specialize=["pairs"])
def group_kernel(
    chosen: tl.tensor,
    grouped: tl.tensor,
    pairs: int,
    BLOCK_M: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Expert `e` owns the blocks from `earlier experts' pairs // BLOCK_M + e` on, which always suffice."""
    await_inputs(OVERLAPS)
    expert, experts = tl.program_id(0), tl.num_programs(0)
    earlier = tl.zeros((STEP,), tl.int32)
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        earlier += ((pair < pairs) & (expert_of(tl.load(chosen + pair, pair < pairs), experts) < expert)).to(tl.int32)
    before = tl.sum(earlier)
    grouped += (before // BLOCK_M + expert) * BLOCK_M

    count = 0
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        is_own = (pair < pairs) & (expert_of(tl.load(chosen + pair, pair < pairs), experts) == expert)
        tl.store(grouped + count + tl.cumsum(is_own.to(tl.int32)) - 1, pair, is_own)
        count += tl.sum(is_own.to(tl.int32))
    owned = ((before + count) // BLOCK_M + 1 - before // BLOCK_M) * BLOCK_M
    padding = count + tl.arange(0, 2 * BLOCK_M)
    tl.store(grouped + padding, pairs, padding < owned)


def group_by_expert(chosen: Tensor, experts: int, block_rows: int, chip: Chip) -> Tensor:
    """`[blocks, block_rows]` places in `chosen`. A block has one expert, and is padded with `chosen`'s size."""
    pairs = chosen.numel()
    grouped = chosen.new_empty((pairs // block_rows + experts, block_rows))
    launch(group_kernel, (experts,), chosen, grouped, pairs, block_rows, _PAIRS_IN_STEP, **overlap_options(chip))
    return grouped


class Routers(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        return all_floats(args[0]) and bool(args[0].shape[-1] <= _MOST_EXPERTS)

    def shape(self, args: Arguments) -> Shape:
        scores, k, softmax, normalize = args
        return Shape(
            "{} of {}" + ", softmax" * softmax + ", normalised" * normalize, (k, scores.shape[-1]), dtypes_of(scores)
        )

    def probe(self, args: Arguments) -> Arguments:
        """Without ties among the best, which `torch.topk` may break in any way."""
        scores, *rest = args
        ranks = Noise(scores.device).like(scores, 5, scores.shape[-1]).argsort(stable=True)
        return (ranks / -8).to(scores.dtype), *rest

    def run(self, config: Any, chip: Chip, args: Arguments) -> Any:
        scores, k, softmax, normalize = args
        return top_experts(scores, k, softmax, normalize, chip)


KERNELS = [Routers("top_experts")]
