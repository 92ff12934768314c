"""The recorder's use of `torch.cuda`, over stand-ins for its classes."""

import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from accelerate_awq.custom_ops import recording
from support.processes import run_python


@pytest.fixture
def streams(monkeypatch):
    """The stack of current streams. torch's own `graph` stays on its stream if the capture has been broken."""
    stack = ["the caller's"]

    @contextmanager
    def stream(own):
        before = stack[:]
        stack.append(own)
        try:
            yield
        finally:
            stack[:] = before

    @contextmanager
    def graph(graph, pool, own, capture_error_mode):
        stack.append(own)
        yield
        stack.pop()

    classes = dict.fromkeys(("graph_pool_handle", "Stream", "CUDAGraph"), mock.Mock())
    with mock.patch.multiple(torch.cuda, graph=graph, stream=stream, device=nullcontext, **classes):
        yield stack


def test_a_broken_capture_leaves_the_caller_on_its_own_stream(streams):
    with pytest.raises(RuntimeError, match="not permitted"):
        recording.CudaRecorder("cuda").record(mock.Mock(side_effect=RuntimeError("operation not permitted")))
    assert streams == ["the caller's"]


def test_no_other_thread_tunes_or_records_during_a_capture(streams):
    got = []

    def step():
        other = threading.Thread(target=lambda: got.append(recording.exclusive.acquire(blocking=False)))
        other.start()
        other.join()

    recording.CudaRecorder("cuda").record(step)
    assert got == [False]


def test_at_exit_graphs_are_released_before_the_process_group_is_destroyed():
    script = """
from unittest import mock
import torch
from accelerate_awq.custom_ops.recording import CudaRecorder
from accelerate_awq.model_patches.parallel import ranks

class Graph:
    def replay(self): ...
    def reset(self): print("released")

vars(torch.cuda).update(dict.fromkeys(("graph_pool_handle", "Stream", "graph", "stream", "device"), mock.MagicMock()))
torch.cuda.CUDAGraph, ranks.dist = Graph, mock.Mock(destroy_process_group=lambda: print("destroyed"))
ranks.dist.is_initialized.side_effect = [False, True]
CudaRecorder("of an earlier model")
ranks.join(torch.device("cpu"))
replay = CudaRecorder("cuda").record(int)
"""
    assert run_python("-c", script, RANK=0).stdout.split() == ["released", "destroyed"]
