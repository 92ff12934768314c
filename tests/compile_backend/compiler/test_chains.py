"""Native kernels that run in one call give what they give when Python calls each."""

from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from accelerate_awq import explain
from accelerate_awq.compiler.passes import chains
from accelerate_awq.compiler.passes.angles import fuse_angles
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.devices.cpu import CPU
from support.families import tiny_of
from support.models import STEP_GRAPHS, last_request

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def chains_run_by(function, *arguments):
    """For each chain that runs, the names of the ops that it calls, as the profiler sees them."""
    with torch.autograd.profiler.profile() as profile:
        function(*arguments)
    events = [event for event in profile.function_events if event.name.endswith("::run_chain")]
    return [[child.name for child in event.cpu_children] for event in events]


def num_kernels(names):
    return sum(not name.startswith("aten::") for name in names)


def norms(x, gain, eps=1e-6, count=3):
    for _ in range(count):
        x = ops.rms_norm(x, gain, eps, 0, None)
    return x


def checked_chains(function, *arguments):
    """The number of kernels in each chain of `function`, which must give the same bits when it is compiled."""
    compiled = torch.compile(function, backend="awq", fullgraph=True, dynamic=False)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*arguments), function(*arguments), atol=0, rtol=0)
        return list(map(num_kernels, chains_run_by(compiled, *arguments)))


def test_all_layers_of_a_step_are_one_call_that_selects_rows_before_its_last_matmuls(qwen):
    assert qwen.continues(qwen.model)
    steps = chains_run_by(qwen.continues, qwen.model)
    assert list(map(num_kernels, steps)) == [10] * (1 + last_request(qwen.model).compiled)
    assert "called directly, with 10 kernels in chains" in explain(qwen.model)
    assert num_kernels(steps[-1][steps[-1].index("aten::index_select") :]) == 3


def test_results_from_the_middle_reach_their_users():
    def function(x, gain, angles):
        first = norms(x, gain, count=1)
        query, key = ops.rotary(first, x, angles, angles)
        last = norms(query, gain)
        return norms(last.sin() + key, gain), first, last

    assert checked_chains(function, torch.randn(1, 2, 3, 8), torch.randn(8), torch.randn(1, 3, 8)) == [5, 3]


def test_chains_that_are_alike_are_compiled_once():
    def function(x, gain):
        return norms(norms(x.sin(), gain).sin(), gain)

    chains._parsed.cache_clear()
    assert checked_chains(function, torch.randn(2, 8), torch.randn(8)) == [3, 3]
    assert chains._parsed.cache_info().misses == 1


@pytest.mark.parametrize("eps", [1, 1e-300, torch.inf])
def test_any_number_reaches_its_kernel(eps):
    assert checked_chains(lambda x, gain: norms(x, gain, eps), torch.randn(2, 8), torch.randn(8)) == [3]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1", "ends before its return"),
        ("1 return [ v1 ]", "range"),
        ("1 return [ x ]", "unknown argument"),
        ("1 aten::nothing return [ ]", "Could not find schema"),
        ("2 return [ v0 ]", "takes 2 tensors"),
        ("1 aten::index_select v0 i5 v0 return [ v1 ]", "Dimension out of range"),
    ],
)
def test_a_wrong_program_is_an_error_and_no_crash(source, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        chains.run_chain(CPU.kernels.by_op["rotary"].run.namespace, source, [torch.zeros(1, dtype=torch.long)], [])


def test_held_tensors_end_with_their_holder():
    held = chains.HeldTensors([torch.ones(1)])
    storage = StorageWeakRef(held.tensors[0].untyped_storage())
    assert chains.run_chain(CPU.kernels.by_op["rotary"].run.namespace, "1 return [ v0 ]", held, []) == [1]
    held.tensors.clear()
    assert not storage.expired()
    del held
    assert storage.expired()


@pytest.mark.skipif(STEP_GRAPHS > 1, reason="this transformers computes the angles with a matmul")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_angles_are_those_of_the_model_s_rotary(dtype):
    def backend(graph, _):
        fuse_angles(graph.graph)
        assert [node.target for node in graph.graph.nodes].count(ops.rotary_angles) == 1
        graph.recompile()
        return graph

    rotary = tiny_of("llama with yarn").model.rotary_emb
    arguments = torch.zeros(1, dtype=dtype), torch.tensor([[0], [1], [977], [131_071]])
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(rotary, backend=backend)(*arguments), rotary(*arguments))


def test_a_step_hands_over_its_weights_once(qwen, monkeypatch):
    calls, parsed = [], chains._parsed

    def spy(library, source):
        native, program = parsed(library, source)
        run = SimpleNamespace(default=lambda *args: calls.append(args) or native.run_chain(*args))
        return SimpleNamespace(run_chain=run, hold_tensors=native.hold_tensors), program

    assert qwen.continues(qwen.model)
    monkeypatch.setattr(chains, "_parsed", spy)
    assert qwen.continues(qwen.model)
    (_, held, computed), (_, held_next, _) = calls[-2:]
    assert held is held_next is not None
    assert len(computed) <= 3
