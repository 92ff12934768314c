"""Choosing each token's experts, and grouping tokens by expert, on the device."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.chips import TARGETS, chip_of
from accelerate_awq.custom_ops.runtime.tensor_trees import difference
from accelerate_awq.custom_ops.triton import experts
from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS
from support.devices import TRITON_DEVICE, bounds_checked

CHIP = chip_of(torch.device(TRITON_DEVICE))
top_experts, group_by_expert = map(bounds_checked, (experts.top_experts, experts.group_by_expert))


@pytest.mark.parametrize(("softmax", "normalize"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(("count", "k"), [(128, 8), (60, 4), (3, 3), (5, 1)])
def test_the_choice_is_torch_s(count, k, softmax, normalize):
    args = Samples(TRITON_DEVICE, torch.float16, "rows").top_experts(3, count, k, softmax, normalize)
    assert difference(top_experts(*args, CHIP), OPS["top_experts"].reference(*args), torch.float32) is None


def test_of_equal_scores_the_first_wins_and_none_is_chosen_twice():
    rows = [[1, 2, 2, 0, 2], [-torch.inf, 0, -torch.inf, -torch.inf, -torch.inf], [0, 1, 2, torch.nan, 3]]
    _, chosen = top_experts(torch.tensor(rows, device=TRITON_DEVICE), 3, False, False, CHIP)
    assert chosen.tolist() == [[1, 2, 4], [1, 0, 2], [3, 4, 2]]


@settings(max_examples=15)
@given(
    pairs=st.sampled_from([1, 7, 64, 1100]),
    count=st.integers(1, 9),
    block_rows=st.sampled_from([8, 64]),
    is_skewed=st.booleans(),
)
def test_each_pair_is_in_one_block_and_each_block_has_one_expert(pairs, count, block_rows, is_skewed):
    draws = torch.rand(pairs, generator=torch.Generator().manual_seed(pairs + count))
    chosen = (draws ** (6 if is_skewed else 1) * count).long()
    blocks = group_by_expert(chosen.to(TRITON_DEVICE), count, block_rows, CHIP).cpu()
    is_pair = blocks != pairs
    assert blocks[is_pair].tolist() == chosen.argsort(stable=True).tolist()
    assert all(chosen[block[own]].unique().numel() <= 1 for block, own in zip(blocks, is_pair, strict=True))
    assert (is_pair[:, :-1] >= is_pair[:, 1:]).all()  # so a block whose first place is empty is empty


@pytest.mark.parametrize("tokens", [1, 6, 70])
def test_every_tiling_of_a_gate_matches_its_reference(tokens):
    tunable = TUNABLE_KERNELS["expert_gated"]
    args = Samples(TRITON_DEVICE, torch.float16, "rows").expert_gated(tokens, 256, 128, 128)
    chip, expected = TARGETS["sm_90"] if TRITON_DEVICE == "cpu" else CHIP, OPS["expert_gated"].reference(*args)
    for tiling in tunable.candidates(args, chip):
        if tiling.rows > 1 or tokens == 1:
            assert difference(bounds_checked(tunable.run)(tiling, CHIP, args), expected, torch.float16) is None, tiling


def test_a_choice_that_names_no_expert_reads_nothing_outside_the_weights():
    tunable = TUNABLE_KERNELS["expert_matmul"]
    x, chosen, *rest = Samples(TRITON_DEVICE, torch.float16, "rows").expert_matmul(20, 64, 32, 64)
    wild = torch.where(chosen == 0, -7, torch.where(chosen == 4, 2**40, chosen))
    tiling = tunable.candidates((x, chosen, *rest), CHIP)[0]
    ours, theirs = (bounds_checked(tunable.run)(tiling, CHIP, (x, each, *rest)) for each in (wild, chosen))
    assert torch.equal(ours, theirs)
