"""Packed weights that a model uses other than through a linear layer, as a router or an embedding does.

These become floats as they are loaded.
"""

import torch
from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.torch_compat import PARAMETERS
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.loading.plan import Plan, is_stored
from accelerate_awq.model_patches.loading.stored import receive, received


class Unpacking:
    """Prepares an empty model. transformers cannot tie a weight that it does not load, so `finish` does that."""

    def __init__(self, model: PreTrainedModel, plan: Plan) -> None:
        self._layers = plan.unpacked
        self._dtypes = {path: model.get_parameter(f"{path}.weight").dtype for path in plan.unpacked}
        self._ties: dict[str, str] = {}
        packed = {f"{path}.weight" for path in (*plan.layers, *plan.unpacked)}
        for pair in [pair for pair in model.all_tied_weights_keys.items() if packed.intersection(pair)]:
            del model.all_tied_weights_keys[pair[0]]
            if all(is_stored(name, plan.found) for name in pair):
                untie_embeddings(model)
            else:
                self._ties[pair[0]] = pair[1]
        for path in {name.rpartition(".")[0] for pair in self._ties.items() for name in pair} | set(plan.unpacked):
            tensors = plan.unpacked[path].tensors if path in plan.unpacked else {}
            receive(model.get_submodule(path), tensors, model.get_parameter(f"{path}.weight").shape)

    def finish(self, model: PreTrainedModel) -> None:
        weights = {}
        for path, layer in self._layers.items():
            module = model.get_submodule(path)
            if any(getattr(module, name).is_meta for name in layer.tensors):
                raise CheckpointError(f"{path} is packed, so it cannot be offloaded. Give it a device in device_map.")
            weight, extra_bias = received(module, path, layer)
            if extra_bias is not None:
                raise CheckpointError(f"{path}.bias is not zero, and {type(module).__name__} has no place for it.")
            for name in layer.tensors:
                del getattr(module, PARAMETERS)[name]
            if layer.has_extra_bias:
                module.register_parameter("bias", None)
            slabs = weight.slabs() if weight.order is None else [weight]  # an embedding is large in float32
            values = torch.cat([slab.dequantize().to(self._dtypes[path]) for slab in slabs]).contiguous()
            weights[f"{path}.weight"] = hf_compat.loaded_parameter(values)
        for pair in self._ties.items():
            weights |= dict.fromkeys(pair, next(weights[name] for name in pair if name in weights))
        for name, parameter in weights.items():
            model.get_submodule(name.rpartition(".")[0]).weight = parameter
        model.all_tied_weights_keys |= self._ties


def untie_embeddings(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and getattr(module.config, "tie_word_embeddings", False):
            module.config.tie_word_embeddings = False
