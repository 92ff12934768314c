"""`accelerate-awq generate`."""

import sys
from typing import Annotated, Any

import typer

from accelerate_awq.cli import images, options
from accelerate_awq.cli.model_options import ModelOptions, with_model_options


@with_model_options()
def generate(
    model: options.ModelName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to answer; - reads standard input.")],
    max_new_tokens: options.MaxNewTokensOption = 256,
    temperature: options.TemperatureOption = 0,
    top_p: options.TopPOption = None,
    top_k: options.TopKOption = None,
    seed: options.SeedOption = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    system: options.SystemOption = None,
    image: images.ImageOption = None,
    image_settings: images.ImageSettingsOption = None,
    *,
    loading: ModelOptions,
) -> None:
    """Stream an answer to standard output, and its speed to standard error."""
    import torch
    from transformers import BatchEncoding

    from accelerate_awq.cli.streaming import TimedStreamer, end_tokens
    from accelerate_awq.generation.chat_template import ChatTemplate, image_mark
    from accelerate_awq.generation.generate import warm_up

    prompt = sys.stdin.read() if prompt == "-" else prompt
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give the text to answer.")
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw leaves out. Give only one of them.")
    if raw and image:
        raise ValueError("--image needs the chat template, which --raw leaves out. Give only one of them.")
    processing = images.parse_settings(image_settings)
    pictures = images.read_pictures(image or [])
    settings = options.sampling_settings(temperature, top_p, top_k)
    loaded: Any = loading.load(model)
    tokenizer = options.need_tokenizer(model, loading.hub)
    settings |= end_tokens(loaded, tokenizer)

    inputs: Any
    opening = [] if system is None else [{"role": "system", "content": system}]
    if pictures:
        prompts = images.image_prompts(model, loading.hub, processing, loaded, tokenizer)
        content = "".join(map(image_mark, range(len(pictures)))) + prompt
        inputs = BatchEncoding(prompts.generate_inputs([*opening, {"role": "user", "content": content}], pictures))
    elif tokenizer.chat_template and not raw:
        ids = ChatTemplate(tokenizer).token_ids([*opening, {"role": "user", "content": prompt}])
        inputs = BatchEncoding({"input_ids": [ids], "attention_mask": [[1] * len(ids)]}, tensor_type="pt")
    elif system is not None:
        raise ValueError(f"{model} has no chat template, which --system needs. Put the text in the prompt.")
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)

    warm_up(loaded)  # so that compiling neither interrupts the text nor counts as decoding
    if seed is not None:
        torch.manual_seed(seed)
    streamer = TimedStreamer(tokenizer)
    loaded.generate(**inputs.to(loaded.device), max_new_tokens=max_new_tokens, streamer=streamer, **settings)
    print(streamer.summary(loaded), file=sys.stderr)
