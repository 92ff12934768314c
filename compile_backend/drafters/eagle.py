"""EAGLE-3 heads, in their authors' format and in that of `speculators`.

    g = fc [the target's residual stream after three numbers of layers]
    y = g + attention [input_layernorm(E x(t+1)); hidden_norm(g)]
    o = y + mlp(post_attention_layernorm(y))

A deeper draft takes `o` for `g`. The logits are `lm_head(norm(o))`, over a vocabulary that may be the head's own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from accelerate_awq.drafters import step_time
from accelerate_awq.drafters.draft_model import check_vocabulary, vocab_size
from accelerate_awq.drafters.head import HeadInput, SideBySide, fill, take_out_ends
from accelerate_awq.drafters.rounding import RoundedHead, over_vocabulary, round_layers
from accelerate_awq.engine import Drafter, DraftNetwork, StateInput
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.loading.files import read_headers, read_tensors, weight_files
from accelerate_awq.model_patches.loading.settings import optional_file
from accelerate_awq.model_patches.proxies import with_child

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_FOR_TRAINING = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")


def is_eagle(settings: Mapping[str, Any]) -> bool:
    """By its `config.json`."""
    if "speculators_model_type" in settings:
        return bool(settings["speculators_model_type"] == "eagle3")
    return "draft_vocab_size" in settings or "eagle3" in str(settings.get("architectures")).lower()


@dataclass(frozen=True)
class HeadOptions:
    layer_ids: tuple[int, ...]
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool

    @staticmethod
    def of(settings: Mapping[str, Any], depth: int) -> "HeadOptions":
        given = {**(settings.get("eagle_config") or {}), **{k: x for k, x in settings.items() if x is not None}}
        layer_ids = tuple(given.get(_LAYER_IDS) or (2, depth // 2, depth - 3))
        if not all(type(count) is int and 0 < count <= depth for count in layer_ids):
            raise CheckpointError(f"it reads the states after {list(layer_ids)} layers, and the model has {depth}")
        return HeadOptions(
            layer_ids,
            norm_before_residual=given.get("norm_before_residual", "speculators_model_type" in settings),
            norm_before_fc=given.get("norm_before_fc", False),
            fc_norm=given.get("fc_norm", False),
            norm_output=given.get("norm_output", False),
        )


class _FirstLayer(nn.Module):
    """A stock decoder layer's parts, with an attention that reads the embedding and the state side by side."""

    def __init__(self, stock: Any, config: PreTrainedConfig, norm_before_residual: bool) -> None:
        super().__init__()
        self.norm_before_residual = norm_before_residual
        self.input_layernorm = stock.input_layernorm
        self.hidden_norm = type(stock.input_layernorm)(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = stock.self_attn
        self.post_attention_layernorm = stock.post_attention_layernorm
        self.mlp = stock.mlp
        for name in ("q_proj", "k_proj", "v_proj"):
            narrow = getattr(self.self_attn, name)
            wide = nn.Linear(2 * config.hidden_size, narrow.out_features, bias=narrow.bias is not None)
            setattr(self.self_attn, name, wide)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        embeddings, states = (half.contiguous() for half in hidden_states.chunk(2, dim=-1))
        normed = self.hidden_norm(states)
        attended, _ = self.self_attn(torch.cat((self.input_layernorm(embeddings), normed), dim=-1), **kwargs)
        residual = (normed if self.norm_before_residual else states) + attended
        output: Tensor = residual + self.mlp(self.post_attention_layernorm(residual))
        return output


class _Parts(nn.Module):
    """Under the checkpoints' names."""

    d2t: Tensor | None

    def __init__(self, decoder: Any, options: HeadOptions, target_width: int, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        config = decoder.config
        count = len(options.layer_ids)

        def norm(width: int) -> nn.Module:
            made: nn.Module = type(decoder.norm)(width, eps=config.rms_norm_eps)
            return made

        self.layers = decoder.layers
        self.norm = decoder.norm
        self.input_norm = norm(count * target_width) if options.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(norm(target_width) if options.fc_norm else nn.Identity() for _ in range(count))
        self.fc = nn.Linear(count * target_width, config.hidden_size, bias=False)
        has_embedding = "embed_tokens.weight" in tensors or config.hidden_size != target_width
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size) if has_embedding else None
        num_tokens = len(tensors["d2t"]) if "d2t" in tensors else config.vocab_size
        self.lm_head: nn.Module = nn.Linear(config.hidden_size, num_tokens, bias=False)
        self.register_buffer("d2t", torch.empty(num_tokens, dtype=torch.long) if "d2t" in tensors else None)

    def from_target(self, tapped: list[Tensor]) -> Tensor:
        parts = self.input_norm(torch.cat(tapped, dim=-1)).chunk(len(tapped), dim=-1)
        fused: Tensor = self.fc(torch.cat([norm(x) for norm, x in zip(self.fc_norm, parts, strict=True)], dim=-1))
        return fused


class EagleHead(Drafter):
    def __init__(self, name: str, settings: Mapping[str, Any], target: PreTrainedModel) -> None:
        self.name = name
        config = _layer_config(settings, target)
        check_vocabulary(config.vocab_size, name, target)
        try:
            self._load(config, settings, target)
        except CheckpointError as error:
            problem = f"The EAGLE-3 head {name} does not fit {type(target).__name__}: {error}."
            raise CheckpointError(f"{problem} Give the head that was trained for this model.") from error

    def network(self, target: PreTrainedModel) -> DraftNetwork:
        parts = self._parts
        embedding = parts.embed_tokens or target.get_input_embeddings()
        own_input = HeadInput(embedding, SideBySide(), self._model.config.hidden_size, target)
        model = with_child(self._model, self._input_path, own_input)
        num_tokens = vocab_size(target)
        token_ids = None if parts.d2t is None else parts.d2t + torch.arange(len(parts.d2t), device=target.device)

        def logits(output: Tensor, expects_rare: bool) -> Tensor:
            own: Tensor = parts.lm_head(parts.norm(output), expects_rare)
            if token_ids is None:
                return over_vocabulary(own, num_tokens)
            return own.new_full((len(own), num_tokens), -torch.inf).index_copy_(1, token_ids[: own.shape[1]], own)

        from_output = parts.norm if self._options.norm_output else nn.Identity()
        cost = step_time.relative_cost(model, [parts.lm_head.get_submodule("common")], target)
        return DraftNetwork(model, logits, cost, StateInput(own_input.states, parts.from_target, from_output))

    def _load(self, config: PreTrainedConfig, settings: Mapping[str, Any], target: PreTrainedModel) -> None:
        if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
            raise CheckpointError("its rotary turns only part of each head, which is not supported")
        text = target.config.get_text_config(decoder=True)
        self._options = HeadOptions.of(settings, text.num_hidden_layers)
        tensors = _read(self.name)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=target.dtype)
            decoder = model.get_decoder()
            decoder.layers[0] = _FirstLayer(decoder.layers[0], config, self._options.norm_before_residual)
            parts = _Parts(decoder, self._options, text.hidden_size, tensors)
        self._input_path = take_out_ends(model)
        decoder.norm = nn.Identity()
        decoder.rotary_emb = type(decoder.rotary_emb)(config).to(target.device)
        fill(parts, tensors, {}, target)
        if parts.d2t is not None:
            token_ids = parts.d2t.cpu() + torch.arange(len(parts.d2t))
            if int(token_ids.min()) < 0 or int(token_ids.max()) >= vocab_size(target):
                raise CheckpointError("its d2t names tokens that the model does not have")
        assert isinstance(parts.lm_head, nn.Linear)
        parts.lm_head = RoundedHead(parts.lm_head)
        round_layers(parts)
        self._model = model
        self._parts = parts
        self.weights = nn.ModuleList([model, parts]).eval()
        self.tapped_layers = self._options.layer_ids


def _layer_config(settings: Mapping[str, Any], target: PreTrainedModel) -> PreTrainedConfig:
    """The layer is Llama's, or Qwen3's where the config says so. It goes as far as the model does."""
    given = dict(settings.get("transformer_layer_config") or settings)
    kind = "qwen3" if given.pop("model_type", None) == "qwen3" and "transformer_layer_config" in settings else "llama"
    for name in ("auto_map", "architectures", "quantization_config"):
        given.pop(name, None)
    config = AutoConfig.for_model(kind, **given | {"tie_word_embeddings": False, "use_cache": True})
    context = getattr(target.config.get_text_config(decoder=True), "max_position_embeddings", 0)
    if config.rope_parameters["rope_type"] == "default":
        config.max_position_embeddings = max(config.max_position_embeddings, context)
    return config


def _read(name: str) -> dict[str, Tensor]:
    files = weight_files(Path(name)) if Path(name).is_dir() else []
    for entry in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if not files and (file := optional_file(name, entry, {})) is not None:
            files = [file]
    if not files:
        raise CheckpointError(f"it has no {SAFE_WEIGHTS_NAME}")
    tensors = read_tensors(read_headers(files))
    renamed = {key.removeprefix("model.").replace("midlayer.", "layers.0."): x for key, x in tensors.items()}
    return {key: tensor for key, tensor in renamed.items() if key not in _FOR_TRAINING}
