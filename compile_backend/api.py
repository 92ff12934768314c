"""The public functions."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.config import OPTION_NAMES, EngineConfig
from accelerate_awq.custom_ops.cpu.threads import release_team, release_team_before_forks
from accelerate_awq.drafters.choice import drafter_for
from accelerate_awq.engine import EnginePool, FusedForward, release_all_graphs
from accelerate_awq.generation.batch import GenerateBatch
from accelerate_awq.generation.generate import Generate
from accelerate_awq.model_patches.heads import is_for_forward_only
from accelerate_awq.model_patches.layers.packed import packed_modules
from accelerate_awq.model_patches.loading.layer_replacement import replace_foreign_layers
from accelerate_awq.model_patches.loading.pretrained import load_pretrained, refuse_random_weights, usable_device
from accelerate_awq.model_patches.loading.registry import register
from accelerate_awq.model_patches.methods import install_methods
from accelerate_awq.model_patches.parallel.loading import load_shard
from accelerate_awq.model_patches.quantize import Settings, quantize_model
from accelerate_awq.model_patches.quantize.progress import Progress
from accelerate_awq.report import describe

Model = TypeVar("Model", bound=nn.Module)

register()


def accelerate_awq(model: Model, **options: Any) -> Model:
    """Make `model.generate` decode through one fused graph. Works in place, and returns `model`.

    Nothing is built or compiled until the first `generate`, so the model can still be moved or cast.
    A decoder with no head or with a classifier's gets a fused `forward` instead.

    Args:
        model: A transformers language model, 4-bit or not, or a PEFT model around one.
        options: The fields of `accelerate_awq.config.EngineConfig`, such as `mode`, `prefix_cache` and `speculate`.
    """
    config = EngineConfig.of(options)
    inner = _inner(model, "accelerate_awq")
    generates = inner.can_generate() and not inner.config.is_encoder_decoder
    if not generates and not is_for_forward_only(inner):
        cure = "Load it with AutoModelForCausalLM, AutoModelForSequenceClassification or AutoModel."
        raise TypeError(f"{type(inner).__name__} is not a decoder for text. {cure}")
    refuse_random_weights(inner)
    if generates:
        _install_generate(inner, config)
    else:
        FusedForward.install(inner, config)
        install_methods(inner)
    for layer in packed_modules(inner):
        layer.int8 = config.int8_activations
    release_team()  # this thread may now wait for another that generates
    release_team_before_forks()
    return model


def load(name_or_path: str | os.PathLike[str], *, tensor_parallel: bool = False, **options: Any) -> PreTrainedModel:
    """`from_pretrained`, then `accelerate_awq`, on the best device unless `device_map` says otherwise.

    Args:
        name_or_path: A checkpoint's folder, or its name on the hub.
        tensor_parallel: Keep only this rank's part of the layers. All ranks must make the same calls.
        options: Those of `accelerate_awq`, and those of `AutoModelForCausalLM.from_pretrained`.
    """
    ours = {name: options.pop(name) for name in OPTION_NAMES if name in options}
    EngineConfig.of(ours)  # so that a mistake shows before the model has loaded
    model = (load_shard if tensor_parallel else load_pretrained)(name_or_path, **options)
    return accelerate_awq(model, **ours)


def quantize(
    model: Model,
    tokenizer: Any = None,
    *,
    method: str = "awq",
    group_size: int | None = None,
    calibration: Sequence[str | list[dict[str, Any]]] | None = None,
    device: str | torch.device | None = None,
) -> Model:
    """Store the decoder's linear layers in 4 bits. Works in place, and returns `model`.

    Args:
        model: An unquantised transformers model.
        tokenizer: The model's. With it the result is also judged on held-out text: see `explain`.
        method: "awq" calibrates on text. "rtn" rounds each weight to the nearest value, and needs no tokenizer.
        group_size: How many inputs share a scale, or -1 for all. By default the largest of 128, 64 and 32 that fits.
        calibration: Texts, or lists of chat messages. By default those that come with this package.
        device: Where one block at a time is worked on. By default the best device; the model itself stays where it is.
    """
    inner = _inner(model, "quantize")
    refuse_random_weights(inner)
    where = usable_device(device or (None if inner.device.type in ("cpu", "meta") else inner.device))
    with Progress() as progress:
        quantize_model(inner, tokenizer, Settings(method, group_size, calibration, where), progress)
    return model


def explain(model: nn.Module) -> str:
    """The device, format, kernels, fusions and graphs that `model` runs with, and each fallback with its reason.

    An accelerated model decodes a few tokens for this, which compiles its step if `generate` has not done so yet.
    """
    return describe(_inner(model, "explain"))


def release_graphs() -> None:
    """Destroy the CUDA or HIP graphs of all models, while none is generating. A later `generate` records them again.

    Call this before your own `destroy_process_group()`, which waits for as long as a graph holds a collective.
    """
    release_all_graphs()


def _install_generate(model: PreTrainedModel, config: EngineConfig) -> None:
    config = replace(config, draft=drafter_for(model, config))
    generate = Generate.of(model)
    if generate is None and "generate" in vars(model):
        raise ValueError("This model's generate has been replaced. Accelerate it first, or `del model.generate`.")
    if generate is None or generate.model is not model:
        generate = Generate(EnginePool(model, config), foreign_layers=replace_foreign_layers(model))
        vars(model).update(generate=generate, generate_batch=GenerateBatch(generate))
        install_methods(model)
    generate.engines.config = config


def _inner(model: Any, function: str) -> PreTrainedModel:
    if isinstance(model, nn.Module) and hasattr(type(model), "get_base_model"):  # PEFT's wrapper
        model = cast(Any, model).get_base_model()
    if not isinstance(model, PreTrainedModel):
        cure = "Call load(name) instead." if isinstance(model, str | os.PathLike) else "Pass the model inside it."
        raise TypeError(f"{function} takes a transformers model, not a {type(model).__name__}. {cure}")
    return model
