"""From a request's fields to jobs, or to a refusal."""

from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError
from transformers import GenerationConfig

from accelerate_awq.batching.job import Job, Sampling
from accelerate_awq.batching.offline import ends_of, sampling_of
from accelerate_awq.serving.protocol import MAX_CHOICES, Asking, Chat, Completion, Refusal

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class Served:
    """The one model."""

    name: str
    tokenizer: Any
    settings: GenerationConfig
    vocabulary: int
    context: int

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise Refusal(404, f"This server has only the model {self.name!r}.", "model", "model_not_found")

    def jobs_for(self, asking: Chat | Completion) -> list[Job]:
        self.check_name(asking.model)
        is_chat, choices = isinstance(asking, Chat), asking.n or 1
        if isinstance(asking, Chat):
            prompts = [self._conversation(asking)]
        elif len(asking.prompts) * choices > MAX_CHOICES:
            raise Refusal(400, f"A request may have {MAX_CHOICES} choices. Send fewer prompts at a time.", "prompt")
        else:
            prompts = [self.tokenizer.encode(p, verbose=False) if isinstance(p, str) else p for p in asking.prompts]

        param, sampling, jobs = "messages" if is_chat else "prompt", self._sampling(asking), []
        ends = set() if asking.ignore_eos else ends_of(self.settings) | {self.tokenizer.eos_token_id}
        for prompt in prompts:
            if not prompt or min(prompt) < 0 or max(prompt) >= self.vocabulary:
                raise Refusal(400, f"A prompt must have tokens, with ids under {self.vocabulary}.", param)
            if (needed := len(prompt) + (asking.max_tokens or 1)) > self.context:
                sizes = f"this request needs {needed}, of which {len(prompt)} are its prompt"
                message = f"The context holds {self.context} tokens, but {sizes}. Shorten it, or lower max_tokens."
                raise Refusal(400, message, param, "context_length_exceeded")
            room = self.context - len(prompt)
            count = asking.max_tokens or (room if is_chat else min(room, _COMPLETION_TOKENS))
            seeds = [None if asking.seed is None else asking.seed + (choice << 64) for choice in range(choices)]
            jobs += [Job(prompt, count, sampling, ends, seed) for seed in seeds]
        return jobs

    def _conversation(self, chat: Chat) -> list[int]:
        if not self.tokenizer.chat_template:
            raise Refusal(400, "This model has no chat template. Use /v1/completions.", "messages")
        try:
            messages = [message.plain() for message in chat.messages]
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise Refusal(400, f"The model's chat template refuses these messages: {error}", "messages") from error
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _sampling(self, asking: Asking) -> Sampling:
        """What the request leaves open is as in the model's generation config, and otherwise as at OpenAI."""
        defaults = sampling_of(self.settings)
        given = {name: value for name in _SETTINGS if (value := getattr(asking, name)) is not None}
        biases = tuple(sorted((asking.logit_bias or {}).items()))
        if not all(0 <= token < self.vocabulary for token, _ in biases):
            raise Refusal(400, f"logit_bias takes token ids under {self.vocabulary}.", "logit_bias")
        given = (
            {"temperature": defaults.temperature or 1.0} | given | {"top_k": max(given.get("top_k", defaults.top_k), 0)}
        )
        return replace(defaults, **given, logit_bias=biases, alternatives=asking.alternatives)
