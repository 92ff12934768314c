"""The Triton kernels around a step, on a GPU or interpreted: feeding, penalties, sampling and checksums."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.device_registry import Device, references_only
from accelerate_awq.custom_ops.devices.gpu import triton_kernels
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.chips import chip_of
from accelerate_awq.custom_ops.runtime.tensor_trees import difference, map_tensors
from accelerate_awq.custom_ops.triton import launching
from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS
from support.devices import TRITON_DEVICE, checking_bounds, registered
from support.launches import launches_of
from support.op_cases import DTYPES, among_nans, cases, example

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, of infinities in the interpreter

QWEN_VOCABULARY = 151_936
CUTS = {
    "greedy": (0.0, 20, 0.8, 0.0),
    "Qwen's": (0.7, 20, 0.8, 0.0),
    "transformers' default": (1.0, 50, 1.0, 0.0),
    "a top-k beyond the shortlist": (1.0, 1000, 0.95, 0.0),
    "temperature alone": (0.5, 0, 1.0, 0.0),
    "a narrow nucleus": (0.3, 0, 0.8, 0.0),
    "a wide nucleus": (1.0, 0, 0.9, 0.0),
    "min-p": (1.0, 0, 1.0, 0.02),
}


def samples(dtype=torch.float32, seed=0):
    return Samples(TRITON_DEVICE, dtype, "rows", seed)


def run(op, *arguments):
    assert TUNABLE_KERNELS[op].accepts(arguments)
    with checking_bounds():
        return TUNABLE_KERNELS[op].run("default", chip_of(torch.device(TRITON_DEVICE)), arguments)


def assert_writes_as_the_reference(op, arguments):
    ours, theirs = (map_tensors(among_nans, arguments) for _ in range(2))
    run(op, *ours)
    with references_only():
        OPS[op].reference(*theirs)
    assert difference(ours, theirs, torch.float32) is None


def with_cuts(logits, cuts):
    """Arguments for `sample`, with a row of `cuts` for each row."""
    settings = [torch.tensor(column, device=TRITON_DEVICE) for column in zip(*cuts, strict=True)]
    seeds = torch.arange(len(cuts), device=TRITON_DEVICE)
    return logits.to(TRITON_DEVICE), *settings, seeds, seeds


@given(
    vocabulary=st.integers(1, 300) | st.integers(4090, 9000),
    spread=st.sampled_from([0.0, 0.3, 1.0, 5.0]),
    has_ties=st.booleans(),
    odd=st.sampled_from([None, None, -torch.inf, torch.finfo().min, torch.inf, torch.nan]),
    are_given=st.tuples(*[st.sampled_from([True, True, False])] * 3),
    seed=st.integers(0, 1000),
)
def test_sampling_picks_the_references_tokens(vocabulary, spread, has_ties, odd, are_given, seed):
    logits, temperature, *cuts, seeds, positions = samples(seed=seed).sample(5, vocabulary)
    logits = (logits.round() if has_ties else logits) * spread
    if odd is not None:
        logits[0, ::2] = odd
    cuts = [cut if is_given else None for cut, is_given in zip(cuts, are_given, strict=True)]
    arguments = map_tensors(among_nans, (logits, temperature, *cuts, seeds, positions))
    assert run("sample", *arguments).tolist() == OPS["sample"].reference(*arguments).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_row_of_a_whole_vocabulary_has_its_own_cuts(dtype):
    logits = samples(dtype).floats(len(CUTS), QWEN_VOCABULARY).float() * 4
    arguments = with_cuts(logits, list(CUTS.values()))
    assert run("sample", *arguments).tolist() == OPS["sample"].reference(*arguments).tolist()


@pytest.mark.parametrize("ties", [4, 200])  # on a shortlist, and too many for one
@pytest.mark.parametrize(("top_k", "top_p", "share"), [(2, 1.0, 1), (0, 0.49, 0.5), (2, 0.49, 0.5)])
def test_top_k_keeps_all_that_tie_and_top_p_the_first(ties, top_k, top_p, share):
    rows, tied = 12, torch.arange(ties) * (8192 // ties)
    logits = torch.full((rows, 8200), -40.0).index_fill_(1, tied, 1.0)
    arguments = with_cuts(logits, [(1.0, top_k, top_p, 0.0)] * rows)
    tokens = run("sample", *arguments).tolist()
    assert tokens == OPS["sample"].reference(*arguments).tolist()
    assert {*tokens} <= {*tied[: int(ties * share)].tolist()}
    assert max(tokens) >= tied[int(ties * share / 2)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_greedy_takes_the_first_of_equals_and_refuses_what_is_not_finite(dtype):
    logits, *rest, tokens = samples(dtype).sample_into(5, 9000, is_greedy=True)
    logits[0, [8000, 4200, 4100]] = 20
    logits[1, -1] = 20
    logits[2, 5000] = torch.nan
    logits[3, 7] = torch.inf
    logits[4] = -torch.inf
    run("sample_into", logits, *rest, tokens)
    assert tokens.tolist() == [4100, 8999, -1, -1, -1]


@pytest.mark.parametrize("vocabulary", [512, 5008, 32_000, QWEN_VOCABULARY])
@pytest.mark.parametrize("error", [1 - 1e-5, 1 + 1e-5])
def test_the_self_check_s_tokens_do_not_hang_on_how_exp_rounds(vocabulary, error):
    call = OpCall("sample", TUNABLE_KERNELS["sample"].probe(samples().sample(1, vocabulary)))
    blurred = call.replace(temperature=call.temperature * error)
    assert OPS["sample"].reference(*blurred).tolist() == OPS["sample"].reference(*call.args).tolist()


def test_the_reference_sums_only_integers(monkeypatch):
    """On a GPU, the order in which `cumsum` adds depends on timing."""
    summed, cumsum = [], torch.Tensor.cumsum
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda x, dim: summed.append(x.dtype) or cumsum(x, dim))
    OPS["sample"].reference(*samples().sample(3, 50))
    assert summed == [torch.int64] * 2


@given(data=st.data())
def test_penalties_match_the_reference(data):
    assert_writes_as_the_reference("penalize", data.draw(cases("penalize", TRITON_DEVICE, "rows", most_rows=5)))


def test_a_repetition_penalty_has_the_reference_s_bits():
    call = OpCall("penalize", samples().penalize(3, 700, 2500))
    for unused in (call.presence_penalty, call.frequency_penalty, call.bias_until):
        unused.zero_()
    expected = map_tensors(torch.clone, call.args)
    OPS["penalize"].reference(*expected)
    run("penalize", *call.args)
    assert torch.equal(call.logits, expected[0])


@given(tokens=st.integers(1, 300), rows=st.integers(1, 200), length=st.integers(1, 20), has_history=st.booleans())
def test_feeding_matches_the_reference_and_may_be_done_twice(tokens, rows, length, has_history):
    call = OpCall("feed", samples().feed(tokens, rows, length))
    arguments = call.args if has_history else call.replace(history=None)
    assert_writes_as_the_reference("feed", arguments)
    run("feed", *arguments)
    once = map_tensors(torch.clone, arguments)
    run("feed", *arguments)
    assert difference(arguments, once, torch.float32) is None


@pytest.mark.parametrize("size", [1, 5000])
def test_checksums_match_the_reference(size, monkeypatch):
    monkeypatch.setattr("accelerate_awq.custom_ops.triton.checksum._MAX_PARTS", 2)  # so that a block takes two tiles
    sums, tensors = samples(torch.float16).checksum(size)
    expected = sums.clone()
    OPS["checksum"].reference(expected, tensors)
    TUNABLE_KERNELS["checksum"].run("default", chip_of(sums.device), (sums, tensors))
    assert sums.tolist() == expected.tolist()


def test_all_weights_are_checksummed_in_two_launches():
    sums, tensors = Samples("meta", torch.float16, "rows").checksum(5000)
    assert launches_of("checksum", (sums.new_empty(700), tensors[:1] * 700)) == ["checksum_kernel", "sum"]


@pytest.mark.parametrize("op", ["feed", "penalize", "sample", "sample_into", "checksum"])
def test_a_kernel_is_checked_at_its_first_use(op):
    with registered(Device("Triton", lambda _: True, load_kernels=triton_kernels)) as device:
        getattr(ops, op)(*example(op, TRITON_DEVICE, "rows"))
    assert list(device.kernels.tuning_log.choices.values()) == ["default"]


@pytest.mark.parametrize("op", ["feed", "penalize", "sample_into"])
def test_the_check_rejects_a_kernel_that_does_nothing(op):
    tuned, arguments = triton_kernels().by_op[op].run, example(op, TRITON_DEVICE, "rows")
    with launching.diverting(lambda *_: None):
        assert tuned.problem_with("default", arguments, tuned.expected(arguments)).startswith(("gives", "is off"))
