"""What the engine needs of a model, also through a multimodal wrapper or an adapter."""

import inspect
from collections.abc import Mapping

from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.model_patches.layers.experts import AwqExperts, has_expert_kernel
from accelerate_awq.model_patches.paged.dynamic_rope import dynamic_ropes, with_frequencies
from accelerate_awq.model_patches.proxies import shallow_copy, with_child
from accelerate_awq.model_patches.training import for_inference

_NO_LIMIT = 1 << 40
_MAX_REFERENCE_TOKENS = 16  # beyond, an eager matmul for each expert beats the reference's one for each pair
_USUAL_CONTEXT = 1 << 20  # of a model whose config names none


class Decoder:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.device, self.dtype = model, model.device, model.dtype
        self.config = model.config.get_text_config(decoder=True)
        self.takes_positions = "position_ids" in inspect.signature(type(model).forward).parameters
        self.dynamic_ropes = dynamic_ropes(model)
        declared = getattr(self.config, "max_position_embeddings", None) or _USUAL_CONTEXT
        # A rotary that changes with the length would change for all rows of a step, so it must not for a sequence.
        self.rope_limit: int = _NO_LIMIT
        if self.dynamic_ropes:
            self.rope_limit = self.config.rope_parameters.get("original_max_position_embeddings") or declared
        self.context_length: int = min(declared, self.rope_limit)
        self.max_traced_prompt = _NO_LIMIT
        has_experts = any(isinstance(module, AwqExperts) for module in model.modules())
        if has_experts and self.device.type != "cpu" and not has_expert_kernel(self.device):
            self.max_traced_prompt = _MAX_REFERENCE_TOKENS

    def proxy(self, frequencies: Mapping[str, Tensor]) -> tuple[PreTrainedModel, "SelectingHead"]:
        """The model with these rotary frequencies, and with a head that computes only the rows it is told to."""
        stock = self.model.get_output_embeddings()
        path = next(path for path, module in self.model.named_modules() if module is stock)
        head = SelectingHead(stock)
        model = with_child(with_frequencies(for_inference(self.model), frequencies), path, head)
        return shallow_copy(model, {"takes_positions": self.takes_positions}), head


class SelectingHead(nn.Module):
    logits_indices: Tensor

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    @property
    def weight(self) -> Tensor | nn.Module:
        """Some models cast the hidden states to its dtype."""
        return self.head.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x.reshape(-1, 1, x.shape[-1]).index_select(0, self.logits_indices))
