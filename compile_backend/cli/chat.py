"""`accelerate-awq chat`."""

import contextlib
import re
import sys
from collections.abc import Callable

from accelerate_awq.cli import options

_HELP = "Ctrl-C stops an answer, /reset starts over, /exit or Ctrl-D leaves, /help shows this."


def chat(
    model: options.ModelName,
    system: options.SystemOption = None,
    quantize: options.QuantizeFlag = False,
    max_new_tokens: options.MaxNewTokensOption = 1024,
    temperature: options.TemperatureOption = 0,
    top_p: options.TopPOption = None,
    top_k: options.TopKOption = None,
    seed: options.SeedOption = None,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    mode: options.ModeOption = "reduce-overhead",
    activations: options.ActivationsOption = None,
    prefix_cache: options.PrefixCacheFlag = True,
    speculate: options.SpeculateFlag = True,
    revision: options.RevisionOption = None,
    trust_remote_code: options.TrustRemoteCodeFlag = False,
) -> None:
    """Hold a conversation, in the terminal or a line for each turn. /help lists the commands."""
    import torch

    from accelerate_awq.cli.conversation import Conversation
    from accelerate_awq.cli.streaming import end_tokens
    from accelerate_awq.generation.generate import warm_up

    settings = options.sampling_settings(temperature, top_p, top_k) | {"max_new_tokens": max_new_tokens}
    hub = options.hub(revision, trust_remote_code)
    loaded = options.open_model(model, quantize, device, dtype, mode, activations, prefix_cache, hub, speculate)
    if not (tokenizer := options.need_tokenizer(model, hub)).chat_template:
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
