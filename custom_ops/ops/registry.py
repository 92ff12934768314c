"""All that is known about each op, and the choice between its kernel and its reference."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from accelerate_awq.custom_ops.device_registry import device_for

Result = TypeVar("Result")

_library = torch.library.Library("accelerate_awq", "DEF")
# Every body takes any strides. Unless Inductor knows, it makes each layer a copy of the angles and the mask.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)


class Gradient(NamedTuple):
    """As `torch.library.register_autograd` takes them."""

    setup_context: Callable[..., None]
    backward: Callable[..., Any]


@dataclass(kw_only=True, eq=False)
class Op:
    name: str
    reference: Callable[..., Any]
    """The specification in plain PyTorch, and what runs where there is no kernel. Its signature is the schema.

    It reads no value on the host, so that a CUDA graph can capture it.
    """
    fake: Callable[..., Any] | None = None
    """Empty results, unless the op returns nothing. It is given the arguments that its parameters name."""
    mutates: tuple[str, ...] = ()
    gradient: Gradient | None = None
    row_wise: tuple[str, ...] = ()
    """If the rows of different tokens never meet: the arguments that have a row for each token."""
    can_inline: bool = True
    """False if tracing the reference would unroll a loop over tokens."""
    compared: Callable[[Any, tuple[Any, ...]], Any] = lambda results, args: results
    """The part of a kernel's results that must be the reference's."""
    rounds_writes: Callable[[tuple[Any, ...]], bool] = lambda args: False
    """Whether a call rounds what it writes, so that the last bit of a sum can change that by a whole step."""
    make_inputs: Callable[..., tuple[Any, ...]]
    """Random arguments, from a `Samples` and sizes."""
    example_inputs: Callable[..., tuple[Any, ...]]
    """One small call for the tests, from a `Samples`."""
    model_inputs: Callable[..., Iterable[tuple[Any, ...]]]
    """The calls that `doctor` tries, from a `Samples` and a `LayerShape`."""

    @cached_property
    def target(self) -> Any:
        """The op in torch's dispatcher, which is what `ops.<name>` and the nodes of a graph hold."""
        return getattr(torch.ops.accelerate_awq, self.name).default

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.reference).parameters)

    def kernel_for(self, args: Sequence[Any]) -> Callable[..., Any] | None:
        return device_for(args[0].device).kernel_for(self.name, args)

    def choose_body(self, args: Sequence[Any], needs_dispatcher: bool = False) -> Callable[..., Any]:
        """What to call for `args`: the device's kernel if it accepts them, and otherwise the reference.

        A tracer or autograd `needs_dispatcher`, and gets the op itself. But where the op could only run a reference
        that has no effects and no gradient of its own, it gets that, so that Inductor can fuse it.
        """
        kernel = self.kernel_for(args)
        if not needs_dispatcher:
            return kernel or self.reference
        if kernel is None and self.can_inline and not self.mutates and self.gradient is None:
            return self.reference
        return self.target

    def written(self, args: Sequence[Any]) -> list[Tensor]:
        """The arguments that the op changes."""
        tensors = [args[self.parameters.index(name)] for name in self.mutates]
        return [tensor for tensor in tensors if tensor is not None]

    def checked(self, results: Any, args: tuple[Any, ...]) -> tuple[Any, list[Tensor]]:
        """What a self-check compares after a call. Rounded writes show in the results, which are read from them."""
        return self.compared(results, args), [] if self.rounds_writes(args) else self.written(args)

    def precision(self, args: tuple[Any, ...], dtype: torch.dtype) -> torch.dtype:
        """The type whose rounding `checked` may show, if the op computes in `dtype`."""
        return torch.bfloat16 if self.rounds_writes(args) else dtype

    def by_name(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """`function` for all the op's arguments, given those that its parameters name. An `OpCall` costs far more."""
        places = [self.parameters.index(name) for name in inspect.signature(function).parameters]
        pick = itemgetter(*places)
        if len(places) == 1:
            return lambda *args: function(pick(args))
        return lambda *args: function(*pick(args))


OPS: dict[str, Op] = {}
BY_TARGET: dict[Any, Op] = {}


def register_op(op: Op) -> Any:
    """Define `op` in torch's dispatcher, and return its `target`."""
    _library.define(op.name + torch.library.infer_schema(op.reference, mutates_args=op.mutates), tags=_TAGS)
    _library.impl(op.name, partial(dispatch, op.name), "CompositeExplicitAutograd")
    fake = _no_results if op.fake is None else op.by_name(op.fake)
    torch.library.register_fake(op.target, fake, lib=_library)
    if op.gradient is not None:
        setup_context, backward = op.gradient
        torch.library.register_autograd(op.target, backward, setup_context=setup_context, lib=_library)
    OPS[op.name] = op
    BY_TARGET[op.target] = op
    return op.target


def _no_results(*args: Any) -> None:
    return None


def dispatch(name: str, *args: Any) -> Any:
    """Run an op without torch's dispatcher."""
    return OPS[name].choose_body(args)(*args)


def run_part(name: str, *args: Any) -> Any:
    """Run an op inside the reference of a fused one, so that the device's kernel for it is used there too.

    Unless the step is replayed, the dispatcher costs as much as a small matmul, and only a tracer or autograd needs it.
    """
    is_traced = type(args[0]) is not Tensor
    needs_dispatcher = is_traced or torch.is_grad_enabled() or device_for(args[0].device).captures_graphs
    return OPS[name].choose_body(args, needs_dispatcher)(*args)
