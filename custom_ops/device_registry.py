"""What a device tells the rest of the package about itself, and which device serves a tensor."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.metadata import entry_points
from typing import Any

import torch

from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.runtime.graph_capture import CudaGraphCapturer, GraphCapturer
from accelerate_awq.custom_ops.runtime.transfers import Transfers
from accelerate_awq.custom_ops.weights.checksums import checksums
from accelerate_awq.custom_ops.weights.layouts import ROWS, Layout, register_layout

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
ANY_ROWS = sys.maxsize
DISABLE_VARIABLE = "ACCELERATE_AWQ_DISABLE_KERNELS"

_references_only = ContextVar("references_only", default=False)


@contextmanager
def references_only() -> Iterator[None]:
    """In this block and thread, every op runs as its reference."""
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


@dataclass(frozen=True)
class Kernel:
    """A faster body for one op. All callables take the op's arguments; all but `run` may be given fake tensors."""

    run: Callable[..., Any]
    accepts: Callable[..., bool] = lambda *_: True
    invariant_rows: Callable[..., int] = lambda *_: 0  # among up to this many, a row's result has the same bits
    pays: Callable[..., bool] = lambda *_: True  # not if the reference has proved faster; takes real tensors


@dataclass(frozen=True)
class RowCost:
    """What one more row adds to a step of one row: `first` for each up to `knee` rows in all, and `later` beyond.

    On a CPU a row adds little while memory is the limit, then all its arithmetic. On a GPU the second adds launches.
    """

    first: float = 0.5
    later: float = 0.5
    knee: int = 1

    def of(self, rows: int, weight: float) -> float:
        """Of a step whose further rows each need `weight` times the usual arithmetic."""
        more = (rows - 1) * weight
        return 1 + self.first * more + (self.later - self.first) * max(more + 1 - self.knee, 0)


@dataclass(frozen=True, eq=False)
class TuningLog:
    """What kernels have found out while running, for the report."""

    choices: dict[str, str] = field(default_factory=dict)  # the configuration for each op and shape

    def fell_back(self, reason: str) -> str:
        """Only the first warns, since one fault may hit many shapes."""
        fallback_log.record(self, reason, warns=not fallback_log.reasons(self))
        return reason


@dataclass(frozen=True)
class Kernels:
    """A device's kernels by op name, and how the report should describe them."""

    description: str
    by_op: Mapping[str, Kernel] = field(default_factory=dict)
    tuning_log: TuningLog = field(default_factory=TuningLog)
    layout: Layout | None = None  # if these need another than the device's
    int8_layout: str | None = None  # the layout's other name, under which these round many rows to 8 bits
    checksums: Callable[[Sequence[torch.Tensor]], list[int]] = checksums  # one for each tensor's values
    row_cost: RowCost = RowCost()  # decides how long drafts are
    screened_rows: int = sys.maxsize  # if `screened_head` gains for fewer than the engine would give it
    where_int8: Callable[[], str] = lambda: "from 8 rows on"  # for the report
    own_threads: Callable[[], AbstractContextManager[None]] | None = None  # in its block they do not use torch's


class KernelsUnavailable(RuntimeError):
    """Raised by `Device.load_kernels`, with the cause and a hint. `fallback_kernels` or the references run instead."""


def _no_kernels() -> Kernels:
    return Kernels("the much slower PyTorch references")


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    claims: Callable[[torch.device], bool]
    layout: Layout = ROWS
    load_kernels: Callable[[], Kernels] = lambda: Kernels("PyTorch references (this device has no kernels)")
    uses_inductor: bool = False  # otherwise the fused graph is called as it is
    captures_graphs: bool = False  # steps are captured and replayed in "reduce-overhead" mode
    fallback_kernels: Callable[[], Kernels] = _no_kernels
    graph_capturer: Callable[[torch.device], GraphCapturer] = CudaGraphCapturer
    transfers: Callable[[torch.device], Transfers] | None = None  # if the host may run ahead of the device

    @cached_property
    def kernels(self) -> Kernels:
        """Loaded, and built if need be, on first use."""
        try:
            return _without_disabled(self.load_kernels())
        except KernelsUnavailable as error:
            try:
                fallback = _without_disabled(self.fallback_kernels())
            except KernelsUnavailable:
                fallback = _no_kernels()
            reason = f"{self.name} runs {fallback.description}, because {error}"
            fallback_log.record(fallback.tuning_log, reason)
            return fallback

    @property
    def current_layout(self) -> Layout:
        """The layout to pack for. Asking builds nothing: a model may only be passing through this device."""
        return (self.kernels.layout if "kernels" in vars(self) else None) or self.layout

    def kernel_for(self, op: str, args: Sequence[Any]) -> Callable[..., Any] | None:
        kernel = None if _references_only.get() else self.kernels.by_op.get(op)
        return kernel.run if kernel is not None and kernel.accepts(*args) else None


def _without_disabled(kernels: Kernels) -> Kernels:
    names = set(os.environ.get(DISABLE_VARIABLE, "").replace(",", " ").split())
    if unknown := [name for name in names - {"all"} if not hasattr(torch.ops.accelerate_awq, name)]:
        raise ValueError(f"{DISABLE_VARIABLE} names {unknown[0]!r}. Choose from all, {', '.join(kernels.by_op)}.")
    kept = {op: kernel for op, kernel in kernels.by_op.items() if not names & {op, "all"}}
    if disabled := [op for op in kernels.by_op if op not in kept]:
        fallback_log.record(kernels.tuning_log, f"{DISABLE_VARIABLE} turns off {', '.join(disabled)}", warns=False)
    return replace(kernels, by_op=kept)


_devices = [Device("generic", claims=lambda _: True)]


def register_device(device: Device) -> None:
    """Let `device` serve what it claims, ahead of every device registered before it."""
    _load_devices()
    _add_devices(device)


def unregister_device(device: Device) -> None:
    _devices.remove(device)
    device_for.cache_clear()


@cache
def device_for(where: torch.device) -> Device:
    _load_devices()
    return next(device for device in reversed(_devices) if device.claims(where))


def _add_devices(*devices: Device) -> None:
    for device in devices:
        register_layout(device.layout)
        _devices.append(device)
    device_for.cache_clear()


@cache
def _load_devices() -> None:
    """Ours are found by name like those of other packages: they import the ops, which import this module."""
    _add_devices(*pkgutil.resolve_name("accelerate_awq.custom_ops.devices:BUILT_IN"))
    for entry in entry_points(group="accelerate_awq.devices"):
        _add_devices(entry.load())
