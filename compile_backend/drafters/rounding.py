"""Making a drafter cheap. It may be inexact, so its layers and its head get 4 bits by plain rounding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight
from accelerate_awq.engine import NUM_COMMON_TOKENS
from accelerate_awq.model_patches.layers.experts import pack_experts
from accelerate_awq.model_patches.layers.linear import AwqLinear, dense_layers, is_plain_linear
from accelerate_awq.model_patches.quantize import GROUP_SIZES
from accelerate_awq.model_patches.quantize.rounding import round_to_nearest

_SLAB_ROWS = 4096  # of a head, which is too large to be widened at once
_MIN_RARE_TOKENS = 16384  # fewer are not worth leaving out
_OUTPUT_MULTIPLE = 8


class RoundedHead(nn.Module):
    """A copy of an output head. Of a large vocabulary it reads only the common part, unless it is told otherwise."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.num_tokens = head.out_features
        weight = head.unpack().dequantize() if isinstance(head, AwqLinear) else head.weight
        num_common = NUM_COMMON_TOKENS if has_rare_tokens(head) else self.num_tokens
        self.common = _rounded_rows(weight, head.bias, slice(num_common))
        self.rare = _rounded_rows(weight, head.bias, slice(num_common, None)) if has_rare_tokens(head) else None

    def forward(self, hidden: Tensor, expects_rare: bool) -> Tensor:
        logits: Tensor = self.common(hidden)
        if self.rare is not None and expects_rare:
            logits = torch.cat((logits, self.rare(hidden)), dim=-1)
        return logits[..., : self.num_tokens]


def has_rare_tokens(head: nn.Linear) -> bool:
    return head.out_features >= NUM_COMMON_TOKENS + _MIN_RARE_TOKENS


def over_vocabulary(logits: Tensor, vocab_size: int) -> Tensor:
    """Cut or lengthened to the target's. A token that the drafter has no logit for is never drafted."""
    if logits.shape[-1] == vocab_size:
        return logits.contiguous()
    return F.pad(logits, (0, vocab_size - logits.shape[-1]), value=-torch.inf)


def round_layers(module: nn.Module) -> None:
    """All linear layers but routers, which would pick other experts. Experts must be separate layers."""
    for path, linear in dense_layers(module).items():
        if not path.endswith(".gate") and "router" not in path.split("."):
            module.set_submodule(path, rounded_layer(linear))
    pack_experts(module)


def rounded_layer(linear: nn.Linear) -> nn.Linear:
    """Itself, if 4 bits cannot hold it."""
    if isinstance(linear, AwqLinear) or not is_plain_linear(linear) or linear.out_features % _OUTPUT_MULTIPLE:
        return linear
    return _rounded_rows(linear.weight, linear.bias, slice(None))


def _rounded_rows(weight: Tensor, bias: Tensor | None, rows: slice) -> AwqLinear:
    """With further outputs, if their number does not suit the kernels."""
    weight = weight.detach()[rows]
    num_inputs = weight.shape[1]
    group_size = next((size for size in GROUP_SIZES if num_inputs % size == 0), num_inputs)
    slabs = [
        round_to_nearest(F.pad(slab, (0, 0, 0, -len(slab) % _OUTPUT_MULTIPLE)), group_size)
        for slab in weight.split(_SLAB_ROWS)
    ]
    codes = torch.cat([slab.qweight for slab in slabs], dim=1)
    zeros = torch.cat([slab.zeros for slab in slabs], dim=1)
    scales = torch.cat([slab.scales for slab in slabs], dim=1)
    if bias is not None:
        bias = F.pad(bias.detach()[rows].half(), (0, -len(weight) % _OUTPUT_MULTIPLE))
    return AwqLinear(QuantizedWeight(codes, zeros, scales, group_size), bias).eval()
