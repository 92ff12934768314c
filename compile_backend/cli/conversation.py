"""The turns of a chat."""

from typing import Any

import torch

from accelerate_awq.cli.streaming import TimedStreamer
from accelerate_awq.generation.chat_template import ChatTemplate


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
        return f"[{len(ids) - known} prompt tokens after {known} cached; {streamer.summary(self._model)}]"
