"""Native kernels that run in one call give what they give when Python calls each."""

import pytest
import torch

from accelerate_awq import accelerate_awq, explain
from accelerate_awq.custom_ops import caches, ops
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.passes import chains
from accelerate_awq.passes.angles import fuse_angles
from support.families import tiny_of
from support.models import STEP_GRAPHS, assert_same_generation, last_request, prompt, tiny, twin_of

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture
def calls(monkeypatch):
    """The source of each chain that has run."""
    sources, compiled = [], chains._compiled
    monkeypatch.setattr(chains, "_compiled", lambda source: sources.append(source) or compiled(source))
    return sources


def norms(x, gain, eps=1e-6, count=3):
    for _ in range(count):
        x = ops.rms_norm(x, gain, eps, 0, None)
    return x


def assert_same(function, *arguments):
    with torch.no_grad():
        actual = torch.compile(function, backend="awq", fullgraph=True)(*arguments)
        torch.testing.assert_close(actual, function(*arguments), atol=0, rtol=0)


def test_all_layers_of_a_step_are_one_call(qwen, calls):
    assert qwen.continues(qwen.model)
    calls.clear()
    assert qwen.continues(qwen.model)
    assert [source.count("torch.ops.") for source in calls] == [10] * (1 + last_request(qwen.model).compiled)
    assert "called directly, with 10 kernels in chains" in explain(qwen.model)


def test_results_from_the_middle_reach_their_users(calls):
    def function(x, gain, angles):
        first = norms(x, gain, count=1)
        query, key = ops.rotary(first, x, angles, angles)
        last = norms(query, gain)
        return norms(last.sin() + key, gain), first, last

    assert_same(function, torch.randn(1, 2, 3, 8), torch.randn(8), torch.randn(1, 3, 8))
    assert [source.count("torch.ops.") for source in calls] == [5, 3]


def test_chains_that_are_alike_are_compiled_once(calls):
    assert_same(lambda x, gain: norms(norms(x.sin(), gain).sin(), gain), torch.randn(2, 8), torch.randn(8))
    assert (len(calls), len(set(calls))) == (2, 1)


def test_a_number_that_has_no_literal_is_left_to_python(calls):
    assert_same(lambda x, gain: norms(x, gain, eps=torch.inf), torch.randn(2, 8), torch.randn(8))
    assert not calls


def test_without_torchscript_python_calls_each_kernel(calls, monkeypatch, tmp_path):
    assert device_for(torch.device("cpu")).kernels.by_op  # built now, so that they stay where they are
    monkeypatch.setattr(caches, "cache_folder", lambda: tmp_path)
    monkeypatch.delattr(torch.jit, "CompilationUnit")
    model = accelerate_awq(tiny("llama"))
    assert_same_generation(model, twin_of(model), prompt(9))
    assert "one graph, called directly;" in explain(model)
    assert not calls


@pytest.mark.skipif(STEP_GRAPHS > 1, reason="this transformers computes the angles with a matmul")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_angles_are_those_of_the_model_s_rotary(dtype):
    def backend(graph, _):
        fuse_angles(graph.graph, CPU.kernels.rotary_angles)
        assert [node.target for node in graph.graph.nodes].count(CPU.kernels.rotary_angles) == 1
        graph.recompile()
        return graph

    rotary = tiny_of("llama with yarn").model.rotary_emb
    arguments = torch.zeros(1, dtype=dtype), torch.tensor([[0], [1], [977], [131_071]])
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(rotary, backend=backend)(*arguments), rotary(*arguments))


def test_a_step_converts_its_weights_once_and_selects_rows_before_its_last_matmuls(qwen, monkeypatch):
    calls, compiled = [], chains._compiled

    def spy(source):
        return lambda *lists: calls.append((source, *lists)) or compiled(source)(*lists)

    assert qwen.continues(qwen.model)
    monkeypatch.setattr(chains, "_compiled", spy)
    assert qwen.continues(qwen.model)
    (source, given, computed), (_, given_next, _) = calls[-2:]
    assert given is given_next
    assert not isinstance(given, list)
    assert len(computed) <= 3 < len(given)
    assert source.partition("index_select")[2].count("torch.ops.") == 3
