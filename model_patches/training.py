"""What trainers leave on a model for the sake of gradients and losses. Generating needs none of it."""

from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.proxies import shallow_copy, with_changes


def for_inference(model: PreTrainedModel) -> PreTrainedModel:
    """A proxy without gradient checkpointing, its hooks, or a trainer's wrappers around `forward`."""
    proxy = shallow_copy(with_changes(model, _without_checkpointing))
    if hf_compat.has_trainer_forward(model):
        del vars(proxy)["forward"]
    return proxy


def _without_checkpointing(module: nn.Module) -> dict[str, object]:
    changes = torch_compat.without_forward_hooks(module, _is_left_out)
    if getattr(module, "gradient_checkpointing", False):
        changes["gradient_checkpointing"] = False
    return changes


def _is_left_out(hook: object) -> bool:
    """PEFT's `adapter_names` fit only the caller's own batch. The engine takes them from its requests."""
    return hf_compat.is_input_gradient_hook(hook) or hf_compat.adapter_names_in(hook) is not None
