"""Arguments that several commands share."""

from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

import typer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Hub(TypedDict, total=False):
    """Options of `from_pretrained`."""

    revision: str
    trust_remote_code: bool


class Dtype(str, Enum):
    auto = "auto"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="The folder or hub name of a checkpoint, or of a PEFT adapter.")
]
RevisionOption = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.", show_default="main")]
TrustRemoteCodeFlag = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
]
SystemOption = Annotated[str | None, typer.Option(help="A system message to start with.")]
QuantizeFlag = Annotated[
    bool, typer.Option("--quantize", help="First round an unquantised model to 4 bits, without calibration.")
]
DeviceOption = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1.", show_default="the best one")]
DtypeOption = Annotated[Dtype, typer.Option(help="The type of activations and unquantised weights.")]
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


def hub(revision: str | None, trust_remote_code: bool) -> Hub:
    """Without the flag, transformers asks before it runs a model's code."""
    given: Hub = {} if revision is None else {"revision": revision}
    return given | {"trust_remote_code": True} if trust_remote_code else given


def need_tokenizer(name: str, hub: Hub | None = None) -> "PreTrainedTokenizerBase":
    from accelerate_awq.model_patches.loading.tokenizer import find_tokenizer

    if (tokenizer := find_tokenizer(name, **hub or {})) is None:
        raise ValueError(
            f"{name} has no tokenizer that loads. Copy the tokenizer files from the original model, or if they "
            "include Python code, pass --trust-remote-code."
        )
    return tokenizer
