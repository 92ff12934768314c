"""What `accelerate_awq` installs as `model.generate`: the compiled step and the memory that requests share."""

import inspect
import warnings
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq import torch_compat
from accelerate_awq.custom_ops.notices import FallbackWarning
from accelerate_awq.decoding.request import Request, Tally
from accelerate_awq.decoding.step import CaptureError, CompiledStep
from accelerate_awq.decoding.workspace import Workspace
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.linear import awq_layers

_PLAIN = {"max_new_tokens": 2, "max_length": None, "min_new_tokens": None, "min_length": 0, "stop_strings": None}


class Engine:
    def __init__(self, model: PreTrainedModel, mode: str) -> None:
        self.model, self.mode = model, mode
        self.step = CompiledStep(mode)
        self.last_request: Tally | None = None
        self._failures: dict[tuple[torch.device, torch.dtype], str] = {}
        self._idle: list[Workspace] = []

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
        return Engine, (self.model, self.mode)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        request = Request(self)
        self.last_request = request.tally
        return self.serve(request, args, kwargs)

    def serve(self, request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for layer in awq_layers(self.model).values():
            layer.bind()
        result = request.run(*args, **kwargs)
        if request.workspace is not None:  # after an exception it is in an unknown state, and is dropped
            request.workspace.cache.reset()
            self._idle = [request.workspace]
        return result

    def borrow_workspace(self, depth: int) -> Workspace:
        """Requests that overlap, in threads or from inside one another, each get their own."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            return Workspace(depth)
        return workspace if len(workspace.cache.slots) == depth else Workspace(depth)

    def give_up(self, error: CaptureError) -> str:
        reason = self._failures[self.model.device, self.model.dtype] = f"the step could not be compiled ({error})"
        warnings.warn(f"accelerate_awq decodes eagerly: {reason}", FallbackWarning, stacklevel=2)
        return reason

    def obstacle(self) -> str | None:
        """Why the model, as it is now, cannot decode through the graph."""
        model = self.model
        if self.mode == "eager":
            return 'mode is "eager"'
        if failure := self._failures.get((model.device, model.dtype)):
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
    for _ in range(2):
        model.forward(input_ids=input_ids[:1], use_cache=prepared["use_cache"], **cache)
