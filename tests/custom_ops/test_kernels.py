"""Every kernel against its reference: each native build that this CPU can run, and Triton on a GPU or interpreted."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate_awq.custom_ops import ops, reference
from accelerate_awq.custom_ops.chips import TARGETS, chip_of
from accelerate_awq.custom_ops.cpu.build import supported_isas
from accelerate_awq.custom_ops.devices import Device
from accelerate_awq.custom_ops.devices.cpu import native_kernels
from accelerate_awq.custom_ops.layouts import layout_named
from accelerate_awq.custom_ops.packing import QuantizedWeight
from accelerate_awq.custom_ops.samples import Heads, Samples, difference, map_tensors, tensors_in
from support.devices import TRITON_DEVICE, bounds_checked, registered
from support.op_cases import DTYPES, among_nans, cases, example

OPS = [function.__name__ for function in ops.REFERENCES.values() if function is not reference.screened_head]
NATIVE = supported_isas()
BUILDS = [*NATIVE, "triton"]
CHIPS = ("sm_75", "sm_90", "gfx1100")  # the others' tilings differ from these only in their warps
PAIRS = [(build, op) for build in BUILDS for op in OPS]


def variants(build, op, arguments):
    """A native kernel, or a Triton kernel in each configuration that tuning could select on any chip."""
    if build != "triton":
        return [native_kernels(build).by_op[op].run]
    pytest.importorskip("triton")
    from accelerate_awq.custom_ops.triton.families import FAMILIES

    here = chip_of(torch.device(TRITON_DEVICE))
    chips = [here] if TRITON_DEVICE != "cpu" else [replace(TARGETS[name], processors=4) for name in CHIPS]
    configs = dict.fromkeys(config for chip in chips for config in FAMILIES[op].candidates(arguments, chip))
    return [bounds_checked(lambda *args, config=config: FAMILIES[op].run(config, here, args)) for config in configs]


def kernel(build, op):
    return lambda *arguments: variants(build, op, arguments)[0](*arguments)


def place(build):
    return (TRITON_DEVICE, "rows") if build == "triton" else ("cpu", "panels")


def exact(op, arguments):
    """The reference's results in float32 with no kernel inside it, and its arguments afterwards."""
    wide = map_tensors(lambda t: t.to("cpu", torch.float32 if t.is_floating_point() else t.dtype, copy=True), arguments)
    with registered(Device("references", claims=lambda _: True)):
        return getattr(reference, op)(*wide), wide


def on_cpu(structure):
    return map_tensors(torch.Tensor.cpu, structure)


@pytest.mark.parametrize(("build", "op"), PAIRS)
@given(data=st.data())
def test_kernel_matches_reference(build, op, data):
    limits = {"most_rows": 80, "most_outputs": 70} if build == "triton" else {"dense": True}
    arguments = map_tensors(among_nans, data.draw(cases(op, *place(build), **limits)))
    expected = exact(op, arguments)
    results = data.draw(st.sampled_from(variants(build, op, arguments)))(*arguments)
    assert difference(on_cpu((results, arguments)), expected, arguments[0].dtype) is None
    assert all(result.dtype == arguments[0].dtype and result.is_contiguous() for result in tensors_in(results))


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


@pytest.mark.parametrize("isa", NATIVE)
def test_attention_reads_no_hidden_slot(isa):
    arguments = Samples("cpu", torch.float32, "panels").decode_attention(2, Heads(4, 2, 64, 64), 1024, 600)
    expected = kernel(isa, "decode_attention")(*arguments)
    for buffer in arguments[1:3]:
        buffer.masked_fill_(~arguments[3].mT, torch.nan)
    assert torch.equal(kernel(isa, "decode_attention")(*arguments), expected)


@pytest.mark.parametrize("op", OPS)
def test_native_results_do_not_depend_on_the_thread_count(op):
    arguments, threads = example(op, "cpu", "panels"), torch.get_num_threads()
    results = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(tensors_in(kernel(NATIVE[0], op)(*arguments)))
    assert all(map(torch.equal, results[0], results[1]))


def test_a_position_outside_the_cache_is_refused():
    arguments = example("rotary_attention", "cpu", "panels")
    arguments[12].fill_(40)
    with pytest.raises(RuntimeError, match="outside the 40 slots"):
        ops.rotary_attention(*arguments)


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
    assert errors[1] == errors[0] if rows < 8 else errors[0] < errors[1] < 0.1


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
        reference.expert_matmul,
    ):
        assert difference(run(x, chosen, *stacks, layout, group, outputs), expected, x.dtype) is None
