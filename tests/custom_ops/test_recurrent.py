"""The ops that carry a state: their references against transformers, and each kernel against its reference."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from accelerate_awq.custom_ops import reference
from accelerate_awq.custom_ops.arguments import Call
from accelerate_awq.custom_ops.chips import chip_of
from accelerate_awq.custom_ops.cpu.build import supported_isas
from accelerate_awq.custom_ops.devices.cpu import native_kernels
from accelerate_awq.custom_ops.samples import Heads, Samples, difference, map_tensors
from support.devices import TRITON_DEVICE, bounds_checked
from support.op_cases import DTYPES, among_nans, example

OPS = ["causal_conv", "gated_delta_rule"]
BUILDS = [*supported_isas(), "triton"]


def kernel(build, op):
    if build != "triton":
        return native_kernels(build).by_op[op].run
    pytest.importorskip("triton")
    from accelerate_awq.custom_ops.triton.recurrent import Convolutions, DeltaRules

    family = (Convolutions if op == "causal_conv" else DeltaRules)(op)

    def run(*arguments):
        family.validate(arguments)
        return family.run("default", chip_of(torch.device(TRITON_DEVICE)), arguments)

    return bounds_checked(run)


def device_of(build):
    return TRITON_DEVICE if build == "triton" else "cpu"


@st.composite
def cases(draw, op, device):
    samples = Samples(device, draw(st.sampled_from(DTYPES)), "rows", seed=draw(st.integers(0, 1000)))
    query_lens = draw(st.lists(st.integers(0, 7), min_size=1, max_size=3))
    query_lens = query_lens if sum(query_lens) > len(query_lens) else [1] * len(query_lens)
    if op == "causal_conv":
        channels = draw(st.sampled_from([1, 40, 256, 300]))
        return samples.causal_conv(query_lens, channels, draw(st.integers(1, 5)), draw(st.booleans()))
    keys, value_dim = draw(st.integers(1, 2)), draw(st.sampled_from([3, 32, 70, 150]))
    heads = Heads(keys * draw(st.integers(1, 2)), keys, draw(st.sampled_from([5, 16, 40])), 0)
    decays = draw(st.tuples(st.booleans(), st.booleans()))
    return samples.gated_delta_rule(query_lens, heads, value_dim, draw(st.booleans()), decays)


def sequences(call):
    """For each: its tokens, the state that it starts from, and the slot that it writes."""
    starts = call.query_start_loc.tolist()
    return [
        (slice(start, stop), call.states[source] * (source > 0), target)
        for start, stop, (source, target) in zip(starts, starts[1:], call.state_indices.tolist(), strict=False)
    ]


@pytest.mark.parametrize("query_lens", [[1, 1], [2, 9, 1]], ids=str)
def test_the_reference_of_the_convolution_is_torch_s(query_lens):
    call = Call("causal_conv", Samples("cpu", torch.float32, "rows").causal_conv(query_lens, 6, 4))
    parts, result = sequences(call), reference.causal_conv(*call.args)
    for tokens, state, target in parts:
        inputs = torch.cat((state, call.x[tokens]))
        expected = F.silu(F.conv1d(inputs[1:].T, call.weight[:, None], call.bias, groups=6)).T
        torch.testing.assert_close(result[tokens], expected)
        assert torch.equal(call.states[target], inputs[-4:])


@pytest.mark.parametrize("query_lens", [[1, 1], [2, 9, 1]], ids=str)
def test_the_reference_of_the_delta_rule_is_transformers(query_lens):
    arguments = Samples("cpu", torch.float32, "rows").gated_delta_rule(query_lens, Heads(4, 2, 8, 0), 6)
    call = Call("gated_delta_rule", arguments)
    parts, result = sequences(call), reference.gated_delta_rule(*arguments)
    inputs = (*(x.repeat_interleave(2, 1) for x in (call.query, call.key)), call.value, call.log_decay[..., 0, 0])
    for tokens, state, target in parts:
        expected, last = torch_chunk_gated_delta_rule(
            *(x[None, tokens] for x in (*inputs, call.beta)),
            initial_state=state.view(1, 4, 8, 6),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        torch.testing.assert_close((result[tokens], call.states[target]), (expected[0], last.flatten()))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("build", BUILDS)
@settings(max_examples=20)
@given(data=st.data())
def test_a_kernel_matches_its_reference_and_can_run_twice(build, op, data):
    arguments = map_tensors(among_nans, data.draw(cases(op, device_of(build))))
    wide = map_tensors(lambda x: x.to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True), arguments)
    expected = getattr(reference, op)(*wide)
    result, again = (kernel(build, op)(*arguments) for _ in range(2))
    assert difference(map_tensors(torch.Tensor.cpu, (result, arguments)), (expected, wide), arguments[0].dtype) is None
    assert torch.equal(result, again)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("build", [BUILDS[0], "triton"])
def test_a_kernel_refuses_states_of_another_size(build, op):
    call = Call(op, example(op, device_of(build), "rows"))
    with pytest.raises(RuntimeError, match="states has the shape"):
        kernel(build, op)(*call.replace(states=call.states[:, 1:].contiguous()))


@pytest.mark.parametrize("op", OPS)
def test_a_native_kernel_refuses_a_slot_that_is_not_there(op):
    call = Call(op, example(op, "cpu", "rows"))
    with pytest.raises(RuntimeError, match="there is no slot"):
        kernel(BUILDS[0], op)(*call.replace(state_indices=call.state_indices + 4))
