"""The turns of a chat."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from accelerate_awq.cli.streaming import TimedStreamer
from accelerate_awq.generation.chat_template import ChatTemplate, Message, image_mark
from accelerate_awq.generation.image_prompts import ImagePrompts

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


class Conversation:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        system: str | None,
        settings: dict[str, Any],
        load_image_prompts: Callable[[], ImagePrompts],
    ) -> None:
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._template = ChatTemplate(tokenizer)
        self._load_image_prompts = load_image_prompts
        self._image_prompts: ImagePrompts | None = None
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.reset()

    def reset(self) -> None:
        self._messages = list(self._opening)
        self._pictures: list[Picture] = []
        self._marks = ""  # of those that the next turn brings

    def attach(self, pictures: list["Picture"]) -> None:
        """Raises `ValueError`, with nothing changed, if the model or its processor does not take them."""
        if not pictures:
            return
        self._image_prompts = self._image_prompts or self._load_image_prompts()
        self._image_prompts.process(pictures)
        for picture in pictures:
            self._marks += image_mark(len(self._pictures))
            self._pictures.append(picture)

    def answer(self, text: str) -> str:
        """Stream the answer, which Ctrl-C cuts short. Returns a line about its speed."""
        messages = [*self._messages, {"role": "user", "content": self._marks + text}]
        inputs = {name: tensor.to(self._model.device) for name, tensor in self._inputs(messages).items()}
        prompt = inputs.pop("input_ids")
        length = prompt.shape[1]
        streamer = TimedStreamer(self._tokenizer)
        try:
            self._model.generate(prompt, **inputs, **self._settings | {"streamer": streamer, "num_beams": 1})
        except KeyboardInterrupt:
            streamer.end()
        known = self._model.generate.last_request.cached
        answer = self._tokenizer.decode(streamer.tokens[length:], skip_special_tokens=True)
        self._messages = [*messages, {"role": "assistant", "content": answer}]
        self._marks = ""
        return f"[{length - known} prompt tokens after {known} cached; {streamer.summary(self._model)}]"

    def _inputs(self, messages: list[Message]) -> dict[str, torch.Tensor]:
        if self._pictures and self._image_prompts is not None:
            return self._image_prompts.generate_inputs(messages, self._pictures)
        input_ids = torch.tensor([self._template.token_ids(messages)])
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
