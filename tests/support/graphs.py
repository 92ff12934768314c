"""A CPU that records and replays as CUDA graphs do, with their traps."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.custom_ops.tuning import tuner
from support.devices import registered


class _Capture(TorchDispatchMode):
    def __init__(self, damage):
        super().__init__()
        self.damage, self.launches = damage, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        args = self.damage(op, args)
        self.launches.append((op, args, kwargs or {}, result := op(*args, **kwargs or {})))
        return result


class Graphs:
    """A replay runs no Python of the step: it calls the recorded ops on the recorded tensors and numbers.

    `damage(op, args)` may return other arguments for a recording to keep.
    """

    def __init__(self, damage=None):
        self.damage = damage or (lambda op, args: args)
        self.recorded = self.replayed = 0
        self.capturing = False

    def is_capturing(self, device):
        return self.capturing

    def compile(self, graph, inputs, options):
        assert not options["triton.cudagraphs"]
        return graph.forward

    def record(self, step):
        with mock.patch.object(self, "capturing", True), _Capture(self.damage) as capture:
            step()
        self.recorded += 1

        def replay():
            self.replayed += 1
            for op, args, kwargs, result in capture.launches:
                for kept, fresh in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(kept, torch.Tensor) and kept.data_ptr() != fresh.data_ptr():
                        kept.copy_(fresh)

        return replay


@contextmanager
def simulated_graphs(damage=None, device=CPU):
    graphs = Graphs(damage)
    traits = {"uses_inductor": True, "captures_graphs": True, "recorder": lambda _: graphs}
    with (
        registered(replace(device, name="simulated", claims=CPU.claims, **traits)),
        mock.patch.object(torch_compat, "compile_with_inductor", graphs.compile),
        mock.patch.object(tuner, "is_capturing", graphs.is_capturing),
    ):
        yield graphs
