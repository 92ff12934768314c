"""Assistants such as Gemma 4's, whose layers have only queries and attend to the target's cache.

    z = model(pre_projection [E x; h])

`x` is the newest token, and all drafts of a round stand at its position. `h` is the target's last state after its norm,
or `post_projection(z)` for a deeper draft.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from accelerate_awq.drafters import step_time
from accelerate_awq.drafters.draft_model import check_vocabulary, own_copy, vocab_size
from accelerate_awq.drafters.head import HeadInput, SideBySide, final_norm
from accelerate_awq.drafters.rounding import RoundedHead, over_vocabulary, round_layers
from accelerate_awq.engine import Drafter, DraftNetwork, StateInput
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.proxies import shallow_copy, with_child


def is_assistant(model: PreTrainedModel) -> bool:
    return hasattr(model, "pre_projection") and hasattr(model.config, "backbone_hidden_size")


class _ClusteredHead(nn.Module):
    """It scores clusters of tokens, and reads only the best clusters' rows of the weight."""

    members: Tensor

    def __init__(self, embedder: Any, weight: Tensor) -> None:
        super().__init__()
        self.common = embedder.centroids
        self.num_best = embedder.centroid_intermediate_top_k
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("members", embedder.token_ordering.long().view(embedder.num_centroids, -1))

    def forward(self, hidden: Tensor, expects_rare: bool) -> Tensor:
        token_ids = self.members[self.common(hidden).topk(self.num_best).indices].flatten(1)
        scores = (torch.embedding(self.weight, token_ids).float() @ hidden.float()[:, :, None])[:, :, 0]
        return scores.new_full((len(hidden), len(self.weight)), -torch.inf).scatter_(1, token_ids, scores)


class Assistant(Drafter):
    reads_target_cache = True

    def __init__(self, model: PreTrainedModel, name: str, target: PreTrainedModel) -> None:
        self.name = name
        own: Any = own_copy(model)
        embedder = own.masked_embedding
        self._head = RoundedHead(own.lm_head) if embedder is None else _ClusteredHead(embedder, own.lm_head.weight)
        own.masked_embedding = None
        own.lm_head = nn.Identity()
        own.model.embed_tokens = nn.Identity()
        round_layers(own)
        self._model = own
        self.weights = nn.ModuleList([own, self._head])
        self.tapped_layers = (target.config.get_text_config(decoder=True).num_hidden_layers,)

    def network(self, target: PreTrainedModel) -> DraftNetwork:
        own = self._model
        own_input = HeadInput(target.get_input_embeddings(), SideBySide(), own.config.backbone_hidden_size, target)
        own_class: type = type(own)
        attributes = {"__class__": _on_paged_cache(own_class), "cache_layers": _cache_layers(target)}
        model = with_child(shallow_copy(own, attributes), "head_input", own_input)
        head = self._head
        target_norm = final_norm(target)
        num_tokens = vocab_size(target)
        return DraftNetwork(
            model,
            logits=lambda output, expects_rare: over_vocabulary(head(output, expects_rare), num_tokens),
            relative_cost=step_time.relative_cost(own, [own.pre_projection, own.post_projection, head.common], target),
            states=StateInput(own_input.states, lambda tapped: target_norm(tapped[0]), own.post_projection),
        )


def check_assistant(model: PreTrainedModel, name: str, target: PreTrainedModel) -> None:
    check_vocabulary(vocab_size(model), name, target)
    cure = "Give the assistant that was trained for this model."
    own, wanted = model.config.backbone_hidden_size, target.config.get_text_config(decoder=True).hidden_size
    if own != wanted:
        raise ValueError(f"The assistant {name} reads states of {own} features, and the model has {wanted}. {cure}")
    sources = _cache_layers(target)
    layers: Any = target.get_decoder().layers
    for layer in model.get_submodule("model.layers").children():
        attention: Any = layer.self_attn
        kind = attention.layer_type
        if kind not in sources or getattr(layers[sources[kind]].self_attn, "head_dim", None) != attention.head_dim:
            raise ValueError(f"The assistant {name} reads a cache of {kind} that the model does not have. {cure}")


def _cache_layers(target: PreTrainedModel) -> dict[str, int]:
    """For each kind of attention, the last layer that has keys of its own."""
    config = target.config.get_text_config(decoder=True)
    count = config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", None) or 0)
    return {kind: index for index, kind in enumerate((getattr(config, "layer_types", None) or [])[:count])}


@cache
def _on_paged_cache(base: type) -> type:
    def forward(self: Any, input_ids: Tensor, position_ids: Tensor, **kwargs: Any) -> CausalLMOutput:
        """`position_ids` are those of the last cached token, which is the one before the newest."""
        layers = kwargs[CACHE_ARGUMENT].layers
        outputs = self.model(
            inputs_embeds=self.pre_projection(self.head_input(input_ids)),
            position_ids=position_ids + 1,
            attention_mask=dict.fromkeys(self.cache_layers),
            shared_kv_states={kind: layers[index].update(None, None) for kind, index in self.cache_layers.items()},
            use_cache=False,
        )
        return CausalLMOutput(logits=self.lm_head(outputs.last_hidden_state))

    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})
