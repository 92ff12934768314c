"""What `accelerate_awq` installs as the `forward` of a decoder that does not generate. A head stays outside it."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, fx
from transformers import PreTrainedModel

from accelerate_awq.compiler.backend import backend, uses_inductor
from accelerate_awq.config import EngineConfig
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.engine.execution.rounding import relative_errors, tolerance
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.model_patches.training import for_inference

_TAKEN = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "use_cache", "return_dict"}
_TAKEN.add("num_items_in_batch")  # for the loss; a classifier hands it on to a decoder that ignores it
_MAX_GRAPHS = 7  # Dynamo gives up on a function at its eighth recompilation


class _WrongStates(Exception):
    pass


class FusedForward:
    """Is bound to the decoder like a method, so that a copy of the model runs on its own weights."""

    def __init__(self, upstream: Callable[..., Any], config: EngineConfig) -> None:
        update_wrapper(self, upstream)
        self.config = config
        self.num_graphs = 0
        self._num_checked = 0
        self._upstream = upstream
        self._failure: str | None = None
        self._compiled: Callable[..., Any] | None = None

    @staticmethod
    def install(model: PreTrainedModel, config: EngineConfig) -> None:
        decoder = model.base_model
        installed = FusedForward.of(model)
        if installed is not None and installed.config == config:
            return
        current = getattr(decoder.forward, "__func__", None)
        if current is type(decoder).forward or isinstance(current, FusedForward):
            vars(decoder)["forward"] = MethodType(FusedForward(type(decoder).forward, config), decoder)
        else:
            fallback_log.record(decoder, "forward stays as it is, because it was replaced or has a device_map")

    @staticmethod
    def of(model: PreTrainedModel) -> "FusedForward | None":
        """Also inside a trainer's wrappers."""
        function: Any = getattr(model.base_model.forward, "__func__", None)
        found = inspect.unwrap(function, stop=lambda inner: isinstance(inner, FusedForward))
        return found if isinstance(found, FusedForward) else None

    def __call__(self, decoder: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
        if self.config.mode == "eager" or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return self._upstream(decoder, *args, **kwargs)
        names = list(inspect.signature(self._upstream).parameters)[1:]
        given = [*zip(names, args, strict=False), *kwargs.items()]
        reason = self._failure or ModelSnapshot(decoder, self.config).interference or _not_taken(given)
        has_failed = False
        if reason is None:
            try:
                return self._run_compiled(decoder, args, kwargs, dict(given).get("attention_mask"))
            except torch.OutOfMemoryError:
                raise
            except _WrongStates as error:
                reason = f"in its self-check the graph {error}"
                has_failed = True
            except Exception as error:
                reason = f"its graph failed with {first_line(error)}"
                has_failed = True
        outputs = self._upstream(decoder, *args, **kwargs)  # raises if the fault is in the caller's inputs
        if has_failed:
            self._failure = reason
        fallback_log.record(decoder, f"forward is eager, because {reason}")
        return outputs

    def _run_compiled(self, decoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any], mask: Any) -> Any:
        """Each new graph is compared with the model's own forward, on the call that it was traced for."""
        if self._compiled is None:
            own = FunctionType(_forward.__code__.replace(), globals())  # Dynamo counts graphs by code object
            self._compiled = torch.compile(own, backend=self._compile, fullgraph=True, dynamic=False)
        varying_args = tuple(map(_with_varying_sizes, args))
        varying_kwargs = {name: _with_varying_sizes(given) for name, given in kwargs.items()}
        run = partial(self._compiled, for_inference(decoder), varying_args, varying_kwargs)
        outputs = run()
        if self._num_checked < self.num_graphs:
            results = [outputs[0]]
            if uses_inductor(device_for(decoder.device), self.config.mode):  # whose work a first call goes without
                results.append(run()[0])
            _check(results, lambda: self._upstream(decoder, *args, **kwargs)[0], mask, decoder.dtype)
            self._num_checked = self.num_graphs
        return outputs

    def _compile(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Without CUDA graphs, whose next replay would overwrite what the caller holds."""
        is_tuned = self.config.mode.startswith("max-autotune")
        compiled = backend(graph, inputs, mode="max-autotune-no-cudagraphs" if is_tuned else "default")
        self.num_graphs += 1
        if self.num_graphs % _MAX_GRAPHS == 0:
            self._compiled = None
        return compiled


def _forward(decoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(decoder).forward(decoder, *args, **kwargs)


def _check(results: list[Tensor], upstream: Callable[[], Tensor], mask: Any, dtype: torch.dtype) -> None:
    expected = upstream()
    errors = [_worst_error(states, expected, mask) for states in results]
    wrong = [error for error in errors if not error <= tolerance(dtype)]
    if wrong and torch.equal(upstream(), expected):  # with dropout, or states that are not finite, nothing can be told
        raise _WrongStates(f"gave hidden states that are {wrong[0]:.0%} off")


def _worst_error(states: Tensor, expected: Tensor, mask: Any) -> float:
    """A text's is the mean of its tokens', since rounding alone can move a single one far. Padding does not count."""
    errors = relative_errors(states.float(), expected.float())
    is_token = (
        mask.bool() if getattr(mask, "shape", None) == errors.shape else torch.ones_like(errors, dtype=torch.bool)
    )
    return float((errors.where(is_token, 0).sum(-1) / is_token.sum(-1).clamp(min=1)).max())


def _not_taken(arguments: list[tuple[str, object]]) -> str | None:
    for name, given in arguments:
        if name not in _TAKEN and given is not None and given is not False:
            return f"the graph does not take {name}"
    return None


def _with_varying_sizes(given: object) -> object:
    """So that one graph serves all numbers of rows and tokens. The caller's own tensor gets no mark."""
    if not isinstance(given, Tensor) or given.ndim < 2:
        return given
    alias = given.detach().contiguous()
    torch_compat.mark_varying(alias, (0, 1))
    return alias
