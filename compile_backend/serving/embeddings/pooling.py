"""From a text's hidden states to its vector, by the modules that its sentence-transformers config lists."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.loading.sentence_config import Json, SentenceConfig, Stage

Transform = Callable[[Tensor], Tensor]

# Each takes the states of the tokens that count, and their places in the text from 1.
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, places: states[0],
    "max": lambda states, places: states.amax(0),
    "mean": lambda states, places: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, places: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, places: places @ states / places.sum(),
    "lasttoken": lambda states, places: states[-1],
}
# Older configs have a switch for each mode. Their order is that of the vector's parts.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLED = "sentence_embedding"


class Pooler:
    """Computes in float32."""

    def __init__(self, config: SentenceConfig, device: torch.device) -> None:
        if not config.stages or config.stages[0].kind != "Pooling":
            raise unsupported("no Pooling module after the transformer")
        pooling, *later = config.stages
        self.modes = _modes(pooling.settings)
        self.includes_prompt = bool(pooling.settings.get("include_prompt", True))
        self.normalizes = bool(later) and later[-1].kind == "Normalize"
        self._transforms = [_transform(stage, device) for stage in later if stage.kind != "Dropout"]
        self._width: int | None = config.model.get("truncate_dim")

    def __call__(self, states: list[Tensor], skipped: list[int]) -> Tensor:
        """`[texts, features]`, from each text's `[tokens, features]` without its first `skipped` tokens."""
        vectors = torch.stack([self._pooled(own, first) for own, first in zip(states, skipped, strict=True)])
        for transform in self._transforms:
            vectors = transform(vectors)
        return vectors[:, : self._width]

    def _pooled(self, states: Tensor, first: int) -> Tensor:
        places = torch.arange(first + 1, len(states) + 1, dtype=torch.float32, device=states.device)
        return torch.cat([_MODES[mode](states[first:].float(), places) for mode in self.modes])


def unsupported(what: str) -> CheckpointError:
    return CheckpointError(f"The model's sentence-transformers config has {what}. Run it with that package instead.")


def _modes(settings: Json) -> list[str]:
    if not settings:
        raise CheckpointError("The model's Pooling module has no config.json. Copy its folder from the original model.")
    named = settings.get("pooling_mode") or [mode for switch, mode in _SWITCHES.items() if settings.get(switch)]
    modes = [named] if isinstance(named, str) else list(named) or ["mean"]
    for mode in modes:
        if mode not in _MODES:
            raise unsupported(f"the pooling mode {mode!r}")
    return modes


def _transform(stage: Stage, device: torch.device) -> Transform:
    features = {stage.settings.get(key) or _POOLED for key in ("module_input_name", "module_output_name")}
    if features != {_POOLED} or stage.settings.get("use_residual"):
        raise unsupported(f"a {stage.kind} module with a residual, or on other features than the pooled ones")
    if stage.kind == "Normalize":
        return partial(F.normalize, dim=-1)
    if stage.kind == "Dense":
        return _dense(stage, device)
    raise unsupported(f"a module of the kind {stage.kind}")


def _dense(stage: Stage, device: torch.device) -> Transform:
    if stage.weights is None:
        raise CheckpointError("A Dense module of the model has no weights. Copy its folder from the original model.")
    is_safetensors = stage.weights.suffix == ".safetensors"
    tensors = load_file(stage.weights) if is_safetensors else torch.load(stage.weights, "cpu", weights_only=True)
    tensors = {name: tensor.to(device, torch.float32) for name, tensor in tensors.items()}
    name = stage.settings.get("activation_function", "torch.nn.Tanh")
    kind = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)) or tensors.keys() - {
        "linear.weight",
        "linear.bias",
    }:
        raise unsupported(f"a Dense module with the activation {name}")
    activation = kind()
    return lambda x: activation(F.linear(x, tensors["linear.weight"], tensors.get("linear.bias")))
