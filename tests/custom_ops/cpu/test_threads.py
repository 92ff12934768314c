"""Kernels on their own pool: the same bits as on one thread, no CPU when idle, and no harm from forks or threads."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from accelerate_awq import explain
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.devices.cpu import CPU, native_kernels
from accelerate_awq.custom_ops.ops.samples import Samples
from support.devices import registered
from support.models import CHECKPOINTS, GREEDY, prompt
from support.processes import run_python


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def case(op, *sizes):
    samples = Samples(torch.device("cpu"), torch.float16, "panels")
    arguments = ops.OPS[op].make_inputs(samples, *sizes)
    return lambda: ops.dispatch(op, *arguments)


@pytest.mark.parametrize("op", ["awq_matmul", "expert_matmul", "expert_gated"])
@pytest.mark.parametrize("rows", [1, 6, 100])
def test_any_number_of_threads_in_any_order_gives_the_bits_of_one(threads, op, rows):
    call = case(op, rows, 256, 1152, 64)
    threads(1)
    expected = call()
    for count in (2, 16, 3):
        threads(count)
        assert torch.equal(call(), expected)
        with CPU.kernels.own_threads():
            assert torch.get_num_threads() == 1
            assert all(torch.equal(call(), expected) for _ in range(50))
        assert torch.get_num_threads() == count


def test_python_threads_may_want_the_pool_at_once(threads):
    call = case("awq_matmul", 3, 256, 1152, 64)
    expected = call()

    def work(_):
        threads(3)
        with CPU.kernels.own_threads():
            return all(torch.equal(call(), expected) for _ in range(500))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_one_set_of_threads_lives_at_a_time_sleeps_when_idle_and_comes_back_after_a_fork():
    code = """
import os, time, torch
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.cpu.threads import release_team_before_forks
from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.custom_ops.ops.samples import Samples

def new_threads():
    time.sleep(0.5)
    return set(os.listdir("/proc/self/task")) - first

def multiply():
    with CPU.kernels.own_threads():
        return ops.dispatch("awq_matmul", *arguments)

def switches(thread):
    return [line for line in open(f"/proc/self/task/{thread}/status") if line.startswith(("State", "voluntary"))]

torch.set_num_threads(1)
arguments = ops.OPS["awq_matmul"].make_inputs(Samples(torch.device("cpu"), torch.float16, "panels"), 1, 256, 1152, 64)
expected = multiply()
release_team_before_forks()
torch.set_num_threads(4)
first = set(os.listdir("/proc/self/task"))
torch.ones(1 << 20).sum()
team = new_threads()
multiply()
pool = new_threads()
assert len(team) == len(pool) == 3 and team.isdisjoint(pool)
asleep = list(map(switches, pool))
new_threads()
assert list(map(switches, pool)) == asleep and all("sleeping" in state for state, _ in asleep)
if os.fork() == 0:
    first = set(os.listdir("/proc/self/task"))
    os._exit(not (torch.equal(multiply(), expected) and len(new_threads()) == 3))
assert os.wait()[1] == 0
"""
    run_python("-c", code)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_while_quantising_openmp_has_more_threads_than_cpus_and_afterwards_its_own_team():
    code = """
import os, time, torch
from accelerate_awq.custom_ops.cpu.threads import sleeping_waits

count = lambda: len(os.listdir("/proc/self/task"))
torch.set_num_threads(2)
others = count() - 1
torch.ones(1 << 20).sum()
with sleeping_waits():
    assert count() - others - 1 > len(os.sched_getaffinity(0))  # libgomp counts only one of the teams' owners
    assert torch.get_num_threads() == 2
time.sleep(0.2)
assert count() - others == 2
"""
    run_python("-c", code)


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_so_it_has_while_a_checkpoint_is_repacked():
    code = f"""
import threading, torch, accelerate_awq
from accelerate_awq.custom_ops.cpu import threads
from accelerate_awq.model_patches.loading.stored import StoredLinear
from transformers import AutoModelForCausalLM

torch.set_num_threads(2)
events, start_team, repacked = [], threads._start_team, StoredLinear.repacked
threads._start_team = lambda size: events.append(threading.current_thread()) or start_team(size)
StoredLinear.repacked = lambda layer: events.append(events[0].is_alive()) or repacked(layer)
AutoModelForCausalLM.from_pretrained({str(CHECKPOINTS / "qwen2-gemm")!r})
assert set(events[1:]) == {{True}}
"""
    run_python("-c", code)


def test_small_steps_take_the_pool_and_a_processor_keeps_torchs_threads(qwen, threads, monkeypatch):
    entered, seen = [], set()

    def own_threads():
        entered.append(True)
        return kernels.own_threads()

    def processor(ids, scores):
        seen.add(torch.get_num_threads())
        return scores

    monkeypatch.setattr("accelerate_awq.engine.session.limit_threads", lambda: None)
    threads(2)
    kernels = native_kernels()
    with registered(replace(CPU, load_kernels=lambda: replace(kernels, own_threads=own_threads))):
        model = qwen.load(dtype=torch.float16, speculate=False, prefix_cache=False)
        assert "thread pool  ours, for steps with up to 16 rows of logits" in explain(model)
        entered.clear()
        model.generate(prompt(200), max_new_tokens=3, logits_processor=[processor])
        assert (len(entered), seen) == (3, {2})
        entered.clear()
        model.generate(prompt(1, 17), **GREEDY)
        assert not entered


def test_threads_that_openmp_binds_stay_torchs(qwen, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    with registered(replace(CPU, load_kernels=native_kernels)):
        assert "thread pool  torch's, because OpenMP binds threads" in explain(qwen.load())
