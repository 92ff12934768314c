"""`torch.compile` on a plain forward, with our backend by name and with the default one."""

from collections import Counter

import pytest
import torch

from support.models import Sample

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def run_counting(model, input_ids):
    """Logits, and how often each of our ops was called from outside the others."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits = model(input_ids).logits

    def enclosing(event):
        if event is None:
            return 0
        is_ours = event.name.startswith("accelerate_awq") and not event.name.endswith("run_chain")
        return is_ours + enclosing(event.cpu_parent)

    ours = [event for event in profile.events() if enclosing(event) == 1 and not enclosing(event.cpu_parent)]
    return logits, Counter(event.name.partition("::")[2] for event in ours)


@pytest.mark.parametrize("name", ["qwen2-gemm", "qwen3-compressed-asym"])
def test_the_backend_by_name_runs_the_rotary_op_in_every_layer(name):
    sample = Sample(name)
    compiled = torch.compile(sample.model, backend="awq", mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for length in (24, 7, 11):  # from the second on, the length is symbolic
            compiled(sample.input_ids[:, :length])
            logits, calls = run_counting(compiled, sample.input_ids[:, :length])
            assert (logits - sample.logits[:, :length]).abs().max() < 0.002
            assert (calls["rotary"], calls["norm_gated"], calls["linear_residual"], calls["awq_matmul"]) == (2, 2, 4, 0)


def test_with_gradients_only_the_ops_that_have_one_are_used(qwen):
    model = qwen.load()
    compiled = torch.compile(model, backend="awq", fullgraph=True)
    compiled(qwen.input_ids)
    logits, calls = run_counting(compiled, qwen.input_ids)
    assert calls == {"rotary": 2, "awq_matmul": 14}
    actual = torch.autograd.grad(logits.square().mean(), model.model.layers[0].input_layernorm.weight)
    twin = qwen.twin
    expected = torch.autograd.grad(
        twin(qwen.input_ids).logits.square().mean(), twin.model.layers[0].input_layernorm.weight
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


def test_plain_torch_compile_needs_no_graph_break(qwen):
    with torch.no_grad():
        logits = torch.compile(qwen.model, fullgraph=True)(qwen.input_ids).logits
    assert (logits - qwen.logits).abs().max() < 0.002


def test_the_fused_step_is_right_through_inductor_too(qwen):
    assert qwen.continues(qwen.load(mode="max-autotune-no-cudagraphs"))
