"""The ops that carry a state: their references against transformers, and each kernel against its reference."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from accelerate_awq.custom_ops.cpu.build import supported_isas
from accelerate_awq.custom_ops.devices.cpu import native_kernels
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Heads, Samples
from accelerate_awq.custom_ops.runtime.chips import chip_of
from accelerate_awq.custom_ops.runtime.tensor_trees import difference, map_tensors
from support.devices import TRITON_DEVICE, bounds_checked
from support.op_cases import DTYPES, among_nans, example

RECURRENT_OPS = ["causal_conv", "gated_delta_rule"]
BUILDS = [*supported_isas(), "triton"]


def kernel(build, op):
    if build != "triton":
        return native_kernels(build).by_op[op].run
    pytest.importorskip("triton")
    from accelerate_awq.custom_ops.triton.recurrent import Convolutions, DeltaRules

    tunable = (Convolutions if op == "causal_conv" else DeltaRules)(op)

    def run(*arguments):
        tunable.validate(arguments)
        return tunable.run("default", chip_of(torch.device(TRITON_DEVICE)), arguments)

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


def prefixes(call):
    """For each token: its sequence up to it, the state that the sequence starts from, and the slot that it writes."""
    starts = call.query_start_loc.tolist()
    return [
        (slice(start, token + 1), call.states[source] * (source > 0), int(call.write_slots[token]))
        for start, stop, source in zip(starts, starts[1:], call.read_slots.tolist(), strict=False)
        for token in range(start, stop)
    ]


@pytest.mark.parametrize("query_lens", [[1, 1], [2, 9, 1]], ids=str)
def test_the_reference_of_the_convolution_is_torch_s(query_lens):
    call = OpCall("causal_conv", Samples("cpu", torch.float32, "rows").causal_conv(query_lens, 6, 4))
    parts, result = prefixes(call), OPS["causal_conv"].reference(*call.args)
    for tokens, state, target in parts:
        inputs = torch.cat((state, call.x[tokens]))
        expected = F.silu(F.conv1d(inputs[1:].T, call.weight[:, None], call.bias, groups=6)).T
        torch.testing.assert_close(result[tokens], expected)
        if target:
            assert torch.equal(call.states[target], inputs[-4:])


@pytest.mark.parametrize("query_lens", [[1, 1], [2, 9, 1]], ids=str)
def test_the_reference_of_the_delta_rule_is_transformers(query_lens):
    arguments = Samples("cpu", torch.float32, "rows").gated_delta_rule(query_lens, Heads(4, 2, 8, 0), 6)
    call = OpCall("gated_delta_rule", arguments)
    parts, result = prefixes(call), OPS["gated_delta_rule"].reference(*arguments)
    inputs = (*(x.repeat_interleave(2, 1) for x in (call.query, call.key)), call.value, call.log_decay[..., 0, 0])
    for tokens, state, target in parts:
        expected, last = torch_chunk_gated_delta_rule(
            *(x[None, tokens] for x in (*inputs, call.beta)),
            initial_state=state.view(1, 4, 8, 6),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        torch.testing.assert_close(result[tokens], expected[0])
        if target:
            torch.testing.assert_close(call.states[target], last.flatten())


@pytest.mark.parametrize("op", RECURRENT_OPS)
@pytest.mark.parametrize("build", BUILDS)
@settings(max_examples=20)
@given(data=st.data())
def test_a_kernel_matches_its_reference_and_can_run_twice(build, op, data):
    arguments = map_tensors(among_nans, data.draw(cases(op, device_of(build))))
    wide = map_tensors(lambda x: x.to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True), arguments)
    expected = OPS[op].reference(*wide)
    result, again = (kernel(build, op)(*arguments) for _ in range(2))
    assert difference(map_tensors(torch.Tensor.cpu, (result, arguments)), (expected, wide), arguments[0].dtype) is None
    assert torch.equal(result, again)


@pytest.mark.parametrize("op", RECURRENT_OPS)
@pytest.mark.parametrize("build", [BUILDS[0], "triton"])
def test_a_kernel_refuses_states_of_another_size(build, op):
    call = OpCall(op, example(op, device_of(build), "rows"))
    with pytest.raises(RuntimeError, match="states has the shape"):
        kernel(build, op)(*call.replace(states=call.states[:, 1:].contiguous()))


@pytest.mark.parametrize("op", RECURRENT_OPS)
@pytest.mark.parametrize("build", BUILDS)
def test_a_stored_state_has_the_same_bits_however_the_tokens_are_split(build, op):
    device = device_of(build)
    samples = Samples(device, torch.float32, "rows")
    sizes = (40, 4) if op == "causal_conv" else (Heads(2, 1, 16, 0), 24)
    call = OpCall(op, getattr(samples, op)([7], *sizes))
    packed = ("x",) if op == "causal_conv" else ("query", "key", "value", "log_decay", "beta")

    def run(cuts):
        """Slot `n` gets the state after `n` tokens."""
        states, outputs = call.states.new_zeros(8, *call.states.shape[1:]), []
        for start, stop in pairwise(cuts):
            lists = {
                "read_slots": [start],
                "write_slots": range(start + 1, stop + 1),
                "query_start_loc": [0, stop - start],
            }
            indices = {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in lists.items()}
            inputs = {name: getattr(call, name)[start:stop] for name in packed}
            outputs.append(kernel(build, op)(*call.replace(states=states, **indices, **inputs)))
        return torch.cat(outputs), states

    torch.testing.assert_close(run([0, 1, 3, 7]), run([0, 7]), rtol=0, atol=0)


@pytest.mark.parametrize("op", RECURRENT_OPS)
@pytest.mark.parametrize("slots", ["read_slots", "write_slots"])
def test_a_native_kernel_refuses_a_slot_that_is_not_there(op, slots):
    call = OpCall(op, example(op, "cpu", "rows"))
    with pytest.raises(RuntimeError, match="there is no slot"):
        kernel(BUILDS[0], op)(*call.replace(**{slots: getattr(call, slots) + len(call.states)}))
