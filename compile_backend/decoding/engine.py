"""What `accelerate_awq` installs as `model.generate`: the compiled step and the memory that requests share."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Hashable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq import torch_compat
from accelerate_awq.backend import replays_graphs
from accelerate_awq.custom_ops.cpu.threads import sole_team
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.notices import FallbackWarning
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.decoding.head import ScreenKeeper
from accelerate_awq.decoding.programs import DECODE, PROMPT, Program
from accelerate_awq.decoding.request import Request, Tally
from accelerate_awq.decoding.self_check import CURE
from accelerate_awq.decoding.step import CaptureError, CompiledStep
from accelerate_awq.decoding.workspace import Workspace
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.linear import AwqLinear, awq_layers

_MOST_IDLE = 4
_PLAIN = {"max_new_tokens": 2, "max_length": None, "min_new_tokens": None, "min_length": 0, "stop_strings": None}


class Engine:
    def __init__(self, model: PreTrainedModel, mode: str, screen: bool = True, int8: bool = False) -> None:
        self.model, self.mode, self.int8 = model, mode, int8
        self.screens = ScreenKeeper(screen)
        self.step, self.prompt_step = CompiledStep(DECODE, mode), CompiledStep(PROMPT, mode)
        self.last_request: Tally | None = None
        self._failures: dict[tuple[Program, torch.device, torch.dtype], str] = {}
        self._idle: list[tuple[Hashable, Workspace]] = []
        self._lending = threading.Lock()

    @staticmethod
    def of(model: PreTrainedModel) -> "Engine | None":
        found = vars(model).get("generate")
        return found if isinstance(found, Engine) else None

    @property
    def __wrapped__(self) -> Any:
        """The stock method, whose signature this has."""
        return MethodType(inspect.getattr_static(type(self.model), "generate"), self.model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model compiles for itself."""
        return Engine, (self.model, self.mode, self.screens.enabled, self.int8)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        request = Request(self)
        self.last_request = request.tally
        return self.serve(request, args, kwargs)

    def serve(self, request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for layer in self.tell_layers():
            layer.bind()
        try:
            with sole_team() if self.model.device.type == "cpu" else contextlib.nullcontext():
                return request.run(*args, **kwargs)
        except torch.OutOfMemoryError:
            request.workspace = None  # it may be what fills the memory
            raise
        except RuntimeError:
            raise_if_broken(self.model.device, "generate", CURE)
            raise
        finally:
            if request.workspace is not None:
                self._take_back(request.workspace)

    def tell_layers(self) -> list[AwqLinear]:
        """Each request does this, as layers may have been quantised since the last."""
        layers = list(awq_layers(self.model).values())
        for layer in layers:
            vars(layer)["int8"] = self.int8
        return layers

    def borrow_workspace(self, depth: int) -> Workspace:
        """Requests that overlap, in threads or from inside one another, each get their own."""
        with self._lending:
            self._idle = [(kind, workspace) for kind, workspace in self._idle if kind == self._kind(depth)]
            return self._idle.pop()[1] if self._idle else Workspace(depth, pads_batch=self.replays_graphs)

    @property
    def replays_graphs(self) -> bool:
        return self.mode != "eager" and replays_graphs(device_for(self.model.device), self.mode)

    def give_up(self, program: Program, error: CaptureError) -> str:
        reason = f"{program.name} could not be compiled ({error})"
        self._failures[program, self.model.device, self.model.dtype] = reason
        warnings.warn(f"accelerate_awq runs eagerly where {reason}", FallbackWarning, stacklevel=2)
        return reason

    def failure(self, program: Program) -> str | None:
        return self._failures.get((program, self.model.device, self.model.dtype))

    def _kind(self, depth: int) -> Hashable:
        return depth, self.model.device, self.model.dtype, self.replays_graphs

    def _take_back(self, workspace: Workspace) -> None:
        """Where graphs are recorded, a new address means a new recording, so more than one is kept."""
        with contextlib.suppress(RuntimeError):  # on a broken device, the request's own error says more
            workspace.cache.reset()
            with self._lending:
                self._idle.append((self._kind(len(workspace.cache.slots)), workspace))
                del self._idle[: -_MOST_IDLE if self.replays_graphs else -1]

    def obstacle(self) -> str | None:
        """Why the model, as it is now, cannot decode through the graph."""
        model = self.model
        if self.mode == "eager":
            return 'mode is "eager"'
        if failure := self.failure(DECODE):
            return failure
        if not hf_compat.uses_attention_interface(model):
            return f"{type(model).__name__} does not use transformers' attention interface"
        if "position_ids" not in inspect.signature(type(model).forward).parameters:
            return f"{type(model).__name__} takes no position_ids"
        if torch.is_autocast_enabled(model.device.type):
            return "autocast is on"
        if torch_compat.has_global_module_hooks():
            return "a global forward hook is set"
        for path, module in model.named_modules():
            if "_hf_hook" in vars(module):
                return "the model is spread or offloaded by a device_map"
            if module is not model and hf_compat.has_foreign_hooks(module):
                return f"{path} has a forward hook"
            if "forward" in vars(module) and getattr(module.forward, "__self__", None) is not module:
                return f"the forward of {path or 'the model'} was replaced"
        return None


def warm_up(model: PreTrainedModel) -> str | None:
    """Decode one token, which builds the kernels and compiles the step. Returns why it ran eagerly, if it did."""
    if (engine := Engine.of(model)) is None:
        return "accelerate_awq(model) has not been called"
    request = Request(engine)
    tokens = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    engine.serve(
        request, (tokens,), {"attention_mask": torch.ones_like(tokens), "custom_generate": _two_steps, **_PLAIN}
    )
    return next(iter(request.tally.eager), None)


def _two_steps(model: PreTrainedModel, input_ids: Tensor, **prepared: Any) -> None:
    """A decoding method that no setting of the model's can stop early, and that draws no random number."""
    cache = {hf_compat.CACHE_ARGUMENT: prepared.get(hf_compat.CACHE_ARGUMENT)}
    last_only = {name: prepared[name] for name in ("logits_to_keep",) if name in prepared}
    for _ in range(2):
        model.forward(input_ids=input_ids[:1], use_cache=prepared["use_cache"], **cache, **last_only)
