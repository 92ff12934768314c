"""The ways in which transformers fuses a block's experts into 3-D parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.torch_compat import PARAMETERS
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.proxies import shallow_copy


@dataclass(frozen=True)
class StockExperts:
    """All of such a block but its weights."""

    shell: nn.Module
    names: tuple[str, ...]  # of an expert's layers in a checkpoint: gate if there is one, up and down
    is_transposed: bool
    is_interleaved: bool  # gate and up take turns, and do not follow each other
    top_k: int | None  # only for Llama 4, whose experts are not told which of them were chosen

    @property
    def weight_names(self) -> tuple[str, str]:
        return "gate_up_proj" if len(self.names) == 3 else "up_proj", "down_proj"

    @property
    def bias_names(self) -> tuple[str, str]:
        return "gate_up_proj_bias" if len(self.names) == 3 else "up_proj_bias", "down_proj_bias"

    def join(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        """The outputs of gate and up, which lie along `dim`, as those of one layer."""
        dim %= parts[0].ndim
        if self.is_interleaved:
            return torch.stack(tuple(parts), dim + 1).flatten(dim, dim + 1)
        return parts[0] if len(parts) == 1 else torch.cat(tuple(parts), dim)

    def split(self, joined: Tensor, dim: int) -> Sequence[Tensor]:
        if self.is_interleaved:
            return joined.unflatten(dim, (-1, 2)).unbind(dim % joined.ndim + 1)
        return joined.chunk(len(self.names) - 1, dim)

    def activate(self, joined: Tensor) -> Tensor:
        if len(self.names) == 3 and self.top_k is None:
            return hf_compat.apply_gate(self.shell, joined)
        first, *rest = self.split(joined, -1)
        active = self.shell.get_submodule("act_fn")(first)
        return active * rest[0] if rest else active

    def layers(self, block: nn.Module) -> list[list[nn.Linear]]:
        """For each expert, linear layers that share `block`'s memory."""
        first, down = (block.get_parameter(name).detach() for name in self.weight_names)
        first, down = (first.mT, down.mT) if self.is_transposed else (first, down)
        weights = [*self.split(first, 1), down]
        biases = [getattr(block, name, None) for name in self.bias_names]
        stacks = [*self.split(biases[0], 1), biases[1]] if biases[0] is not None else [None] * len(weights)
        return [
            [_linear(w[index], None if b is None else b[index]) for w, b in zip(weights, stacks, strict=True)]
            for index in range(len(down))
        ]

    def filled(self, experts: Sequence[Sequence[nn.Linear]], dtype: torch.dtype) -> nn.Module:
        """The inverse of `layers`."""

        def fused(leaf: str) -> tuple[Tensor, Tensor]:
            *firsts, down = (torch.stack([getattr(x, leaf) for x in own]) for own in zip(*experts, strict=True))
            return self.join(firsts, 1), down

        weights = (weight.mT if self.is_transposed else weight for weight in fused("weight"))
        tensors = dict(zip(self.weight_names, weights, strict=True))
        if experts[0][0].bias is not None:
            tensors.update(zip(self.bias_names, fused("bias"), strict=True))
        parameters = {name: nn.Parameter(tensor.to(dtype).contiguous()) for name, tensor in tensors.items()}
        return shallow_copy(self.shell, {PARAMETERS: parameters})


def stock_experts(model: PreTrainedModel) -> dict[str, StockExperts]:
    """The blocks whose experts each compute `down(activate(gate(x), up(x)))`, with or without gates and biases."""
    found, names = {}, hf_compat.expert_names(model)
    for path, block in model.named_modules():
        is_llama4 = type(block).__name__ == "Llama4TextExperts"
        if not (is_llama4 or hasattr(block, "is_transposed")):
            continue
        stock = StockExperts(
            shallow_copy(block, {PARAMETERS: {}}),
            names if getattr(block, "has_gate", True) else names[1:],
            is_transposed=getattr(block, "is_transposed", True),
            is_interleaved=not getattr(block, "is_concatenated", True),
            top_k=model.config.get_text_config(decoder=True).num_experts_per_tok if is_llama4 else None,
        )
        wanted = {*stock.weight_names, *(stock.bias_names if getattr(block, "has_bias", False) else ())}
        is_simple = block.state_dict().keys() == wanted and not getattr(block, "has_post_expert_norm", False)
        if is_simple and (is_llama4 or hf_compat.has_gate_function(block)):
            found[path] = stock
    return found


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach())
    return layer
