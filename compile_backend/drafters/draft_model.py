"""A small model with the target's vocabulary as a drafter: loading it, and making it as cheap as it can be."""

import copy
import os
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.config import EngineConfig
from accelerate_awq.custom_ops.torch_compat import BUFFERS, PARAMETERS
from accelerate_awq.drafters.model_proposer import ModelProposer
from accelerate_awq.drafters.step_time import step_bytes
from accelerate_awq.engine import EnginePool, Unsupported
from accelerate_awq.model_patches.layers.linear import AwqLinear
from accelerate_awq.model_patches.loading.pretrained import load_pretrained
from accelerate_awq.model_patches.parallel import ranks
from accelerate_awq.model_patches.proxies import with_changes
from accelerate_awq.model_patches.quantize import GROUP_SIZES, Settings, quantize_model
from accelerate_awq.model_patches.quantize.progress import Progress
from accelerate_awq.model_patches.quantize.rounding import round_to_nearest

_MAX_PADDING = 1024  # models with one tokenizer may round their embeddings up to different sizes
_INSTALLED_METHODS = ("generate", "generate_batch", "half", "float", "num_parameters")

_prepared: WeakKeyDictionary[nn.Module, "DraftModel"] = WeakKeyDictionary()


class DraftModel:
    """A rounded copy of the user's model, with an engine of its own. What it gets wrong costs only speed."""

    def __init__(self, model: PreTrainedModel, name: str) -> None:
        self.name = name
        self._model = _rounded(model)
        self._engines = EnginePool(self._model, EngineConfig())

    def __deepcopy__(self, memo: object) -> "DraftModel":
        """Copies of a target share their drafter."""
        return self

    @staticmethod
    def of(given: Any, target: PreTrainedModel) -> "DraftModel":
        """From a model, or a name or path. Raises `ValueError` if it does not fit `target`."""
        if ranks.is_tensor_parallel(target):
            raise ValueError("A model that is split over ranks takes no draft model. Leave `draft` out.")
        if isinstance(given, str | os.PathLike):
            model = load_pretrained(given, dtype=target.dtype, device_map=target.device)
            _check_fit(model, str(given), target)
            return DraftModel(model, str(given))
        if not isinstance(given, PreTrainedModel):
            raise ValueError(f"draft is a {type(given).__name__}. Give a transformers model, or its name or path.")
        name = given.name_or_path or type(given).__name__
        _check_fit(given, name, target)
        if given not in _prepared:
            _prepared[given] = DraftModel(given, name)
        return _prepared[given]

    def open(self, target: PreTrainedModel, prefix_cache: bool) -> ModelProposer:
        if self._model.device != target.device:  # the target has been moved
            nn.Module.to(self._model, target.device)
        self._engines.config = EngineConfig(prefix_cache=prefix_cache, speculate=False, screen=False)
        engine = self._engines.acquire_now()
        if engine.eager_reason is not None:
            self._engines.release(engine)
            raise Unsupported(f"its steps would be eager: {engine.eager_reason}")
        return ModelProposer(
            self.name,
            engine,
            relative_cost=step_bytes(self._model) / step_bytes(target),
            vocab_size=_vocab_size(target),
            release=lambda: self._engines.release(engine),
        )


def _check_fit(model: PreTrainedModel, name: str, target: PreTrainedModel) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise ValueError(f"The draft model {name} is not a decoder that generates. Give a small causal language model.")
    own, wanted = _vocab_size(model), _vocab_size(target)
    if abs(own - wanted) > min(_MAX_PADDING, wanted // 50):
        problem = f"The draft model {name} has {own} tokens, and the model {wanted}."
        raise ValueError(f"{problem} Give one with the same tokenizer, such as a small model of the same family.")


def _vocab_size(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config(decoder=True).vocab_size)


def _rounded(model: PreTrainedModel) -> PreTrainedModel:
    """With its layers and its head in 4 bits. It shares the other tensors' memory, and `model` is not touched."""
    own = with_changes(model, _own_tensors)
    for name in _INSTALLED_METHODS:
        vars(own).pop(name, None)
    own.config = copy.copy(model.config)
    own.eval()
    if not getattr(own, "is_quantized", False):
        with Progress() as progress:
            quantize_model(own, None, Settings("rtn", None, None, own.device), progress)
    head = own.get_output_embeddings()
    if type(head) is nn.Linear and head.out_features % 8 == 0:
        group_size = next((size for size in GROUP_SIZES if head.in_features % size == 0), head.in_features)
        bias = None if head.bias is None else head.bias.detach().half()
        own.set_output_embeddings(AwqLinear(round_to_nearest(head.weight.detach(), group_size), bias).eval())
    return own


def _own_tensors(module: nn.Module) -> dict[str, object]:
    """New tensor objects over the same memory, since moving a module changes its parameters in place."""
    parameters = getattr(module, PARAMETERS)
    detached = {name: None if x is None else nn.Parameter(x.data, False) for name, x in parameters.items()}
    return {PARAMETERS: detached, BUFFERS: dict(getattr(module, BUFFERS))}
