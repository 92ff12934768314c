"""`accelerate-awq chat`."""

import contextlib
import re
import sys
from collections.abc import Callable

from accelerate_awq.cli import options
from accelerate_awq.cli.model_options import ModelOptions, with_model_options

_HELP = "Ctrl-C stops an answer, /reset starts over, /exit or Ctrl-D leaves, /help shows this."


@with_model_options()
def chat(
    model: options.ModelName,
    system: options.SystemOption = None,
    max_new_tokens: options.MaxNewTokensOption = 1024,
    temperature: options.TemperatureOption = 0,
    top_p: options.TopPOption = None,
    top_k: options.TopKOption = None,
    seed: options.SeedOption = None,
    *,
    loading: ModelOptions,
) -> None:
    """Hold a conversation, in the terminal or a line for each turn. /help lists the commands."""
    import torch

    from accelerate_awq.cli.conversation import Conversation
    from accelerate_awq.cli.streaming import end_tokens
    from accelerate_awq.generation.generate import warm_up

    settings = options.sampling_settings(temperature, top_p, top_k) | {"max_new_tokens": max_new_tokens}
    loaded = loading.load(model)
    if not (tokenizer := options.need_tokenizer(model, loading.hub)).chat_template:
        raise ValueError(f"{model} has no chat template. Use an instruction-tuned model, or `accelerate-awq generate`.")
    warm_up(loaded)
    if seed is not None:
        torch.manual_seed(seed)
    read = _reader()

    conversation = Conversation(loaded, tokenizer, system, settings | end_tokens(loaded, tokenizer))
    with contextlib.suppress(EOFError):
        while (line := read().strip()) != "/exit":
            if line == "/reset":
                conversation.reset()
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
