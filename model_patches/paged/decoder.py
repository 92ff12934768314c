"""What the engine needs of a model, also through a multimodal wrapper or an adapter."""

import inspect
import math
from collections.abc import Mapping

from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.model_patches.layers.experts import AwqExperts, has_expert_kernel
from accelerate_awq.model_patches.paged.dynamic_rope import dynamic_ropes, with_frequencies
from accelerate_awq.model_patches.paged.long_rope import LongRope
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
        rotaries = dynamic_ropes(model)
        self.long_rope = LongRope.among(rotaries, model)
        self.dynamic_ropes = {} if self.long_rope else rotaries  # these change for all rows of a step
        declared = getattr(self.config, "max_position_embeddings", None) or _USUAL_CONTEXT
        self.rope_limit: int | None = None  # the length after which the frequencies change
        if rotaries:
            self.rope_limit = self.config.rope_parameters.get("original_max_position_embeddings") or declared
        self.context_length: int = declared
        if self.rope_limit is not None and self.long_rope is None:
            self.context_length = min(declared, self.rope_limit)
        self.max_traced_prompt = _NO_LIMIT
        has_experts = any(isinstance(module, AwqExperts) for module in model.modules())
        if has_experts and self.device.type != "cpu" and not has_expert_kernel(self.device):
            self.max_traced_prompt = _MAX_REFERENCE_TOKENS

    def proxy(self, frequencies: Mapping[str, Tensor]) -> tuple[PreTrainedModel, "SelectingHead"]:
        """The model with these rotary frequencies, and with a head that computes only the rows it is told to."""
        stock = self.model.get_output_embeddings()
        path = next(path for path, module in self.model.named_modules() if module is stock)
        head = SelectingHead(stock)
        model = with_child(for_inference(self.model), path, head)
        if self.long_rope is None:
            model = with_frequencies(model, frequencies)
        else:
            model = with_child(model, self.long_rope.path, self.long_rope.stand_in(frequencies))
        return shallow_copy(model, {"takes_positions": self.takes_positions}), head

    def how_to_reach(self, length: int) -> str | None:
        """The change of the config that would allow a text beyond the context, if the rotary is YaRN."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "yarn" or not rope.get("factor"):
            return None
        original = rope["original_max_position_embeddings"]
        change = f"max_position_embeddings to {int(rope['factor'] * original)}"
        if length > rope["factor"] * original:
            factor = math.ceil(length / original)
            change = f"the rotary's factor to {factor}, and max_position_embeddings to {factor * original}"
        return f"in config.json set {change}, with the rotary's original_max_position_embeddings at {original}"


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
