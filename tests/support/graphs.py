"""A CPU that records and replays as CUDA graphs do, with their traps, and that counts what the host does."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from accelerate_awq.custom_ops import ops, torch_compat
from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.custom_ops.tuning import tuner
from support.devices import registered

_READS = {"item", "tolist", "numpy", "nonzero", "cpu", "__bool__", "__int__", "__float__", "__index__", "equal"}


class _Reads(TorchFunctionMode):
    """On a card each of these would wait for all that has been launched."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", None) in _READS and not getattr(args[0], "is_fetched", False):
            self.note()
        return function(*args, **kwargs or {})


class _Ops(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts["ops"] += 1
        return op(*args, **kwargs or {})


def _refuse():
    raise RuntimeError("operation not permitted when stream is capturing")


def _call_op(name, *args):
    """No mode sees a Triton launch, so what is dispatched directly is recorded as its op."""
    return getattr(ops, name)(*args)


class _Capture(TorchDispatchMode):
    def __init__(self, damage):
        super().__init__()
        self.damage, self.launches = damage, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            _refuse()
        args = self.damage(op, args)
        self.launches.append((op, args, kwargs or {}, result := op(*args, **kwargs or {})))
        return result


class _NativeCalls(TorchFunctionMode):
    """A kernel that is called without its op passes by the dispatch modes. On a card it is recorded all the same."""

    def __init__(self, capture):
        super().__init__()
        self.capture = capture

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if not torch_compat.native_signature(function):
            return function(*args, **kwargs or {})
        with _disable_current_modes():
            return self.capture.__torch_dispatch__(function, types, args, kwargs)


class Graphs:
    """A replay runs no Python of the step: it calls the recorded ops on the recorded tensors and numbers.

    `damage(op, args)` may return other arguments for a recording to keep.
    """

    def __init__(self, damage=None):
        self.damage = damage or (lambda op, args: args)
        self.recorded = self.replayed = 0
        self.capturing, self.counts, self.options = False, Counter(), []

    def is_capturing(self, device):
        return self.capturing

    def compile(self, graph, inputs, options):
        self.options.append(options)
        return graph.forward

    def capture(self, step):
        capture = _Capture(self.damage)
        as_ops = mock.patch.object(ops, "dispatch", _call_op)
        with mock.patch.object(self, "capturing", True), as_ops, _Reads(_refuse), capture, _NativeCalls(capture):
            step()
        self.recorded += 1

        def replay():
            self.replayed += 1
            self.counts["replays"] += 1
            with _disable_current_modes():
                for op, args, kwargs, result in capture.launches:
                    for kept, fresh in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                        if op.namespace == "_c10d_functional":  # the recorded wait is for `kept`
                            torch.ops._c10d_functional.wait_tensor(fresh)
                        if isinstance(kept, torch.Tensor) and kept.data_ptr() != fresh.data_ptr():
                            kept.copy_(fresh)

        return replay

    def send(self, host, target):
        target.copy_(host.clone())  # the clone stands for `pin_memory`

    def fetch(self, tensors):
        """Waiting blocks if no later step has been launched, for then the device would fall idle."""
        copies, launched = [x.clone() for x in tensors], self.replayed

        def wait():
            self.counts["blocking reads"] += self.replayed == launched
            for copy in copies:
                copy.is_fetched = True
            return copies

        return wait

    @contextmanager
    def counting(self):
        """Replays, tensor ops outside them, and blocking reads, in this thread."""
        self.counts = Counter()
        with _Reads(lambda: self.counts.update(["blocking reads"])), _Ops(self.counts):
            yield self.counts


@contextmanager
def simulated_graphs(damage=None, device=CPU, overlaps=True):
    graphs = Graphs(damage)
    traits = {"uses_inductor": True, "captures_graphs": True, "graph_capturer": lambda _: graphs}
    traits["transfers"] = (lambda _: graphs) if overlaps else None
    with (
        registered(replace(device, name="simulated", claims=CPU.claims, **traits)),
        mock.patch.object(torch_compat, "compile_with_inductor", graphs.compile),
        mock.patch.object(tuner, "is_capturing", graphs.is_capturing),
    ):
        yield graphs
