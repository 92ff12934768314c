import pytest
import torch
from torch._subclasses import FakeTensorMode

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.devices import Device, Kernel, Kernels
from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Heads, Samples
from accelerate_awq.custom_ops.runtime.tensor_trees import map_tensors, tensors_in
from support.devices import registered
from support.op_cases import example
from support.processes import run_python


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", ["panels", "rows"])  # the native kernels, and the references
def test_opcheck(op, layout):
    with registered(Device("references", claims=lambda _: layout == "rows")):
        results = torch.library.opcheck(getattr(ops, op), example(op, "cpu", layout))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", [op.name for op in OPS.values() if op.gradient])
def test_gradients_match_those_of_the_reference(op):
    arguments = example(op, "cpu", "panels")
    inputs = [tensor.requires_grad_() for tensor in arguments[: 2 if op == "rotary" else 1]]
    torch.library.opcheck(getattr(ops, op), arguments)
    gradients = []
    for function in (getattr(ops, op), OPS[op].reference):
        loss = sum(result.sin().sum() for result in tensors_in(function(*arguments)))
        gradients.append(torch.autograd.grad(loss, inputs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("op", ["norm_linears", "norm_gated", "linear_residual"])
def test_a_fused_reference_uses_the_matmul_kernel_with_and_without_autograd(op):
    calls, arguments = [], example(op, "cpu", "rows")
    kernel = Kernel(lambda *args: calls.append(args) or OPS["awq_matmul"].reference(*args))
    with registered(Device("matmul", lambda _: True, load_kernels=lambda: Kernels("matmul", {"awq_matmul": kernel}))):
        with torch.no_grad():
            plain = tensors_in(OPS[op].reference(*arguments))
        count = len(calls)
        arguments[0].requires_grad_()
        recorded = tensors_in(OPS[op].reference(*arguments))
    assert len(calls) == 2 * count > 0
    torch.testing.assert_close(plain, recorded, atol=0, rtol=0)
    assert torch.autograd.grad(recorded[0].sum(), arguments[0])[0].any()


@pytest.mark.parametrize("op", [*OPS, "soft-capped attention"])
def test_references_read_no_value_on_the_host(op):
    """Fake tensors have no values, so a host read or a shape that depends on values raises."""
    if op in OPS:
        arguments = example(op, "cpu", "rows")
    else:
        op = "paged_attention"
        arguments = Samples("cpu", torch.float32, "rows").paged_attention([1, 1], [9, 3], Heads(4, 2, 8, 8), 2.0)
    with FakeTensorMode():
        fakes = map_tensors(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), arguments)
        promised, made = (tensors_in(function(*fakes)) for function in (getattr(ops, op), OPS[op].reference))
        with pytest.raises(Exception, match=r"(?i)data.?dependent|meta|local_scalar"):
            fakes[0].sum().item()
    assert [(t.shape, t.dtype) for t in promised] == [(t.shape, t.dtype) for t in made]


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.row_wise], ids=lambda op: op.name)
def test_a_row_wise_op_can_be_given_some_of_its_rows(op):
    call = OpCall(op.name, example(op.name, "cpu", "rows"))
    last_rows = {name: map_tensors(lambda x: x[1:], getattr(call, name)) for name in op.row_wise}
    expected = [result[1:] for result in tensors_in(op.reference(*call.args))]
    torch.testing.assert_close(tensors_in(op.reference(*call.replace(**last_rows))), expected)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_reference_changes_the_arguments_that_it_declares_and_no_other(op):
    before, after = (OpCall(op.name, example(op.name, "cpu", "rows")) for _ in range(2))
    op.reference(*after.args)
    changed = set()
    for name in op.parameters:
        if not all(map(torch.equal, tensors_in(getattr(before, name)), tensors_in(getattr(after, name)))):
            changed.add(name)
    assert changed == set(op.mutates)


def test_an_op_runs_on_the_native_kernel_though_no_device_was_imported():
    code = (
        "from accelerate_awq.custom_ops.ops import OPS, samples; import torch; op = OPS['rms_norm'];"
        "print(op.choose_body(op.example_inputs(samples.Samples('cpu', torch.float32, 'panels'))))"
    )
    assert run_python("-c", code).stdout.strip() == str(CPU.kernels.by_op["rms_norm"].run)


@pytest.mark.parametrize("local", [{}, {"sliding_window": 5}, {"chunk_size": 8}], ids=str)
@pytest.mark.parametrize("query_lens", [[12], [1, 12, 3]], ids=str)
def test_the_reference_of_paged_attention_is_plain_attention(query_lens, local):
    samples, seq_lens = Samples("cpu", torch.float32, "rows"), [30, 12, 19][: len(query_lens)]
    arguments = samples.paged_attention(query_lens, seq_lens, Heads(4, 2, 8, 0), 2.0, sinks=True, **local)
    call, result = OpCall("paged_attention", arguments), OPS["paged_attention"].reference(*arguments)
    places = [(seq, position) for seq, n in enumerate(seq_lens) for position in range(n - query_lens[seq], n)]
    for token, (seq, position) in enumerate(places):
        first = max(position - 4, 0) if call.sliding_window else position // 8 * 8 if call.chunk_size else 0
        keys, values = (
            cache[:, call.block_table[seq].long()].flatten(1, 2)[:, first : position + 1].repeat_interleave(2, 0)
            for cache in (call.key_cache, call.value_cache)
        )
        assert torch.equal(keys[::2, -1].flatten(), call.key[token, 0])
        scores = torch.einsum("hd,hsd->hs", call.query[token].view(4, 8), keys) * call.scale
        weights = ((scores / 2).tanh() * 2).exp()
        weights /= weights.sum(1, keepdim=True) + call.sinks.exp()[:, None]
        torch.testing.assert_close(result[token].view(4, 8), torch.einsum("hs,hsd->hd", weights, values))
