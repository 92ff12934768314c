"""Arguments that several commands share."""

from enum import Enum
from typing import Annotated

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
QuantizeFlag = Annotated[bool, typer.Option("--quantize", help="Round an unquantised model to 4 bits first.")]
DeviceOption = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1.", show_default="the best one")]
DtypeOption = Annotated[Dtype, typer.Option(help="The type of activations and unquantised weights.")]
ModeOption = Annotated[str, typer.Option(help="A torch.compile mode, or eager.")]
ActivationsOption = Annotated[str | None, typer.Option(help="int8 speeds up prompts on a CPU, at some accuracy.")]


def open_model(
    name: str, round_weights: bool, device: str | None, dtype: Dtype, mode: str, activations: str | None
) -> PreTrainedModel:
    model = load(name, mode=mode, activations=activations, dtype=dtype.value, **placed_on(device))
    return quantize(model, method="rtn") if round_weights else model


def find_tokenizer(name: str) -> PreTrainedTokenizerBase | None:
    """None if the checkpoint has none. transformers then fails, or makes up one that knows only special tokens."""
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    return tokenizer if tokenizer("a", add_special_tokens=False)["input_ids"] else None
