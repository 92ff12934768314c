"""A small model with the target's vocabulary as a drafter."""

import contextlib
import copy

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.torch_compat import BUFFERS, PARAMETERS
from accelerate_awq.drafters import step_time
from accelerate_awq.drafters.rounding import RoundedHead, has_rare_tokens, over_vocabulary, rounded_layer
from accelerate_awq.engine import Drafter, DraftNetwork
from accelerate_awq.model_patches.proxies import with_changes
from accelerate_awq.model_patches.quantize import Settings, quantize_model
from accelerate_awq.model_patches.quantize.progress import Progress

_MAX_PADDING = 1024  # models with one tokenizer may round their embeddings up to different sizes
_INSTALLED_METHODS = ("generate", "generate_batch", "half", "float", "num_parameters", "save_pretrained")


class DraftModel(Drafter):
    """A rounded copy of the user's model."""

    def __init__(self, model: PreTrainedModel, name: str) -> None:
        self.name = name
        self._model = own_copy(model)
        if not getattr(model, "is_quantized", False):
            with Progress() as progress:
                quantize_model(self._model, None, Settings("rtn", None, None, model.device), progress)
        head = self._model.get_output_embeddings()
        self._head: RoundedHead | None = None  # None if the head stays in the model's graph
        if has_rare_tokens(head) and _ends_with_its_head(self._model):
            self._head = RoundedHead(head)
        self._model.set_output_embeddings(rounded_layer(head) if self._head is None else nn.Identity())
        self.weights = nn.ModuleList([self._model] if self._head is None else [self._model, self._head])

    def network(self, target: PreTrainedModel) -> DraftNetwork:
        head = self._head
        num_tokens = vocab_size(target)

        def logits(output: Tensor, expects_rare: bool) -> Tensor:
            return over_vocabulary(output if head is None else head(output, expects_rare), num_tokens)

        cost = step_time.relative_cost(self._model, [] if head is None else [head.common], target)
        return DraftNetwork(self._model, logits, cost)


def check_fit(model: PreTrainedModel, name: str, target: PreTrainedModel) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise ValueError(f"The draft model {name} is not a decoder that generates. Give a small causal language model.")
    check_vocabulary(vocab_size(model), name, target)


def check_vocabulary(own: int, name: str, target: PreTrainedModel) -> None:
    wanted = vocab_size(target)
    if abs(own - wanted) > min(_MAX_PADDING, wanted // 50):
        problem = f"The drafter {name} has {own} tokens, and the model {wanted}."
        raise ValueError(f"{problem} Give one with the same tokenizer, such as a small model of the same family.")


def vocab_size(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config(decoder=True).vocab_size)


def own_copy(model: PreTrainedModel) -> PreTrainedModel:
    """It shares the tensors' memory, and can be changed or moved while `model` stays as it is."""
    own = with_changes(model, _own_tensors)
    for name in _INSTALLED_METHODS:
        vars(own).pop(name, None)
    own.config = copy.copy(model.config)
    return own.eval()


def _own_tensors(module: nn.Module) -> dict[str, object]:
    """New tensor objects over the same memory, since moving a module changes its parameters in place."""
    parameters = getattr(module, PARAMETERS)
    detached = {name: None if x is None else nn.Parameter(x.data, False) for name, x in parameters.items()}
    return {PARAMETERS: detached, BUFFERS: dict(getattr(module, BUFFERS))}


def _ends_with_its_head(model: PreTrainedModel) -> bool:
    """Whether the head can be applied afterwards, which it cannot if the model caps its logits."""
    head = model.get_output_embeddings()
    headless = own_copy(model)
    headless.set_output_embeddings(nn.Identity())
    token_ids = torch.tensor([[vocab_size(model) // 2]], device=model.device)
    with torch.no_grad(), contextlib.suppress(Exception):  # such as a model that asks its head for its weight
        return torch.equal(head(headless(token_ids).logits), model(token_ids).logits)
    return False
