"""`accelerate-awq chat`."""

import contextlib
import sys
from itertools import takewhile
from typing import Annotated, Any

import torch
import typer
from transformers import DynamicCache

from accelerate_awq.cli import options
from accelerate_awq.cli.streaming import TimedStreamer
from accelerate_awq.decoding.engine import warm_up
from accelerate_awq.model_patches.cache import SlotCache
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT


class Conversation:
    """A template may write an earlier turn anew, so the cache is cut back to what the new text starts with."""

    def __init__(self, model: Any, tokenizer: Any, system: str | None, settings: dict[str, Any]) -> None:
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._keeps_cache = SlotCache.can_replace(DynamicCache(config=model.config))
        self.reset()

    def reset(self) -> None:
        self._messages = list(self._opening)
        self._cache = DynamicCache()  # without a config no layer forgets, so all can be cut back
        self._cached: list[int] = []

    def answer(self, text: str) -> str:
        """Stream the answer, which Ctrl-C cuts short. Returns a line about its speed."""
        messages = [*self._messages, {"role": "user", "content": text}]
        ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(self._cached, ids[:-1], strict=False))
        known = min(len(list(shared)), self._cache.get_seq_length())
        if surplus := self._cache.get_seq_length() - known:
            self._cache.crop(-surplus)
        self._cached = ids[:known]

        prompt, streamer = torch.tensor([ids], device=self._model.device), TimedStreamer(self._tokenizer)
        settings = self._settings | {"attention_mask": torch.ones_like(prompt), "streamer": streamer, "num_beams": 1}
        try:
            self._model.generate(prompt, **settings, **{CACHE_ARGUMENT: self._cache} if self._keeps_cache else {})
            self._cached = streamer.tokens
        except KeyboardInterrupt:
            streamer.end()
            if len(set(map(self._cache.get_seq_length, range(len(self._cache))))) > 1:  # within an eager step
                self._cache = DynamicCache()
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
) -> None:
    """Hold a conversation, a line for each turn. Ctrl-C stops an answer, /reset starts over, /exit or Ctrl-D leaves."""
    settings = options.sampling_settings(temperature, top_p, top_k) | {"max_new_tokens": max_new_tokens}
    loaded = options.open_model(model, quantize, device, dtype, mode, activations)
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
