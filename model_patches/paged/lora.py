"""What stands for PEFT's LoRA layers in a step: all adapters in one stack, of which each token takes its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops import ops
from accelerate_awq.model_patches.paged.decoder import SelectingHead
from accelerate_awq.model_patches.paged.forward_batch import ForwardBatch
from accelerate_awq.model_patches.proxies import with_child


@dataclass(eq=False)
class Stack:
    """One layer's adapters. A lower rank is padded with zeros."""

    a: Tensor  # [slots, rank, inputs], times the adapter's scale
    b: Tensor  # [slots, outputs, rank]


class CurrentBatch:
    """A model hands its layers nothing but their input, so they find the tokens' adapters here."""

    batch: ForwardBatch


class StackedLora(nn.Module):
    def __init__(self, adapted: Any, stack: Stack, current: CurrentBatch, is_head: bool) -> None:
        """`adapted` is PEFT's layer. A head sees only the tokens that need logits."""
        super().__init__()
        self.base_layer = adapted.base_layer
        self.in_features = adapted.in_features
        self.out_features = adapted.out_features
        self.stack = stack
        self.current = current
        self.is_head = is_head

    @property
    def weight(self) -> Any:
        """Some models ask for its dtype."""
        return self.base_layer.weight

    def forward(self, x: Tensor) -> Tensor:
        batch = self.current.batch
        ids = batch.adapter_ids
        assert ids is not None
        if self.is_head:
            ids = ids.gather(0, batch.logits_indices)
        if not torch.compiler.is_compiling() and x.numel() != len(ids) * self.in_features:  # as in an expert
            raise NotImplementedError("an adapted layer does not get one row for each token")
        base = self.base_layer(x)
        result: Tensor = ops.add_lora(x, None, 0.0, 0.0, [base], [self.stack.a], [self.stack.b], [1.0], None, ids)[0]
        return result


def with_stacks(proxy: PreTrainedModel, stacks: Mapping[str, Stack], current: CurrentBatch) -> PreTrainedModel:
    """`Decoder.proxy` with our layers at these paths."""
    for path, stack in stacks.items():
        layer = proxy.get_submodule(path)
        if isinstance(layer, SelectingHead):
            layer.head = StackedLora(layer.head, stack, current, is_head=True)
        else:
            proxy = with_child(proxy, path, StackedLora(layer, stack, current, is_head=False))
    return proxy
