"""The public functions."""

import os
from typing import Any, TypeVar

from transformers import PreTrainedModel

from accelerate_awq.backend import MODES
from accelerate_awq.decoding.engine import Engine
from accelerate_awq.model_patches.loading.pretrained import load_pretrained, refuse_random_weights
from accelerate_awq.model_patches.quantize import quantize_model
from accelerate_awq.report import describe

Model = TypeVar("Model", bound=PreTrainedModel)


def accelerate_awq(model: Model, *, mode: str = "reduce-overhead") -> Model:
    """Make `model.generate` decode through one fused graph. Works in place, and returns `model`.

    Nothing is built or compiled until the first `generate`, so the model can still be moved or cast.

    Args:
        model: A transformers language model, 4-bit or not.
        mode: One of `torch.compile`'s modes, or "eager" to keep our kernels and trace nothing.
    """
    check_mode(mode)
    _check_model(model, "accelerate_awq")
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise TypeError(f"{type(model).__name__} is not a decoder that generates. Load it with AutoModelForCausalLM.")
    refuse_random_weights(model)
    engine = Engine.of(model)
    if engine is None and "generate" in vars(model):
        raise ValueError("This model's generate has been replaced. Accelerate it first, or `del model.generate`.")
    if engine is None or engine.mode != mode or engine.model is not model:
        vars(model)["generate"] = Engine(model, mode)
    return model


def load(name_or_path: str | os.PathLike[str], *, mode: str = "reduce-overhead", **options: Any) -> PreTrainedModel:
    """`from_pretrained`, then `accelerate_awq`, on the best device unless `device_map` says otherwise.

    Args:
        name_or_path: A checkpoint's folder, or its name on the hub.
        mode: As for `accelerate_awq`.
        options: As for `AutoModelForCausalLM.from_pretrained`.
    """
    check_mode(mode)
    return accelerate_awq(load_pretrained(name_or_path, **options), mode=mode)


def quantize(model: Model, tokenizer: Any = None, *, method: str, group_size: int | None = None) -> Model:
    """Store the decoder's linear layers in 4 bits. Works in place, and returns `model`.

    Args:
        model: An unquantised transformers model.
        tokenizer: For methods that calibrate on text. "rtn" does not.
        method: "rtn" rounds each weight to the nearest value.
        group_size: How many inputs share a scale, or -1 for all. By default the largest of 128, 64 and 32 that fits.
    """
    _check_model(model, "quantize")
    refuse_random_weights(model)
    quantize_model(model, method, group_size)
    return model


def explain(model: PreTrainedModel) -> str:
    """The device, format, kernels, fusions and graphs that `model` runs with, and each fallback with its reason.

    An accelerated model decodes one token for this, which compiles its step if `generate` has not done so yet.
    """
    _check_model(model, "explain")
    return describe(model)


def check_mode(mode: str) -> None:
    if mode not in (*MODES, "eager"):
        raise ValueError(f"The mode {mode!r} is unknown. Choose from {', '.join(MODES)} and eager.")


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, PreTrainedModel):
        cure = "Call load(name) instead." if isinstance(model, str | os.PathLike) else "Pass the model inside it."
        raise TypeError(f"{function} takes a transformers model, not a {type(model).__name__}. {cure}")
