"""From a request's inputs to the tokens that sentence-transformers would give the model."""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from accelerate_awq.generation.chat_template import ChatTemplate, TemplateRefusal
from accelerate_awq.model_patches.loading.sentence_config import Json, SentenceConfig
from accelerate_awq.serving.embeddings.pooling import unsupported
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.processing.prompt_encoder import PromptEncoder, TooLong

MAX_REQUEST_TOKENS = 300_000  # as at OpenAI

_PLAIN_FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
_LOADING_OPTIONS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")


class Text(NamedTuple):
    token_ids: list[int]
    num_prompt_tokens: int = 0  # at its start, from the config's default prompt


class TextEncoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: SentenceConfig, vocab_size: int, context: int
    ) -> None:
        _check_settings(config.transformer)
        self.context = context
        self._vocab_size = vocab_size
        self._encoder = PromptEncoder(tokenizer)
        self._lowers_case = bool(config.transformer.get("do_lower_case"))
        self._prompt: str = config.model.get("prompts", {}).get(config.model.get("default_prompt_name")) or ""
        is_chat = "message" in config.transformer.get("modality_config", {})
        self._template = ChatTemplate(tokenizer) if is_chat else None
        self._template_options: Json = config.transformer.get("processing_kwargs", {}).get("chat_template", {})
        self._num_prompt_tokens = 0
        if self._prompt and not is_chat:
            alone = self._encode("")
            self._num_prompt_tokens = len(alone) - (alone[-1] in tokenizer.all_special_ids)

    def encode(self, inputs: Sequence[str | list[int]]) -> list[Text]:
        """Token ids are taken as they are."""
        texts = []
        total = 0
        for index, given in enumerate(inputs):
            try:
                text = Text(self._encode(given), self._num_prompt_tokens) if isinstance(given, str) else Text(given)
            except TooLong:
                raise self._too_long(index) from None
            ids = text.token_ids
            if len(ids) > self.context:
                raise self._too_long(index)
            if not given or not ids or min(ids) < 0 or max(ids) >= self._vocab_size:
                raise APIError(400, f"Input {index} must have tokens, with ids under {self._vocab_size}.", "input")
            total += len(ids)
            if total > MAX_REQUEST_TOKENS:
                raise APIError(400, f"A request may have {MAX_REQUEST_TOKENS} tokens. Send less at a time.", "input")
            texts.append(text)
        return texts

    def _encode(self, text: str) -> list[int]:
        prompt = self._prompt
        if self._lowers_case:
            prompt, text = prompt.lower(), text.lower()
        if self._template is None:
            return self._encoder.encode(prompt + text, True, self.context)
        messages = [{"role": "system", "content": prompt}] if prompt else []
        messages.append({"role": "user", "content": text})
        variables = dict(self._template_options)
        starts_a_turn = bool(variables.pop("add_generation_prompt", False))
        try:
            pieces = self._template.render(messages, variables=variables, add_generation_prompt=starts_a_turn)
            return self._encoder.encode_chat(pieces, self.context)
        except TemplateRefusal as error:
            raise APIError(400, str(error), "input") from error

    def _too_long(self, index: int) -> APIError:
        message = f"This model's maximum context length is {self.context} tokens, but input {index} has more."
        return APIError(400, f"{message} Send it in parts.", "input", "context_length_exceeded")


def _check_settings(settings: Json) -> None:
    """Refuse those that would make other tokens or states than ours."""
    if settings.get("transformer_task", "feature-extraction") != "feature-extraction":
        raise unsupported(f"the task {settings['transformer_task']}")
    modalities = settings.get("modality_config", {})
    own = modalities.get("message") or modalities.get("text") or _PLAIN_FORWARD
    if own not in (_PLAIN_FORWARD, _PLAIN_FORWARD | {"format": "flat"}):
        raise unsupported(f"texts that go through {own}")
    options = [name for name in _LOADING_OPTIONS if settings.get(name)]
    options += [
        f"processing_kwargs for {name}" for name in settings.get("processing_kwargs", {}) if name != "chat_template"
    ]
    if options:
        raise unsupported(options[0])
