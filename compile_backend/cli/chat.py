"""`accelerate-awq chat`."""

import contextlib
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from accelerate_awq.cli import images, options
from accelerate_awq.cli.model_options import ModelOptions, with_model_options

_HELP = (
    "Ctrl-C stops an answer, /image FILE adds a picture to the next turn, /reset starts over, /exit or Ctrl-D leaves, "
    "/help shows this."
)


@with_model_options()
def chat(
    model: options.ModelName,
    system: options.SystemOption = None,
    max_new_tokens: options.MaxNewTokensOption = 1024,
    temperature: options.TemperatureOption = 0,
    top_p: options.TopPOption = None,
    top_k: options.TopKOption = None,
    seed: options.SeedOption = None,
    image: images.ImageOption = None,
    image_settings: images.ImageSettingsOption = None,
    *,
    loading: ModelOptions,
) -> None:
    """Hold a conversation, in the terminal or a line for each turn. /help lists the commands."""
    import torch

    from accelerate_awq.cli.conversation import Conversation
    from accelerate_awq.cli.streaming import end_tokens
    from accelerate_awq.generation.generate import warm_up

    settings = options.sampling_settings(temperature, top_p, top_k) | {"max_new_tokens": max_new_tokens}
    processing = images.parse_settings(image_settings)
    pictures = images.read_pictures(image or [])
    loaded = loading.load(model)
    if not (tokenizer := options.need_tokenizer(model, loading.hub)).chat_template:
        raise ValueError(f"{model} has no chat template. Use an instruction-tuned model, or `accelerate-awq generate`.")
    warm_up(loaded)
    if seed is not None:
        torch.manual_seed(seed)
    read = _reader()

    image_prompts = partial(images.image_prompts, model, loading.hub, processing, loaded, tokenizer)
    conversation = Conversation(loaded, tokenizer, system, settings | end_tokens(loaded, tokenizer), image_prompts)
    conversation.attach(pictures)
    with contextlib.suppress(EOFError):
        while (line := read().strip()) != "/exit":
            if line == "/reset":
                conversation.reset()
            elif line.startswith("/image "):
                file = Path(line.removeprefix("/image ").strip().strip("'\""))  # a terminal quotes a dropped file
                try:
                    conversation.attach(images.read_pictures([file]))
                except (ValueError, ImportError) as error:
                    print(f"Error: {error}", file=sys.stderr)
            elif re.fullmatch(r"/[\w?]*", line):  # /help, or a command that there is not
                print(_HELP, file=sys.stderr)
            elif line:
                try:
                    print(conversation.answer(line), file=sys.stderr)
                except torch.OutOfMemoryError as error:
                    print(f"Error: {error} /reset starts over.", file=sys.stderr)


def _reader() -> Callable[[], str]:
    """What reads a turn. In a terminal that has editing and a history, and a paste of several lines is one turn."""
    if not sys.stdin.isatty():
        return input
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    print(_HELP, file=sys.stderr)
    session = PromptSession[str]("\n> ", output=create_output(always_prefer_tty=True))
    return session.prompt
