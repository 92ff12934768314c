"""The tuner's clock, on a made-up card whose events are coarse and whose cache matters."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.custom_ops.tuning import timing
from support.devices import registered

CACHE_BYTES = 1 << 20


class Card(TorchDispatchMode):
    """Times are in microseconds. A launch from Python takes 20, and a kernel half its time if its weight is cached."""

    def __init__(self):
        super().__init__()
        self.now, self.cached, self.is_dirty, self.recording = 0.0, set(), False, None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor) and args[0].nbytes >= CACHE_BYTES:
            self.now, self.cached, self.is_dirty = self.now + 80.37, set(), op._schema.is_mutable
        return op(*args, **kwargs or {})

    def launch(self, microseconds, weight):
        def run():
            self.now += microseconds / (2 if weight.data_ptr() in self.cached else 1) + 3 * self.is_dirty
            self.cached.add(weight.data_ptr())

        if self.recording is None:
            self.now += 20
            run()
        else:
            self.recording.append(run)

    def capture(self, step):
        self.recording = launches = []
        step()
        self.recording = None
        return lambda: [run() for run in launches]

    def event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: (end.ticks - event.ticks) / 1000)
        event.record = lambda: setattr(event, "ticks", int(self.now))
        return event


@pytest.mark.parametrize("microseconds", [2.2, 2.4, 31.5])
def test_a_short_kernel_is_timed_to_two_percent_on_cold_weights(monkeypatch, microseconds):
    card = Card()
    monkeypatch.setattr(timing, "_CACHE_BYTES", CACHE_BYTES)
    module = SimpleNamespace(Event=card.event, device=nullcontext)
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    with registered(replace(CPU, captures_graphs=True, graph_capturer=lambda _: card)), card:
        found = timing.device_seconds(lambda x, w: card.launch(microseconds, w), (torch.ones(8), torch.ones(1000)), 9)
    assert found * 1e6 == pytest.approx(microseconds, rel=0.02)
