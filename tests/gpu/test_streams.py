"""The engine among threads that have other current devices and streams, on a CPU that claims to have them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from accelerate_awq.custom_ops.runtime import streams
from support.graphs import simulated_graphs
from support.models import GREEDY, engine_of, prompt


class Stream:
    """Knows which launches it runs after."""

    def __init__(self):
        self.after, self.waits = set(), 0

    def wait_stream(self, other):
        self.after |= other.after
        self.waits += 1


class Current(threading.local):
    def __init__(self, default):
        self.stream, self.is_on_model_s_device = default, False


@pytest.fixture
def current(monkeypatch):
    state = Current(Stream())

    @contextmanager
    def device_index(_):
        before, state.is_on_model_s_device = state.is_on_model_s_device, True
        try:
            yield
        finally:
            state.is_on_model_s_device = before

    monkeypatch.setattr(streams, "has_streams", lambda _: True)
    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: state.stream)
    return state


def test_a_model_on_a_device_that_is_not_current_generates_in_any_thread(qwen, current, monkeypatch):
    from_dlpack = torch.from_dlpack

    def as_on_a_card(tensor):
        if not current.is_on_model_s_device:
            raise BufferError("Can't export tensors on a different CUDA device index")
        return from_dlpack(tensor)

    monkeypatch.setattr(torch, "from_dlpack", as_on_a_card)
    with simulated_graphs() as graphs, ThreadPoolExecutor(1) as pool:
        model = qwen.load()
        assert qwen.continues(model)
        recorded = graphs.recorded
        pool.submit(model.generate, prompt(40, batch=3), **GREEDY).result()
    assert graphs.recorded > recorded > 0
    assert not current.is_on_model_s_device


def test_each_step_runs_after_all_before_it_whichever_stream_it_is_on(qwen, current):
    launches, marked, first, second = [], [], current.stream, Stream()

    class Switching:
        """As if another thread took every other step."""

        def put(self, _):
            current.stream = second if current.stream is first else first

        def end(self): ...

    def send(host, target):
        assert current.stream.after == set(launches)
        launches.append(len(launches))
        current.stream.after.add(launches[-1])
        target.copy_(host)

    with (
        simulated_graphs() as graphs,
        mock.patch.object(torch.Tensor, "record_stream", lambda *call: marked.append(call)),
    ):
        model = qwen.load(speculate=False)
        assert qwen.continues(model)
        assert (first.waits, marked) == (0, [])
        graphs.send = send
        output = model.generate(qwen.input_ids, streamer=Switching(), **GREEDY)
    assert torch.equal(output[:, -16:], qwen.greedy)
    assert len(launches) >= 16
    assert min(first.waits, second.waits) >= 7
    on_second = {id(x) for x, stream in marked if stream is second}
    assert on_second == {id(x) for _, x, _ in engine_of(model)._model.cache.named_tensors()}
