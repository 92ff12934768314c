"""Every kernel against its reference: each native build that this CPU can run, and Triton on a GPU or interpreted."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.device_registry import references_only
from accelerate_awq.custom_ops.devices.cpu import CPU, INT8_ISAS, native_kernels
from accelerate_awq.custom_ops.devices.gpu import triton_kernels
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Heads, Samples
from accelerate_awq.custom_ops.runtime.tensor_trees import difference, map_tensors, tensors_in
from accelerate_awq.custom_ops.weights.checksums import checksums, checksums_at_once
from accelerate_awq.custom_ops.weights.layouts import layout_named
from accelerate_awq.custom_ops.weights.packing import QuantizedWeight
from support.devices import TRITON_DEVICE
from support.kernel_builds import BUILDS, NATIVE, exact, kernel, on_cpu, place, variants
from support.op_cases import DTYPES, among_nans, cases, example

LAYER_OPS = ["awq_matmul", "expert_matmul", "rotary", "rms_norm", "norm_linears", "norm_gated", "linear_residual"]
LAYER_OPS += ["paged_attention", "add_lora"]
PAIRS = [
    (build, op) for build in BUILDS for op in (LAYER_OPS if build == "triton" else [*LAYER_OPS, "penalize", "sample"])
]


@pytest.mark.parametrize(("build", "op"), PAIRS)
@given(data=st.data())
def test_kernel_matches_reference(build, op, data):
    limits = {"most_rows": 80, "most_outputs": 70} if build == "triton" else {"dense": True}
    arguments = map_tensors(among_nans, data.draw(cases(op, *place(build), **limits)))
    expected = exact(op, arguments)
    results = data.draw(st.sampled_from(variants(build, op, arguments, most_blocks=32)))(*arguments)
    assert difference(on_cpu((results, arguments)), expected, arguments[0].dtype) is None
    dtype = torch.int64 if op == "sample" else arguments[0].dtype
    assert all(result.dtype == dtype and result.is_contiguous() for result in tensors_in(results))


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("op", OPS)
def test_kernel_matches_reference_on_the_op_s_example(build, op):
    if build == "triton":
        pytest.importorskip("triton")
    if op not in (triton_kernels() if build == "triton" else native_kernels(build)).by_op:
        pytest.skip("the op has no kernel in this build")
    ours, theirs = (example(op, *place(build)) for _ in range(2))
    with references_only():
        expected = OPS[op].compared(OPS[op].reference(*theirs), theirs)
    results = OPS[op].compared(kernel(build, op)(*ours), ours)
    assert difference((results, ours), (expected, theirs), torch.float32) is None


@pytest.mark.parametrize("rows", [1, 2, 20, 130])
@pytest.mark.parametrize("op", ["norm_linears", "norm_gated", "linear_residual"])
def test_every_triton_tiling_with_inputs_enough_to_split(op, rows):
    widths = {"norm_linears": [24, 8], "norm_gated": [48], "linear_residual": 40}[op]
    arguments = getattr(Samples(TRITON_DEVICE, torch.float16, "rows"), op)(rows, 2176 if rows < 4 else 512, widths, 128)
    expected = exact(op, arguments)[0]
    for variant in variants("triton", op, arguments):
        assert difference(on_cpu(variant(*map_tensors(among_nans, arguments))), expected, torch.float16) is None


@pytest.mark.parametrize(("build", "op"), PAIRS)
def test_repeated_runs_give_the_same_bits(build, op):
    arguments = example(op, *place(build), torch.float16)
    first, second = (tensors_in(kernel(build, op)(*arguments)) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_float16_activations_near_the_limit_stay_finite(build, rows):
    x, *rest = Samples(place(build)[0], torch.float16, place(build)[1]).awq_matmul(rows, 256, 64, 128)
    arguments = (x.sign() * 60_000, rest[0], rest[1] / 8, *rest[2:])
    for variant in variants(build, "awq_matmul", arguments):
        assert difference(on_cpu(variant(*arguments)), exact("awq_matmul", arguments)[0], x.dtype) is None


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("scale_type", DTYPES)
@pytest.mark.parametrize("rows", [1, 20])
def test_scales_are_read_in_their_own_dtype(build, scale_type, rows):
    device, layout = place(build)
    samples = Samples(device, torch.float32, layout)
    weight, x = samples.weight(128, 40, 64, scale_type), samples.floats(rows, 128)
    result = kernel(build, "awq_matmul")(x, *layout_named(layout).pack(weight), None, layout, 64, 40)
    torch.testing.assert_close(result, x @ weight.dequantize().T, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("build", BUILDS)
def test_an_input_of_the_wrong_width_is_refused(build):
    x, *rest = example("awq_matmul", *place(build))
    with pytest.raises(RuntimeError, match=r"shape|does not fit"):
        kernel(build, "awq_matmul")(x[:, :64], *rest)


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_converts_as_in_torch(isa, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    one = torch.ones(1, 1)
    widened = kernel(isa, "norm_linears")(one, None, 0.0, 0.0, [values], [], [], [None], "dense", 0, [2**16])[0]
    torch.testing.assert_close(widened.T, values.float(), atol=0, rtol=0, equal_nan=True)
    for nudge in (1.0, 1 + 2**-11, 1 + 2**-8, 1.3):
        wide = values.float() * nudge
        rounded = kernel(isa, "norm_linears")(
            one.to(dtype), None, 0.0, 0.0, [wide], [], [], [None], "dense", 0, [2**16]
        )
        torch.testing.assert_close(rounded[0].T, wide.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("build", [*BUILDS, "reference"])
@pytest.mark.parametrize("query_lens", [[1], [1, 1], [9], [3, 20]], ids=str)
def test_attention_reads_no_slot_that_is_unwritten_or_out_of_the_window(build, query_lens):
    samples, seq_lens = Samples(place(build)[0], torch.float16, "rows"), [301, 70][: len(query_lens)]
    call = OpCall(
        "paged_attention", samples.paged_attention(query_lens, seq_lens, Heads(4, 2, 32, 32), sliding_window=90)
    )
    poisoned = OpCall(call.op, map_tensors(torch.clone, call.args))
    for cache in (poisoned.key_cache, poisoned.value_cache):
        for blocks, count, length in zip(call.block_table.long(), query_lens, seq_lens, strict=True):
            position = torch.arange(16 * len(blocks), device=cache.device).view(-1, 16, 1)
            cache[:, blocks] = cache[:, blocks].where(
                (position > length - count - 90) & (position < length - count), torch.nan
            )
    for run in [OPS["paged_attention"].reference] if build == "reference" else variants(build, call.op, call.args):
        assert torch.equal(run(*poisoned.args), run(*call.args))


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("group", [32, 64, 128, 200, 512])
def test_a_row_of_a_product_has_the_same_bits_in_any_company(isa, dtype, group):
    samples = Samples("cpu", dtype, "panels")
    for op, widths in (("norm_linears", [70, 16]), ("norm_gated", [70, 70])):
        x, *rest = getattr(samples, op)(210, 2 * group, widths, group)
        together = tensors_in(kernel(isa, op)(x, *rest))[0]
        for rows in (*range(1, 12), 23, 32, 33, 50):
            assert torch.equal(tensors_in(kernel(isa, op)(x[-rows:], *rest))[0], together[-rows:])


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("heads", [Heads(14, 2, 64, 64), Heads(2, 2, 80, 20)], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 300, "softcap": 2.0, "sinks": True, "offset": 0.0}], ids=str
)
def test_a_token_attends_to_the_same_bits_in_a_prompt_as_alone(isa, heads, options):
    call = OpCall(
        "paged_attention", Samples("cpu", torch.float32, "rows").paged_attention([600], [600], heads, **options)
    )
    whole = kernel(isa, call.op)(*call.args)
    for start, stop in ((0, 1), (599, 600), (255, 256), (256, 257), (250, 262), (17, 530)):
        part = {
            name: getattr(call, name)[start:stop] for name in ("query", "key", "value", "cos", "sin", "slot_mapping")
        }
        part |= {"seq_lens": torch.tensor([stop]).int(), "query_start_loc": torch.tensor([0, stop - start]).int()}
        assert torch.equal(kernel(isa, call.op)(*call.replace(**part)), whole[start:stop])


@pytest.mark.parametrize("build", [*NATIVE, "torch", "op"])
def test_a_checksum_notices_one_bit_and_values_that_have_only_moved(build):
    take = {"torch": checksums, "op": checksums_at_once}.get(build) or native_kernels(build).checksums
    weight = Samples("cpu", torch.float16, "rows").floats(1500, 391)
    changed = [weight.clone() for _ in range(5)]
    changed[1].view(torch.int16)[700, 3] ^= 1
    changed[2].view(torch.int16)[-1, -1] ^= -(2**15)
    changed[3][0, :8] = weight[0, :8].roll(4)
    changed[4][[0, 1499]] = weight[[1499, 0]]
    found = take([weight, *changed, weight[0, :0], weight[0, 0]])
    assert found[0] == found[1]
    assert len(set(found)) == 7


@pytest.mark.parametrize("op", CPU.kernels.by_op)
def test_native_results_do_not_depend_on_the_thread_count(op):
    arguments, threads = example(op, "cpu", "panels"), torch.get_num_threads()
    results = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        copies = map_tensors(torch.clone, arguments)
        results.append(tensors_in((kernel(NATIVE[0], op)(*copies), copies)))
    assert all(map(torch.equal, results[0], results[1]))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("slot_mapping", 96, "no slot 96"),
        ("block_table", -1, "no block -1"),
        ("seq_lens", 49, "a table of 3 blocks"),
        ("query_start_loc", 2, "does not cover"),
    ],
)
def test_an_index_outside_the_cache_is_refused(name, value, message):
    call = OpCall("paged_attention", example("paged_attention", "cpu", "panels"))
    getattr(call, name).fill_(value)
    with pytest.raises(RuntimeError, match=message):
        ops.paged_attention(*call.args)


def test_the_comparison_rejects_what_is_wrong():
    right = torch.ones(4)
    assert "off by" in difference(right * 1.01, right, torch.float16)
    assert "off by" in difference(right * torch.nan, right, torch.float16)
    assert "shape" in difference(right[:2], right, torch.float16)


@pytest.mark.parametrize("isa", [isa for isa in NATIVE if isa != "portable"])
@pytest.mark.parametrize("rows", [1, 2, 4, 7, 9, 100])
def test_the_integer_product_at_its_extremes(isa, rows):
    """Codes of 15 against inputs of the largest size fill the 16-bit sums; an outlier must not blur its neighbours."""
    weight = QuantizedWeight(
        torch.full((32, 70), -1, dtype=torch.int32),
        torch.zeros((2, 70), dtype=torch.uint8),
        torch.ones(2, 70) / 4096,
        128,
    )
    packed = layout_named("panels").pack(weight)
    x = torch.full((rows, 256), -3.0, dtype=torch.float16)
    x[:, 128:] = Samples("cpu", torch.float16, "panels").floats(rows, 128)
    x[:, 130] = 300
    expected = x.float() @ weight.dequantize().T
    errors = [
        (kernel(isa, "awq_matmul")(x, *packed, None, layout, 128, 70) - expected).abs().max()
        for layout in ("panels", "panels-int8")
    ]
    assert errors[0] < 1e-3
    assert errors[1] == errors[0] if rows < 8 or isa not in INT8_ISAS else errors[0] < errors[1] < 0.1


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("rows", [3, 30])
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(isa, poison, rows):
    x, *rest = Samples("cpu", torch.float16, "panels").awq_matmul(rows, 128, 70, 64)
    x[1, 70] = poison
    assert kernel(isa, "awq_matmul")(x, *rest).isfinite().sum(1).tolist() == [70, 0, *[70] * (rows - 2)]


@pytest.mark.parametrize("build", BUILDS)
def test_an_expert_that_is_not_chosen_is_never_read(build):
    x, chosen, *stacks, layout, group, outputs = example("expert_matmul", *place(build))
    chosen = chosen % 2 * 2 + 1
    expected = kernel(build, "expert_matmul")(x, chosen, *stacks, layout, group, outputs)
    stacks[0][::2], stacks[1][::2] = -1, torch.nan
    for run in (
        *variants(build, "expert_matmul", (x, chosen, *stacks, layout, group, outputs)),
        OPS["expert_matmul"].reference,
    ):
        assert difference(run(x, chosen, *stacks, layout, group, outputs), expected, x.dtype) is None
