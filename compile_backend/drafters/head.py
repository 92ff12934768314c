"""What all heads share. A head is a decoder of a few layers, which reads a hidden state beside each token."""

from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.engine import MAX_PASS_TOKENS
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.layers.linear import AwqLinear, is_plain_linear
from accelerate_awq.model_patches.loading.plan import listed


class HeadInput(nn.Module):
    """Stands in the place of a decoder's embedding. The engine puts each token's state in a row of `states`."""

    states: Tensor

    def __init__(self, embedding: nn.Module, join: nn.Module, width: int, target: PreTrainedModel) -> None:
        super().__init__()
        self.embedding = embedding
        self.join = join
        self.register_buffer("states", torch.ones(MAX_PASS_TOKENS, width, dtype=target.dtype, device=target.device))

    def forward(self, input_ids: Tensor) -> Tensor:
        rows, columns = input_ids.shape
        states = self.states.narrow(0, 0, rows * columns).view(rows, columns, -1)
        joined: Tensor = self.join(self.embedding(input_ids), states)
        return joined


class SideBySide(nn.Module):
    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        return torch.cat((embeddings, states), dim=-1)


def take_out_ends(model: PreTrainedModel) -> str:
    """Remove a decoder's embedding and head, so that its logits are its hidden states. Returns the embedding's path."""
    embedding = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is embedding)
    model.set_submodule(path, nn.Identity())
    model.set_output_embeddings(nn.Identity())
    return path


def final_norm(model: PreTrainedModel) -> nn.Module:
    norms = [child for child in model.get_decoder().children() if type(child).__name__.endswith("Norm")]
    if not norms:
        raise ValueError(f"{type(model).__name__} has no final norm")
    return norms[0]


def fill(
    module: nn.Module, tensors: Mapping[str, Tensor], packed: Mapping[str, AwqLinear], target: PreTrainedModel
) -> None:
    """Give an empty module these values and 4-bit layers, on the target's device. Raises unless they fit exactly."""
    tensors = dict(tensors)
    children = dict(module.named_modules())
    for path, layer in packed.items():
        empty = children.get(path)
        if isinstance(empty, nn.Linear) and is_plain_linear(empty) and empty.weight.shape == layer.weight.shape:
            module.set_submodule(path, layer.to(target.device))
        else:  # a router, or a fault that is named below
            tensors[f"{path}.weight"] = layer.unpack().dequantize()
    wanted = {name: x for name, x in chain(module.named_parameters(), module.named_buffers()) if x.is_meta}
    if missing := sorted(wanted.keys() - tensors.keys()):
        raise CheckpointError(f"it lacks {listed(missing)}")
    if unexpected := sorted(tensors.keys() - wanted.keys()):
        raise CheckpointError(f"it holds {listed(unexpected)}, for which it has no place")
    for name, empty_tensor in wanted.items():
        owner, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(owner), leaf, _checked(name, tensors[name], empty_tensor, target))


def _checked(name: str, tensor: Tensor, empty: Tensor, target: PreTrainedModel) -> Tensor:
    if tensor.shape != empty.shape:
        raise CheckpointError(f"{name} has the shape {list(tensor.shape)}, not {list(empty.shape)}")
    if tensor.is_floating_point() != empty.is_floating_point():
        raise CheckpointError(f"{name} is {tensor.dtype}")
    is_parameter = isinstance(empty, nn.Parameter)
    tensor = tensor.to(target.device, target.dtype if is_parameter else None)  # a router's bias must stay precise
    if not bool(tensor.isfinite().all()):
        raise CheckpointError(f"{name} holds NaN, infinity or values beyond {tensor.dtype}")
    return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
