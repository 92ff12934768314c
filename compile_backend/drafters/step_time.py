"""How long a drafter's pass takes beside its target's step, from their sizes, since no choice may read a clock."""

from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.model_patches.layers.experts import ExpertStack

# What launching one layer's kernels takes, as the bytes that the device would read in that time.
_CPU_LAYER_BYTES = 500_000
_ACCELERATOR_LAYER_BYTES = 50_000_000
_SCREENED_SHARE = 0.4  # of an unquantised head


def relative_cost(drafter: PreTrainedModel, further_parts: Iterable[nn.Module], target: PreTrainedModel) -> float:
    """`further_parts` are what a pass reads outside the drafter's `forward`, such as its head."""
    further_bytes = sum(_own_bytes(module) for part in further_parts for module in part.modules())
    return (step_bytes(drafter) + further_bytes) / step_bytes(target)


def step_bytes(model: PreTrainedModel) -> float:
    """What a step with one row reads, with its launches counted as bytes too."""
    config = model.config.get_text_config(decoder=True)
    head = model.get_output_embeddings()
    total = _own_bytes(head) * (_SCREENED_SHARE if type(head) is nn.Linear else 1)
    for module in model.get_decoder().modules():
        if isinstance(module, ExpertStack):
            total += _own_bytes(module) * (getattr(config, "num_experts_per_tok", None) or 1) / len(module.words)
        elif not isinstance(module, nn.Embedding) and module is not head:
            total += _own_bytes(module)
    layer_bytes = _CPU_LAYER_BYTES if model.device.type == "cpu" else _ACCELERATOR_LAYER_BYTES
    return total + layer_bytes * config.num_hidden_layers


def _own_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)))
