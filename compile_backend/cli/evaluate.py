"""`accelerate-awq evaluate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from accelerate_awq.cli import options
from accelerate_awq.model_patches.loading.pretrained import load_pretrained, usable_device
from accelerate_awq.model_patches.quantize import checked_ids, corpus, longest_window
from accelerate_awq.model_patches.quantize.quality import compare


def evaluate(
    model: options.ModelName,
    against: Annotated[str, typer.Option(metavar="ORIGINAL", help="The model that MODEL was made from.")],
    text: Annotated[
        Path | None, typer.Option(help="A text or JSON Lines file.", show_default="the held-out text in this package")
    ] = None,
    window: Annotated[int, typer.Option(min=2, help="Tokens that are read at a time.")] = 1024,
    max_tokens: Annotated[int, typer.Option(min=2, help="Of a longer text, evenly spaced windows count.")] = 8192,
    device: options.DeviceOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Report perplexity, KL divergence and top-1 agreement, against the original model."""
    documents, where = corpus.read_documents(text or corpus.HELD_OUT), usable_device(device)
    ours, original = (load_pretrained(name, device_map="cpu") for name in (model, against))
    sizes = [each.config.get_text_config(decoder=True).vocab_size for each in (ours, original)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"{model} has {sizes[0]} tokens and {against} {sizes[1]}. Name the model that it was made from."
        )
    tokenizer = options.find_tokenizer(model) or options.need_tokenizer(against)
    if not (windows := corpus.windows(tokenizer, documents, longest_window(ours, min(window, max_tokens)), max_tokens)):
        raise ValueError(f"{text} has fewer than two tokens. Give a longer text.")
    quality = compare(ours, original, checked_ids(ours, windows), where)
    print(json.dumps(asdict(quality), indent=1) if as_json else quality)
