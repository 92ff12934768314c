"""A layer in the form in which it lies in the files."""

from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.torch_compat import PARAMETERS
from accelerate_awq.custom_ops.weights.packing import QuantizedWeight
from accelerate_awq.model_patches.layers.linear import AwqLinear
from accelerate_awq.model_patches.loading.files import Stored
from accelerate_awq.model_patches.loading.plan import LayerPlan


def placeholder(stored: Stored) -> Tensor:
    """An empty tensor of the stored dtype, which stops transformers from casting what it loads there."""
    dtype = stored.dtype if isinstance(stored.dtype, torch.dtype) else None
    return torch.empty(stored.shape, dtype=dtype, device="meta")


def receive(module: nn.Module, tensors: dict[str, Stored], shape: tuple[int, ...]) -> None:
    """Give `module` the stored tensors as parameters. Its `weight` is none: it is there for initialisers to find."""
    getattr(module, PARAMETERS).pop("weight", None)
    vars(module)["weight"] = torch.empty(shape, device="meta")
    for name, stored in tensors.items():
        module.register_parameter(name, nn.Parameter(placeholder(stored), requires_grad=False))


def received(module: nn.Module, path: str, plan: LayerPlan) -> tuple[QuantizedWeight, Tensor | None]:
    return plan.read(path, {name: getattr(module, name).detach() for name in plan.tensors})


class StoredLinear(nn.Module):
    """Receives a layer's tensors from transformers. They are parameters, because accelerate offloads no buffers.

    Only an offloaded layer stays in this form. It is repacked in every call, once its tensors have arrived.
    """

    def __init__(self, path: str, plan: LayerPlan) -> None:
        super().__init__()
        self.path, self.plan = path, plan
        receive(self, plan.tensors, (plan.geometry.outputs, plan.geometry.inputs))

    @property
    def is_offloaded(self) -> bool:
        return any(tensor.is_meta for tensor in self.parameters())

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.repacked().forward(x)
        return result

    def read(self) -> tuple[QuantizedWeight, Tensor | None]:
        """The weight and the bias."""
        return received(self, self.path, self.plan)

    def repacked(self) -> AwqLinear:
        return AwqLinear(*self.read(), self.plan.format).train(self.training)


class Sharding(Protocol):
    """Keeps only a part of each layer as it is read."""

    def plan(self, model: PreTrainedModel) -> None: ...

    def repacked(self, stored: StoredLinear) -> AwqLinear: ...


loading_shards: ContextVar[Sharding | None] = ContextVar("loading_shards", default=None)
