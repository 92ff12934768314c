"""A CPU that behaves as Inductor's CUDA graph trees do, with their traps."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.custom_ops.tuning import tuner
from support.devices import registered


class GraphTrees:
    """For each set of sizes and addresses, the first call warms up, the second records, and later ones replay.

    A replay reads the tensors that were recorded and overwrites the same outputs. Without a mark before the call,
    warm-up never ends. `damage(graph, args)` may return other arguments for a recording to keep.
    """

    def __init__(self, damage=None):
        self.damage = damage or (lambda graph, args: args)
        self.recorded = self.replayed = self.unmarked = 0
        self.threads = set()
        self.capturing = self.marked = False

    def is_capturing(self, device):
        return self.capturing

    def mark(self):
        self.marked = True

    def compile(self, graph, inputs, options):
        assert options["triton.cudagraphs"]
        states = {}

        def run(*args):
            self.threads.add(threading.current_thread())
            marked, self.marked = self.marked, False
            self.unmarked += not marked
            key = tuple(arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args)
            if key not in states or not marked:
                states.setdefault(key, None)
                return graph(*args)
            if states[key] is None:
                with mock.patch.object(self, "capturing", True):
                    states[key] = self.damage(graph, args), graph(*args)
                self.recorded += 1
                return states[key][1]
            kept, outputs = states[key]
            self.replayed += 1
            for output, fresh in zip(outputs, graph(*kept), strict=True):
                output.copy_(fresh)
            return outputs

        return run


@contextmanager
def simulated_graphs(damage=None, device=CPU):
    trees = GraphTrees(damage)
    with (
        registered(replace(device, name="simulated", claims=CPU.claims, uses_inductor=True, captures_graphs=True)),
        mock.patch.object(torch_compat, "compile_with_inductor", trees.compile),
        mock.patch.object(torch.compiler, "cudagraph_mark_step_begin", trees.mark),
        mock.patch.object(tuner, "is_capturing", trees.is_capturing),
    ):
        yield trees
