"""The capturer's use of `torch.cuda`, over stand-ins for its classes."""

import gc
import threading
from contextlib import contextmanager, nullcontext
from itertools import cycle
from types import SimpleNamespace
from unittest import mock
from weakref import WeakSet, ref

import pytest
import torch

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.runtime import graph_capture
from accelerate_awq.custom_ops.runtime.graph_capture import BrokenCapture, CudaGraphCapturer
from accelerate_awq.custom_ops.runtime.memory import free_bytes
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from support.processes import run_python

CARD = torch.device("cpu")


class Graph:
    def replay(self): ...
    def reset(self): ...


@pytest.fixture
def cuda(monkeypatch):
    """As torch's, it has 32 streams, and its `graph` stays on its stream if the capture has failed."""
    state = SimpleNamespace(streams=["the caller's"], capturing=False, is_invalid=False, reserved=0, graphs=[])
    pool = cycle(range(32))

    @contextmanager
    def stream(own):
        before = state.streams[:]
        state.streams.append(own)
        try:
            yield
        finally:
            state.streams[:] = before

    @contextmanager
    def graph(graph, pool, own, capture_error_mode):
        state.streams.append(own)
        state.graphs.append(ref(graph))
        state.capturing = True
        try:
            yield
        finally:
            state.capturing = False
            if state.is_invalid:
                raise torch.AcceleratorError("operation failed due to a previous error during capture")
        state.streams.pop()

    monkeypatch.setattr(graph_capture, "_capturers", WeakSet())
    monkeypatch.setattr(graph_capture, "_streams", {})
    stand_ins = {"graph": graph, "stream": stream, "device": nullcontext, "graph_pool_handle": object}
    stand_ins |= {"Stream": lambda _: next(pool), "CUDAGraph": Graph, "memory_reserved": lambda _: state.reserved}
    with mock.patch.multiple(torch.cuda, **stand_ins):
        yield state


def refuse():
    raise RuntimeError("operation not permitted")


def test_a_failed_capture_leaves_the_caller_on_its_own_stream(cuda):
    with pytest.raises(RuntimeError, match=r"not permitted$"):
        CudaGraphCapturer(CARD).capture(refuse)
    assert cuda.streams == ["the caller's"]


def test_an_invalidated_capture_names_its_cause_and_advises_a_restart(cuda):
    cuda.is_invalid = True
    with pytest.raises(BrokenCapture, match=r"operation not permitted\. Restart the process"):
        CudaGraphCapturer(CARD).capture(refuse)


def test_no_other_thread_tunes_or_records_during_a_capture(cuda):
    got = []

    def step():
        other = threading.Thread(target=lambda: got.append(graph_capture.exclusive.acquire(blocking=False)))
        other.start()
        other.join()

    CudaGraphCapturer(CARD).capture(step)
    assert got == [False]


def test_the_search_for_a_fault_keeps_captures_out_while_it_waits(monkeypatch):
    got = []

    def synchronize(device):
        other = threading.Thread(target=lambda: got.append(graph_capture.exclusive.acquire(blocking=False)))
        other.start()
        other.join()

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    raise_if_broken(torch.device("cuda:0"), "a step", "a cure")
    assert got == [False]


def test_garbage_is_not_collected_during_a_capture(cuda):
    ended_in_capture = []

    class DroppedModel:
        def __init__(self):
            self.generate = self

        def __del__(self):
            ended_in_capture.append(cuda.capturing)

    def step():
        DroppedModel()
        return [[] for _ in range(20 * gc.get_threshold()[0])]

    CudaGraphCapturer(CARD).capture(step)
    gc.collect()
    assert ended_in_capture == [False]


@pytest.mark.parametrize("was_enabled", [False, True])
def test_the_collector_is_left_as_it_was_also_after_a_failure(cuda, was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(RuntimeError, match="not permitted"):
            CudaGraphCapturer(CARD).capture(refuse)
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_the_capture_s_stream_has_multiplied_before_it(cuda, monkeypatch):
    seen, capturer = [], CudaGraphCapturer(CARD)
    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, lambda *_: seen.append((cuda.streams[-1], cuda.capturing)))
    capturer.capture(int)
    assert seen == [(capturer.stream, False)] * 2


def test_timings_reuse_one_stream_and_never_that_of_a_live_graph(cuda):
    used = []
    replay = CudaGraphCapturer(CARD).capture(lambda: used.append(cuda.streams[-1]))
    for _ in range(31):  # the next that torch hands out is the first again
        torch.cuda.Stream(CARD)
    for _ in range(40):
        CudaGraphCapturer(CARD).capture(lambda: used.append(cuda.streams[-1]))
    replay()
    of_the_model, *of_timings = used
    assert len(set(of_timings)) == 1
    assert of_the_model not in of_timings


def test_more_models_than_streams_still_record(cuda):
    capturers = [CudaGraphCapturer(CARD) for _ in range(34)]
    assert len({capturer.stream for capturer in capturers[:32]}) == 32
    capturers[-1].capture(int)
    assert len(cuda.graphs) == 1


def test_a_capturer_s_graphs_end_together(cuda):
    capturer = CudaGraphCapturer(CARD)
    replay = capturer.capture(int)
    capturer.capture(int)
    with pytest.raises(RuntimeError, match="not permitted"):
        capturer.capture(refuse)
    del capturer
    gc.collect()
    assert [graph() is not None for graph in cuda.graphs] == [True] * 3
    del replay
    assert [graph() for graph in cuda.graphs] == [None] * 3


def test_a_graph_s_scratch_memory_is_not_counted_as_free(cuda, monkeypatch):
    card = torch.device("cuda:0")
    monkeypatch.setattr(graph_capture, "_make_blas_handles", id)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000 - cuda.reserved, 1000))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100)
    cuda.reserved = 150
    replay = CudaGraphCapturer(card).capture(lambda: setattr(cuda, "reserved", 450))
    assert free_bytes(card) == 600
    del replay
    assert free_bytes(card) == 900


@pytest.mark.parametrize(
    ("hip", "backend", "waits"), [("7.0", "cpu:gloo,cuda:nccl", 1), ("7.0", "gloo", 0), (None, "nccl", 0)]
)
def test_on_rocm_the_watchdog_is_done_before_a_capture(cuda, monkeypatch, hip, backend, waits):
    seen = []
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(graph_capture, "dist", mock.Mock(get_backend=lambda: backend))
    monkeypatch.setattr(torch_compat, "wait_for_collectives", lambda: seen.append(len(cuda.graphs)))
    CudaGraphCapturer(CARD).capture(int)
    assert seen == [0] * waits


def test_torch_still_has_a_way_to_wait_for_its_watchdog():
    group = mock.create_autospec(torch.distributed.ProcessGroup, instance=True)
    with mock.patch.object(torch.distributed, "group", SimpleNamespace(WORLD=group)):
        torch_compat.wait_for_collectives()
    assert len(group.mock_calls) == 1


@pytest.mark.parametrize("ending", ["", "release_graphs(); ranks.dist.destroy_process_group(); os._exit(0)"])
def test_graphs_are_released_before_the_process_group_is_destroyed(ending):
    script = """
import os
from unittest import mock
import torch
from accelerate_awq import release_graphs
from accelerate_awq.custom_ops.runtime.graph_capture import CudaGraphCapturer
from accelerate_awq.model_patches.parallel import ranks

class Graph:
    def replay(self): ...
    def reset(self): print("released")

vars(torch.cuda).update(dict.fromkeys(("graph_pool_handle", "Stream", "graph", "stream", "device"), mock.MagicMock()))
torch.cuda.memory_reserved = lambda _: 0
torch.cuda.CUDAGraph, ranks.dist = Graph, mock.Mock(destroy_process_group=lambda: print("destroyed"))
ranks.dist.is_initialized.side_effect = [False, True]
CudaGraphCapturer("of an earlier model")
ranks.join(torch.device("cpu"))
replay = CudaGraphCapturer("cpu").capture(int)
"""
    assert run_python("-uc", script + ending, RANK=0).stdout.split() == ["released", "destroyed"]
