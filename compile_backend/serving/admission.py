"""From a request's fields to sequences, or to a refusal."""

import random
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError

from accelerate_awq.engine.sequence import Bias, SamplingParams, Sequence, StopRules
from accelerate_awq.generation.config import ConfigReader
from accelerate_awq.serving.protocol import MAX_CHOICES, Asking, Chat, Completion, Refusal

_CUTS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}  # with OpenAI's defaults
_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class Served:
    """The one model."""

    name: str
    tokenizer: Any
    reader: ConfigReader
    vocabulary: int
    context: int

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise Refusal(404, f"This server has only the model {self.name!r}.", "model", "model_not_found")

    def sequences_for(self, asking: Chat | Completion) -> list[Sequence]:
        self.check_name(asking.model)
        is_chat, choices = isinstance(asking, Chat), asking.n or 1
        if isinstance(asking, Chat):
            prompts = [self._conversation(asking)]
        elif len(asking.prompts) * choices > MAX_CHOICES:
            raise Refusal(400, f"A request may have {MAX_CHOICES} choices. Send fewer prompts at a time.", "prompt")
        else:
            prompts = [self.tokenizer.encode(p, verbose=False) if isinstance(p, str) else p for p in asking.prompts]

        param, seqs = "messages" if is_chat else "prompt", []
        for prompt in prompts:
            if not prompt or min(prompt) < 0 or max(prompt) >= self.vocabulary:
                raise Refusal(400, f"A prompt must have tokens, with ids under {self.vocabulary}.", param)
            if (needed := len(prompt) + (asking.max_tokens or 1)) > self.context:
                sizes = f"this request needs {needed}, of which {len(prompt)} are its prompt"
                message = f"The context holds {self.context} tokens, but {sizes}. Shorten it, or lower max_tokens."
                raise Refusal(400, message, param, "context_length_exceeded")
            room = self.context - len(prompt)
            count = asking.max_tokens or (room if is_chat else min(room, _COMPLETION_TOKENS))
            seeds = random.Random(None if asking.seed is None else str(asking.seed))  # an int would lose its sign
            seqs += [
                Sequence(prompt, *self._rules(asking, prompt, count), seeds.getrandbits(62)) for _ in range(choices)
            ]
        return seqs

    def _conversation(self, chat: Chat) -> list[int]:
        if not self.tokenizer.chat_template:
            raise Refusal(400, "This model has no chat template. Use /v1/completions.", "messages")
        try:
            messages = [message.plain() for message in chat.messages]
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise Refusal(400, f"The model's chat template refuses these messages: {error}", "messages") from error
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _rules(self, asking: Asking, prompt: list[int], count: int) -> tuple[SamplingParams, StopRules]:
        """What the request leaves open is as in the model's generation config, and otherwise as at OpenAI."""
        biases = tuple(Bias(*item) for item in sorted((asking.logit_bias or {}).items()))
        if not all(0 <= bias.token_id < self.vocabulary for bias in biases):
            raise Refusal(400, f"logit_bias takes token ids under {self.vocabulary}.", "logit_bias")
        config, changes = self.reader.config, dict[str, Any]()
        for name, default in _CUTS.items():
            values = getattr(asking, name), getattr(config, name) if config.do_sample else None, default
            changes[name] = max(next(value for value in values if value is not None), 0)
        if not changes["temperature"]:
            changes = dict.fromkeys(_CUTS)
        changes |= {"do_sample": bool(changes["temperature"]), "max_new_tokens": count}
        changes["repetition_penalty"] = asking.repetition_penalty or config.repetition_penalty
        sampling, stop = self.reader.rules_for(prompt, self.vocabulary, **changes)
        penalties: dict[str, Any] = {
            name: getattr(asking, name) or 0.0 for name in ("presence_penalty", "frequency_penalty")
        }
        sampling = replace(sampling, **penalties, biases=sampling.biases + biases, top_logprobs=asking.alternatives)
        ends = frozenset[int]() if asking.ignore_eos else stop.eos_token_ids | {self.tokenizer.eos_token_id}
        return sampling, replace(stop, eos_token_ids=ends)
