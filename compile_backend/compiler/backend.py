"""`torch.compile(..., backend="awq")`: fuse the graph, choose each op's body for the device, and run or hand over."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from accelerate_awq.compiler.passes import run_passes
from accelerate_awq.compiler.passes.angles import fuse_angles
from accelerate_awq.compiler.passes.chains import Arguments, chain_kernels, gather_arguments
from accelerate_awq.compiler.passes.head import HeadSpec, cut_off_head
from accelerate_awq.compiler.passes.invariance import invariant_rows, torch_arithmetic
from accelerate_awq.compiler.passes.invariant_ops import use_invariant_ops
from accelerate_awq.compiler.passes.matching import value
from accelerate_awq.compiler.passes.rewriting import keep_first_output
from accelerate_awq.compiler.passes.selection import select_after_attention
from accelerate_awq.custom_ops import ops, torch_compat
from accelerate_awq.custom_ops.device_registry import ANY_ROWS
from accelerate_awq.custom_ops.devices import Device, device_for
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.custom_ops.weights.layouts import DENSE


@dataclass(frozen=True)
class Summary:
    """What became of one graph."""

    ops: Counter[str]  # calls of each of our ops after fusion
    without_kernel: Counter[str]  # those of them that the device has no kernel for
    left_to_torch: Counter[str]  # the same for unquantised layers, where `torch.matmul` is no fallback
    traced_calls: int
    fused_calls: int
    runner: str
    ends_at_hidden_states: bool  # and not at the logits
    invariant_rows: int  # among up to this many tokens, each gets the same bits
    torch_arithmetic: int  # calls that compute, and are none of our ops

    @property
    def is_batch_invariant(self) -> bool:
        return self.invariant_rows == ANY_ROWS


@dataclass(frozen=True)
class Compiled:
    run: Callable[..., Any]
    direct: Callable[..., Any]  # the fused graph without Inductor
    summary: Summary
    head: HeadSpec | None  # that was cut off
    whole: fx.Graph | None = None  # the graph, if calling it is all that `run` does
    failure: str | None = None  # why `run` is not Inductor's work, if it should have been
    arguments: Arguments | None = None  # unless they are the traced graph's inputs


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    compiled = compile_graph(graph, inputs, mode or "default", options)
    if not _device_of(inputs).uses_inductor:
        return compiled.run
    seen: set[tuple[int, ...]] = set()

    def run(*args: Any) -> Any:
        """Kernels must be tuned for a size before Inductor records it."""
        if (sizes := tuple(arg for arg in args if isinstance(arg, int))) in seen:
            return compiled.run(*args)
        seen.add(sizes)
        return compiled.direct(*args)

    return run


def replays_graphs(device: Device, mode: str) -> bool:
    return device.captures_graphs and bool(torch_compat.mode_options(mode).get("triton.cudagraphs"))


def uses_inductor(device: Device, mode: str) -> bool:
    """On a CPU Inductor adds much compile time and little speed, so there it runs only when asked for."""
    return device.uses_inductor or mode.startswith("max-autotune")


def compile_graph(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str,
    options: dict[str, Any] | None = None,
    is_step: bool = False,
) -> Compiled:
    """The engine's step ends before its head, and the engine captures it as a CUDA graph by itself."""
    device = _device_of(inputs)
    wants_inductor = uses_inductor(device, mode) or bool(options)
    fusion = _fuse(graph.graph, is_step, is_direct=not wants_inductor)
    direct = _lower_directly(graph, fusion, device, is_step, is_direct=not wants_inductor)
    if not wants_inductor:
        return direct
    settings = torch_compat.mode_options(mode) | (options or {})
    if is_step or not device.captures_graphs or "triton.cudagraphs" not in settings:
        settings["triton.cudagraphs"] = False
    _choose_bodies(graph.graph, direct=False)
    graph.recompile()
    try:
        run = torch_compat.compile_with_inductor(graph, inputs, settings)
    except Exception as error:
        if not is_step:
            raise
        return replace(direct, whole=None, failure=f"Inductor failed with {first_line(error)}")
    return Compiled(run, direct.run, replace(direct.summary, runner="compiled by Inductor"), fusion.head)


@dataclass(frozen=True)
class _Fusion:
    traced_calls: int
    ops: Counter[str]
    dense_ops: Counter[str]  # those of them on unquantised layers
    invariant_rows: int
    head: HeadSpec | None


def _fuse(graph: fx.Graph, is_step: bool, is_direct: bool) -> _Fusion:
    traced_calls = _calls(graph)
    if is_step:
        keep_first_output(graph)
    run_passes(graph)
    ours = [node for node in graph.nodes if node.target in ops.BY_TARGET]
    fused = Counter(map(_name, ours))
    dense = Counter(_name(node) for node in ours if DENSE in node.args)
    if not is_step:
        return _Fusion(traced_calls, fused, dense, 0, None)
    same_bits = 0
    if is_direct:
        use_invariant_ops(graph)
        same_bits = invariant_rows(graph)
    select_after_attention(graph)
    return _Fusion(traced_calls, fused, dense, same_bits, cut_off_head(graph))


def _lower_directly(graph: fx.GraphModule, fusion: _Fusion, device: Device, is_step: bool, is_direct: bool) -> Compiled:
    """A copy of the graph that Python calls. Unless `is_direct`, it only stands by for Inductor's."""
    plain = copy.deepcopy(graph.graph)
    if is_step and is_direct:
        fuse_angles(plain)
    arithmetic = torch_arithmetic(plain)
    without_kernel = _choose_bodies(plain, direct=True)
    if fusion.head is not None and "norm_linears" not in device.kernels.by_op:
        without_kernel["norm_linears"] += 1
    fused_calls = _calls(plain)
    chained = chain_kernels(plain) if is_direct else 0
    arguments = gather_arguments(plain) if chained and is_step and not device.captures_graphs else None
    summary = Summary(
        ops=fusion.ops,
        without_kernel=without_kernel - fusion.dense_ops,
        left_to_torch=without_kernel & fusion.dense_ops,
        traced_calls=fusion.traced_calls,
        fused_calls=fused_calls,
        runner=f"called directly, with {chained} kernels in chains" if chained else "called directly",
        ends_at_hidden_states=fusion.head is not None,
        invariant_rows=fusion.invariant_rows,
        torch_arithmetic=arithmetic,
    )
    torch_compat.call_ops_without_frames(plain)
    forward = fx.GraphModule(graph, plain).forward
    return Compiled(forward, forward, summary, fusion.head, whole=plain, arguments=arguments)


def _device_of(inputs: Sequence[object]) -> Device:
    places = [tensor.device for tensor in inputs if isinstance(tensor, torch.Tensor)]
    return device_for(max(places, key=lambda place: place.type != "cpu", default=torch.device("cpu")))


def _choose_bodies(graph: fx.Graph, direct: bool) -> Counter[str]:
    """Decide once what each op would decide in every call, and count the calls that have no kernel."""
    without_kernel: Counter[str] = Counter()
    for node in graph.nodes:
        op = ops.BY_TARGET.get(node.target)
        if op is None or node.kwargs:
            continue
        arguments: Any = fx.node.map_arg(node.args, value)
        if op.kernel_for(arguments) is None:
            without_kernel[op.name] += 1
        needs_gradient = op.gradient is not None and any(getattr(x, "requires_grad", False) for x in arguments)
        node.target = op.choose_body(arguments, needs_dispatcher=needs_gradient or not direct)
    return without_kernel


def _name(node: fx.Node) -> str:
    return ops.BY_TARGET[node.target].name


def _calls(graph: fx.Graph) -> int:
    return sum(node.op.startswith("call") for node in graph.nodes)
