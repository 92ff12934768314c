"""Every use of a private part of torch or Triton. The compiler takes seconds to import, so that waits until needed."""

import gc
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

OPERATOR_MODULE = "_operator"  # where the functions of Python's `operator` say that they are from
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"  # among a module's attributes
EXTENSION_FILE = torch._C.__file__  # the shared library that Python imports
check = torch._check


class Hooked(nn.Module):
    """A module that has a say in how it is moved, saved and loaded."""

    def convert(self, change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """What `tensor` becomes in `to`, `half` and the like."""
        return change(tensor)

    def after_convert(self) -> None:
        """Called once all tensors are converted."""

    def saved_state(self) -> dict[str, Tensor]:
        """What `state_dict` holds in the place of this module's own tensors."""
        return {}

    def load_state(self, given: dict[str, Tensor]) -> tuple[list[str], list[str], list[str]]:
        """Take what `saved_state` gives. Returns the missing names, the unexpected ones, and other faults."""
        return [], [], []

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(partial(self.convert, fn), recurse)
        self.after_convert()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if keep_vars:  # the caller wants the live tensors
            super()._save_to_state_dict(destination, prefix, keep_vars)
        else:
            destination.update({prefix + name: tensor for name, tensor in self.saved_state().items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, *reports: list[str]
    ) -> None:
        given = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        for report, names in zip(reports, self.load_state(given), strict=True):
            report += [prefix + name for name in names]


def enable_amx() -> bool:
    """Linux kills a process that uses AMX without having asked, and may say no."""
    return torch.cpu._init_amx()


def pack_int4(codes: Tensor) -> Tensor:
    """uint8 `[N, K]` in the arrangement that PyTorch's kernel on their device reads."""
    if codes.is_cpu:
        return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)
    inner_tiles = next((count for count in (8, 4) if codes.shape[1] % (16 * count) == 0), 2)  # more load faster
    return torch.ops.aten._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), inner_tiles)


def int4_matmul(x: Tensor, qweight: Tensor, group: int, pairs: Tensor) -> Tensor:
    matmul = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
    return matmul(x, qweight, group, pairs)


def wait_for_collectives() -> None:
    """Until the default group's watchdog has seen the end of every collective."""
    group: Any = torch.distributed.group.WORLD
    group._wait_for_pending_works()


def active_triton_driver() -> Any:
    """Unlike `driver.active`, this does not look for a GPU."""
    import triton

    return triton.runtime.driver._active


def mode_options(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode))


def compile_with_inductor(graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Callable[..., Any]:
    from torch._inductor import compile_fx

    compiled: Any = compile_fx.compile_fx(graph, inputs, config_patches=options)
    return compiled


def mark_varying(tensor: Tensor, dims: Sequence[int]) -> None:
    from torch import _dynamo

    for dim in dims:
        _dynamo.maybe_mark_dynamic(tensor, dim)


@contextmanager
def _setting(config: Any, name: str, value: Any) -> Iterator[None]:
    """Each `config.patch` leaves a context variable in its thread for ever, so each request would leak one."""
    before = getattr(config, name)
    setattr(config, name, value)
    try:
        yield
    finally:
        setattr(config, name, before)


@contextmanager
def tracing_steps() -> Iterator[None]:
    """Keeps Dynamo from taking a batch of 1 for a constant, and puts off full collections, which cost it seconds."""
    from torch.fx.experimental import _config

    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        with _setting(_config, "backed_size_oblivious", True):
            yield
    finally:
        gc.set_threshold(*thresholds)


def size_guards(fakes: Sequence[Any]) -> str:
    """What tracing has assumed about the sizes of these tensors, as an expression for `size_guards_hold`."""
    return fakes[0].fake_mode.shape_env.produce_guards_expression(fakes, ignore_static=False) or "True"


def size_guards_hold(guards: str, tensors: Sequence[Tensor]) -> bool:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return eval(_parsed(guards), dict(SYMPY_INTERP), {"L": {f"t{index}": t for index, t in enumerate(tensors)}})


@lru_cache(maxsize=16)
def _parsed(expression: str) -> CodeType:
    return compile(expression, "<size guards>", "eval")


def call_ops_without_frames(graph: fx.Graph) -> None:
    """Make the graph's source call our ops' C entry points, and not the Python method that wraps each.

    A step's own frame is huge. Where it ends near the end of a block of CPython's stack, each Python call under it
    maps and unmaps another block, which costs more than a small kernel.
    """
    call = re.compile(r"(= torch\.ops\.accelerate_awq\w*\.\w+\.default)\(")
    graph.on_generate_code(lambda _: lambda lines: [call.sub(r"\1._op(", line) for line in lines])


def native_signature(target: Any) -> tuple[str, list[str]] | None:
    """The qualified name and the argument types of one of our C++ kernels."""
    if not isinstance(target, torch._ops.OpOverload) or not target.namespace.startswith("accelerate_awq_"):
        return None
    return target.name(), [argument.type.annotation_str for argument in target._schema.arguments]


def graph_globals() -> dict[str, Any]:
    """The names that the source of every FX graph may use."""
    return dict(fx.Graph().python_code("self").globals)


def is_capture_failure(error: BaseException) -> bool:
    """Whether tracing or compiling failed, as opposed to running."""
    from torch._dynamo import exc

    return isinstance(error, exc.TorchDynamoException)


def is_plain_fake(value: Any) -> bool:
    """Whether a traced value is an ordinary tensor, and not a subclass with arithmetic of its own."""
    from torch._subclasses import FakeTensor

    return type(value) is FakeTensor


def mutates(target: Any) -> bool:
    """Whether `target` is an operator whose schema says that it writes to an argument."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(mutates(getattr(target, overload)) for overload in target.overloads())
    if isinstance(target, torch._ops.HigherOrderOperator):
        return True  # its subgraph might
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def has_global_module_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def without_forward_hooks(module: nn.Module, is_dropped: Callable[[object], bool]) -> dict[str, object]:
    """The attributes in which a copy of `module` without these hooks differs from it."""
    changes: dict[str, object] = {}
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        hooks = getattr(module, name)
        if any(map(is_dropped, hooks.values())):
            changes[name] = OrderedDict((key, hook) for key, hook in hooks.items() if not is_dropped(hook))
    return changes


def is_erased(node: fx.Node) -> bool:
    return node._erased
