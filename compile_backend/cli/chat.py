"""`accelerate-awq chat`."""

import contextlib
import sys
from typing import Annotated, Any

import torch
import typer

from accelerate_awq.cli import options
from accelerate_awq.cli.streaming import TimedStreamer
from accelerate_awq.generation.chat_template import ChatTemplate
from accelerate_awq.generation.generate import warm_up


class Conversation:
    def __init__(self, model: Any, tokenizer: Any, system: str | None, settings: dict[str, Any]) -> None:
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._template = ChatTemplate(tokenizer)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.reset()

    def reset(self) -> None:
        self._messages = list(self._opening)

    def answer(self, text: str) -> str:
        """Stream the answer, which Ctrl-C cuts short. Returns a line about its speed."""
        messages = [*self._messages, {"role": "user", "content": text}]
        ids = self._template.token_ids(messages)
        prompt, streamer = torch.tensor([ids], device=self._model.device), TimedStreamer(self._tokenizer)
        settings = self._settings | {"attention_mask": torch.ones_like(prompt), "streamer": streamer, "num_beams": 1}
        try:
            self._model.generate(prompt, **settings)
        except KeyboardInterrupt:
            streamer.end()
        known = self._model.generate.last_request.cached
        answer = self._tokenizer.decode(streamer.tokens[len(ids) :], skip_special_tokens=True)
        self._messages = [*messages, {"role": "assistant", "content": answer}]
        return f"[{len(ids) - known} prompt tokens after {known} cached; {streamer.summary()}]"


def chat(
    model: options.ModelName,
    system: Annotated[str | None, typer.Option(help="A system message to start with.")] = None,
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
) -> None:
    """Hold a conversation, a line for each turn. Ctrl-C stops an answer, /reset starts over, /exit or Ctrl-D leaves."""
    settings = options.sampling_settings(temperature, top_p, top_k) | {"max_new_tokens": max_new_tokens}
    loaded = options.open_model(model, quantize, device, dtype, mode, activations, prefix_cache)
    if not (tokenizer := options.need_tokenizer(model)).chat_template:
        raise ValueError(f"{model} has no chat template. Use an instruction-tuned model, or `accelerate-awq generate`.")
    warm_up(loaded)
    if seed is not None:
        torch.manual_seed(seed)
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and a history)
        print("Ctrl-C stops an answer, /reset starts over, /exit leaves.", file=sys.stderr)

    conversation = Conversation(loaded, tokenizer, system, settings)
    with contextlib.suppress(EOFError):
        while (line := input("\n> " if sys.stdin.isatty() else "").strip()) != "/exit":
            if line == "/reset":
                conversation.reset()
            elif line:
                try:
                    print(conversation.answer(line), file=sys.stderr)
                except torch.OutOfMemoryError as error:
                    print(f"Error: {error} /reset starts over.", file=sys.stderr)
