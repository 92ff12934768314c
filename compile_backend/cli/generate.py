"""`accelerate-awq generate`."""

import sys
import time
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TextStreamer

from accelerate_awq.cli.options import (
    ActivationsOption,
    DeviceOption,
    Dtype,
    DtypeOption,
    ModelName,
    ModeOption,
    QuantizeFlag,
    find_tokenizer,
    open_model,
)
from accelerate_awq.decoding.engine import warm_up


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # the prompt's, then each new token's

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def summary(self) -> str:
        start, first, *rest = self.times
        rate = f", then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else ""
        return f"{1 + len(rest)} new token{'s' * bool(rest)}: the first in {first - start:.2f} s{rate}"


def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to answer; - reads standard input.")],
    quantize: QuantizeFlag = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to write.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="When sampling.", show_default="the model's")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="When sampling.", show_default="the model's")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    device: DeviceOption = None,
    dtype: DtypeOption = Dtype.auto,
    mode: ModeOption = "reduce-overhead",
    activations: ActivationsOption = None,
) -> None:
    """Stream an answer to standard output, and its speed to standard error."""
    prompt = sys.stdin.read() if prompt == "-" else prompt
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give the text to answer.")
    if not temperature and (top_p is not None or top_k is not None):
        raise ValueError("--top-p and --top-k apply to sampling. Add a --temperature above 0.")
    loaded: Any = open_model(model, quantize, device, dtype, mode, activations)
    if (tokenizer := find_tokenizer(model)) is None:
        raise ValueError(f"{model} has no tokenizer that loads. Copy the tokenizer files from the original model.")

    inputs: Any
    if tokenizer.chat_template and not raw:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    sampling = {"temperature": temperature or None, "top_p": top_p, "top_k": top_k}
    settings = {name: given for name, given in sampling.items() if given is not None}

    warm_up(loaded)  # so that compiling neither interrupts the text nor counts as decoding
    if seed is not None:
        torch.manual_seed(seed)
    streamer = _TimedStreamer(tokenizer)
    loaded.generate(
        **inputs.to(loaded.device),
        max_new_tokens=max_new_tokens,
        do_sample=temperature > 0,
        streamer=streamer,
        **settings,
    )
    print(streamer.summary(), file=sys.stderr)
