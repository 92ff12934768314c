"""A model as one call finds it. It may have been moved, cast, adapted or trained since the last."""

import hashlib
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.compiler.fingerprint import Fingerprint, all_modules
from accelerate_awq.config import EngineConfig
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.adapters import LoraAdapters, NotPlainLora
from accelerate_awq.model_patches.layers.packed import PackedModule
from accelerate_awq.model_patches.parallel import ranks


class ModelSnapshot:
    """What takes time is read only when it is first needed."""

    def __init__(self, model: PreTrainedModel, config: EngineConfig, stacks_adapters: bool = False) -> None:
        self.model = model
        self.config = config
        self._modules = all_modules(model)
        for _, module in self._modules:
            if isinstance(module, PackedModule):
                if module.int8 != config.int8_activations:
                    module.int8 = config.int8_activations
                module.bind()
        self.adapters: LoraAdapters | None = None  # if they are a step's data
        self.traced_adapters_reason: str | None = None  # why PEFT's own layers are traced instead
        self.interference: str | None = None
        if stacks_adapters:
            self._read_adapters()
        if self.adapters is None:
            self.interference = _interference(model, self._modules)
        self._checksums: dict[int, int] = {}

    @property
    def eager_reason(self) -> str | None:
        return 'mode is "eager"' if self.config.mode == "eager" else self.interference

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """The step keeps the hidden states after these numbers of layers, for its drafter."""
        has_drafter = self.config.draft is not None and self.config.speculate and self.eager_reason is None
        return self.config.draft.tapped_layers if has_drafter else ()

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Of stacked adapters only the shapes count."""
        if self.adapters is None:
            return Fingerprint(self.model, self._modules)
        fingerprint = Fingerprint(self.model, self.adapters.base_modules)
        fingerprint.facts += self.adapters.shapes.items()
        return fingerprint

    @cached_property
    def no_prefix_cache_reason(self) -> str | None:
        if not self.config.prefix_cache:
            return "prefix_cache=False"
        if self.fingerprint.unread:
            return f"a change in {self.fingerprint.unread[0]} could go unnoticed"
        if self.interference is not None:
            return self.interference
        if any(isinstance(module, nn.Dropout) and module.training and module.p for _, module in self._modules):
            return "the model is in training mode with dropout"
        foreign = self.fingerprint.foreign_packages - {"peft"}  # PEFT keeps all its state in the modules
        return f"a change in what {min(foreign)} computes could go unnoticed" if foreign else None

    @cached_property
    def weights_hash(self) -> bytes:
        """Stands for the values of all tensors, on all ranks."""
        checksums = self.checksums_of([tensor for tensor in self.fingerprint.tensors.values() if not tensor.is_meta])
        everything = ranks.all_gather(checksums) if ranks.is_tensor_parallel(self.model) else checksums
        return hashlib.sha256(repr(everything).encode()).digest()

    def checksums_of(self, tensors: list[Tensor]) -> list[int]:
        for device in {tensor.device for tensor in tensors}:
            new = {id(x): x for x in tensors if x.device == device and id(x) not in self._checksums}
            if new:
                kernels = device_for(device).kernels
                with interrupts.deferred(), (kernels.own_threads or nullcontext)():
                    checksums = kernels.checksums(list(new.values()))
                self._checksums.update(zip(new, checksums, strict=True))
        return [self._checksums[id(tensor)] for tensor in tensors]

    def trace_adapters(self, reason: str) -> None:
        """Leave the adapters to PEFT's own layers after all."""
        self.adapters = None
        self.traced_adapters_reason = reason
        self.interference = _interference(self.model, self._modules)
        for name in ("fingerprint", "no_prefix_cache_reason", "weights_hash"):
            vars(self).pop(name, None)

    def _read_adapters(self) -> None:
        try:
            adapters = LoraAdapters.of(self.model, self._modules)
        except NotPlainLora as error:
            self.traced_adapters_reason = str(error)
            return
        if adapters is not None:
            others = [(path, module) for path, module in self._modules if path not in adapters.layers]
            self.traced_adapters_reason = _interference(self.model, others)
            self.adapters = adapters if self.traced_adapters_reason is None else None


def _interference(model: PreTrainedModel, modules: list[tuple[str, nn.Module]]) -> str | None:
    """What takes part in the model's calls and would be left out of a graph."""
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    if torch_compat.has_global_module_hooks():
        return "a global forward hook is set"
    for path, module in modules:
        if hf_compat.dispatch_hook(module) is not None:
            return "the model is spread or offloaded by a device_map"
        if module is not model and hf_compat.has_foreign_hooks(module):
            return f"{path} has a forward hook"
        if "forward" in vars(module) and getattr(module.forward, "__self__", None) is not module:
            return f"the forward of {path or 'the model'} was replaced"
    return None
