"""The public functions."""

import os
from typing import Any, TypeVar

from transformers import PreTrainedModel

from accelerate_awq.backend import MODES
from accelerate_awq.custom_ops.cpu.threads import dismiss_team
from accelerate_awq.decoding.engine import Engine
from accelerate_awq.model_patches.loading.pretrained import load_pretrained, refuse_random_weights
from accelerate_awq.model_patches.quantize import quantize_model
from accelerate_awq.report import describe

Model = TypeVar("Model", bound=PreTrainedModel)


def accelerate_awq(
    model: Model, *, mode: str = "reduce-overhead", activations: str | None = None, screen: bool = True
) -> Model:
    """Make `model.generate` decode through one fused graph. Works in place, and returns `model`.

    Nothing is built or compiled until the first `generate`, so the model can still be moved or cast.

    Args:
        model: A transformers language model, 4-bit or not.
        mode: One of `torch.compile`'s modes, or "eager" to keep our kernels and trace nothing.
        activations: "int8" lets a CPU round the inputs of 4-bit layers to 8 bits, in prompts and large batches.
        screen: Whether a large output head may get an 8-bit copy, which saves time and changes no result.
    """
    _check_options(mode, activations)
    _check_model(model, "accelerate_awq")
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise TypeError(f"{type(model).__name__} is not a decoder that generates. Load it with AutoModelForCausalLM.")
    refuse_random_weights(model)
    engine = Engine.of(model)
    if engine is None and "generate" in vars(model):
        raise ValueError("This model's generate has been replaced. Accelerate it first, or `del model.generate`.")
    if engine is None or engine.mode != mode or engine.model is not model:
        vars(model)["generate"] = engine = Engine(model, mode)
    engine.screens.enabled = screen
    engine.int8 = activations == "int8"
    engine.tell_layers()
    dismiss_team()  # this thread may now wait for another that generates
    return model


def load(
    name_or_path: str | os.PathLike[str],
    *,
    mode: str = "reduce-overhead",
    activations: str | None = None,
    screen: bool = True,
    **options: Any,
) -> PreTrainedModel:
    """`from_pretrained`, then `accelerate_awq`, on the best device unless `device_map` says otherwise.

    Args:
        name_or_path: A checkpoint's folder, or its name on the hub.
        mode, activations, screen: As for `accelerate_awq`.
        options: As for `AutoModelForCausalLM.from_pretrained`.
    """
    _check_options(mode, activations)
    model = load_pretrained(name_or_path, **options)
    return accelerate_awq(model, mode=mode, activations=activations, screen=screen)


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


def _check_options(mode: str, activations: str | None) -> None:
    if activations not in (None, "int8"):
        raise ValueError(f'activations={activations!r} is unknown. Pass "int8", or None for the model\'s own dtype.')
    if mode not in (*MODES, "eager"):
        raise ValueError(f"The mode {mode!r} is unknown. Choose from {', '.join(MODES)} and eager.")


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, PreTrainedModel):
        cure = "Call load(name) instead." if isinstance(model, str | os.PathLike) else "Pass the model inside it."
        raise TypeError(f"{function} takes a transformers model, not a {type(model).__name__}. {cure}")
