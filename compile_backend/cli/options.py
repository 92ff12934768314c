"""Arguments that several commands share."""

import os
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from accelerate_awq.api import load, quantize
from accelerate_awq.model_patches.loading.pretrained import placed_on


class Dtype(str, Enum):
    auto = "auto"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint's folder, or its name on the hub.")]
QuantizeFlag = Annotated[
    bool, typer.Option("--quantize", help="First round an unquantised model to 4 bits, without calibration.")
]
DeviceOption = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1.", show_default="the best one")]
DtypeOption = Annotated[Dtype, typer.Option(help="The type of activations and unquantised weights.")]
ModeOption = Annotated[str, typer.Option(help="A torch.compile mode, or eager.")]
ActivationsOption = Annotated[str | None, typer.Option(help="int8 speeds up prompts on a CPU, at some accuracy.")]
PrefixCacheFlag = Annotated[bool, typer.Option(help="Reuse what was computed for a text that begins the same.")]
Destination = Annotated[Path, typer.Argument(metavar="DST", help="A folder that is new or empty.")]
OverwriteFlag = Annotated[
    bool, typer.Option("--overwrite", help="Replace the model in DST, once the new one is whole. Other files stay.")
]
MaxNewTokensOption = Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")]
TemperatureOption = Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")]
TopPOption = Annotated[float | None, typer.Option(min=0, max=1, help="When sampling.", show_default="the model's")]
TopKOption = Annotated[int | None, typer.Option(min=0, help="When sampling.", show_default="the model's")]
SeedOption = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]


def numbers(option: str, text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"{option} is {text!r}. Give positive whole numbers with commas, such as 1,4.")
    return list(map(int, parts))


def sampling_settings(temperature: float, top_p: float | None, top_k: int | None) -> dict[str, Any]:
    if not temperature and (top_p is not None or top_k is not None):
        raise ValueError("--top-p and --top-k apply to sampling. Add a --temperature above 0.")
    settings = {"do_sample": temperature > 0, "temperature": temperature or None, "top_p": top_p, "top_k": top_k}
    return {name: given for name, given in settings.items() if given is not None}


def open_model(
    name: str,
    round_weights: bool,
    device: str | None,
    dtype: Dtype,
    mode: str,
    activations: str | None,
    prefix_cache: bool = True,
) -> PreTrainedModel:
    model = load(
        name, mode=mode, activations=activations, prefix_cache=prefix_cache, dtype=dtype.value, **placed_on(device)
    )
    return quantize(model, method="rtn") if round_weights else model


def need_tokenizer(name: str) -> PreTrainedTokenizerBase:
    if (tokenizer := find_tokenizer(name)) is None:
        raise ValueError(f"{name} has no tokenizer that loads. Copy the tokenizer files from the original model.")
    return tokenizer


def find_tokenizer(name: str) -> PreTrainedTokenizerBase | None:
    """None if the checkpoint has none. transformers then fails, or makes up one that knows only special tokens."""
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(os.path.expanduser(name))
    except (OSError, ValueError, TypeError, ImportError):
        return None
    return tokenizer if tokenizer("a", add_special_tokens=False)["input_ids"] else None
