"""`accelerate-awq evaluate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from accelerate_awq.cli import options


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
    revision: options.RevisionOption = None,
    trust_remote_code: options.TrustRemoteCodeFlag = False,
) -> None:
    """Report perplexity, KL divergence and top-1 agreement, against the original model."""
    from accelerate_awq.model_patches.loading.pretrained import load_pretrained, usable_device
    from accelerate_awq.model_patches.loading.tokenizer import find_tokenizer
    from accelerate_awq.model_patches.quantize import checked_ids, corpus, longest_window
    from accelerate_awq.model_patches.quantize.quality import compare

    documents, where = corpus.read_documents(text or corpus.HELD_OUT, max_tokens), usable_device(device)
    hub, original_hub = options.hub(revision, trust_remote_code), options.hub(None, trust_remote_code)
    ours = load_pretrained(model, device_map="cpu", **hub)
    original = load_pretrained(against, device_map="cpu", **original_hub)
    if not (ours.can_generate() and original.can_generate()):
        raise ValueError(f"{model} or {against} has no head that predicts tokens. Name two language models.")
    sizes = [each.config.get_text_config(decoder=True).vocab_size for each in (ours, original)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"{model} has {sizes[0]} tokens and {against} {sizes[1]}. Name the model that it was made from."
        )
    tokenizer = find_tokenizer(model, **hub) or options.need_tokenizer(against, original_hub)
    if not (windows := corpus.windows(tokenizer, documents, longest_window(ours, min(window, max_tokens)), max_tokens)):
        raise ValueError(f"{text} has fewer than two tokens. Give a longer text.")
    quality = compare(ours, original, checked_ids(ours, windows), where)
    print(json.dumps(asdict(quality), indent=1) if as_json else quality)
