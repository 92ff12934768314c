"""What `accelerate_awq` installs as `model.generate`: the compiled step and the memory that requests share."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Hashable
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq.backend import replays_graphs
from accelerate_awq.custom_ops.cpu.threads import sole_team
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.notices import FallbackWarning
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.decoding import obstacles
from accelerate_awq.decoding.head import ScreenKeeper
from accelerate_awq.decoding.programs import DECODE, DRAFT, PAGED, PROMPT, Program
from accelerate_awq.decoding.request import Request, Tally
from accelerate_awq.decoding.self_check import CURE
from accelerate_awq.decoding.step import CaptureError, CompiledStep
from accelerate_awq.decoding.workspace import Workspace
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.attention import LACKING
from accelerate_awq.model_patches.packed import PackedModule, packed_modules

_MAX_IDLE = 4
_MAX_IDLE_BYTES = 256 << 20  # where no recorded graph needs the addresses
_PLAIN = {"max_new_tokens": 2, "max_length": None, "min_new_tokens": None, "min_length": 0, "stop_strings": None}


class Engine:
    def __init__(self, model: PreTrainedModel, mode: str, screen: bool = True, int8: bool = False) -> None:
        self.model, self.mode, self.int8 = model, mode, int8
        self.screens = ScreenKeeper(screen)
        self.prompt_step, self.paged_step = CompiledStep(PROMPT, mode), CompiledStep(PAGED, mode)
        self.last_batch: str | None = None  # why the last `generate_batch` was not ours, or not compiled
        self._make_steps(own_attention=not hf_compat.uses_attention_interface(model))
        self.foreign_layers: str | None = None  # why another package's 4-bit layers were not taken over
        self.last_request: Tally | None = None
        self._failures: dict[tuple[Program, torch.device, torch.dtype], str] = {}
        self._idle: list[tuple[Hashable, Workspace]] = []
        self._lending = threading.Lock()

    def _make_steps(self, own_attention: bool) -> None:
        self.step = CompiledStep(replace(DECODE, own_attention=own_attention), self.mode)
        self.draft_step = CompiledStep(replace(DRAFT, own_attention=own_attention), self.mode)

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

    def tell_layers(self) -> list[PackedModule]:
        """Each request does this, as layers may have been quantised since the last."""
        layers = list(packed_modules(self.model))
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

    def give_up(self, program: Program, error: CaptureError) -> None:
        """Try the model's own attention next, if ours was at fault; otherwise run `program` eagerly from now on."""
        lacks_feature = LACKING in str(error.__cause__) and not self.step.program.own_attention
        if lacks_feature and program is not PAGED and hf_compat.takes_static_cache(self.model):
            self._make_steps(own_attention=True)
            return
        reason = f"{program.name} could not be compiled ({LACKING if lacks_feature else error})"
        self._failures[program, self.model.device, self.model.dtype] = reason
        warnings.warn(f"accelerate_awq runs eagerly where {reason}", FallbackWarning, stacklevel=2)

    def failure(self, program: Program) -> str | None:
        return self._failures.get((program, self.model.device, self.model.dtype))

    def _kind(self, depth: int) -> Hashable:
        return depth, self.model.device, self.model.dtype, self.replays_graphs

    def _take_back(self, workspace: Workspace) -> None:
        """Where graphs are recorded, a new address means a new recording, so more than one is kept."""
        if workspace.cache.nbytes > _MAX_IDLE_BYTES and not self.replays_graphs:
            return
        with contextlib.suppress(RuntimeError):  # on a broken device, the request's own error says more
            workspace.cache.reset()
            with self._lending:
                self._idle.append((self._kind(len(workspace.cache.slots)), workspace))
                del self._idle[: -_MAX_IDLE if self.replays_graphs else -1]

    def obstacle(self) -> str | None:
        """Why the model, as it is now, cannot decode through the graph."""
        return 'mode is "eager"' if self.mode == "eager" else self.failure(DECODE) or obstacles.in_model(self.model)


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
