"""A generation config as `generate` reads it, for prompts that do not pass through `generate`."""

import copy
from collections.abc import Hashable
from dataclasses import replace
from itertools import accumulate, compress
from typing import Any

import torch
import transformers as hf

from accelerate_awq.engine import SamplingParams, StopRules, Unsupported
from accelerate_awq.generation import rules
from accelerate_awq.model_patches.parallel import ranks
from accelerate_awq.model_patches.proxies import shallow_copy

_MAX_REMEMBERED = 4096
_NOT_BY_ROW = {"num_beams": 1, "guidance_scale": 1, "token_healing": False, "penalty_alpha": 0, "dola_layers": None}
_NOT_RULES = {"stop_strings": None, "num_return_sequences": 1, "cache_implementation": None, "use_cache": False}

_FILTERS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}  # with the values that change nothing
# These hold neither the prompt nor a state, and come after the repetition penalty and before the filters.
_SHAREABLE = (
    hf.InfNanRemoveLogitsProcessor,
    hf.NoBadWordsLogitsProcessor,
    hf.NoRepeatNGramLogitsProcessor,
    hf.StopStringCriteria,
    hf.SuppressTokensLogitsProcessor,
)


class ConfigReader:
    """transformers prepares the processors and criteria, so a setting means here just what it means there."""

    def __init__(self, model: hf.PreTrainedModel, config: hf.GenerationConfig | None = None, **changes: Any) -> None:
        self._model: Any = model
        self._tokenizer = changes.pop("tokenizer", None)
        self.config = copy.deepcopy(config or model.generation_config)
        self.config.update(**model.generation_config.to_dict(), defaults_only=True, allow_custom_entries=True)
        self._arguments = self.config.update(**changes)
        if self.config.max_time is not None and ranks.is_tensor_parallel(model):
            raise ValueError(rules.NO_MAX_TIME)
        if self.config.stop_strings and self._tokenizer is None:
            raise ValueError("stop_strings needs the model's tokenizer. Pass it as `tokenizer`.")
        strings = self.config.stop_strings
        self._stop_strings = (hf.StopStringCriteria(self._tokenizer, strings),) if strings else ()
        self._remembered: dict[Hashable, tuple[SamplingParams, StopRules]] = {}

    def check(self) -> None:
        for name, neutral in _NOT_BY_ROW.items():
            if getattr(self.config, name, None) not in (None, neutral):
                raise Unsupported(f"with {name} an answer is more than one sequence")

    def rules_for(self, prompt: list[int], vocab_size: int, **changes: Hashable) -> tuple[SamplingParams, StopRules]:
        if found := self._remembered.get(key := (len(prompt), *changes.items())):
            return found
        model, input_ids = self._with(_NOT_RULES | changes), torch.tensor([prompt], device=self._model.device)
        arguments = self._arguments | {"attention_mask": torch.ones_like(input_ids), "custom_generate": _prepared}
        processors, criteria, do_sample = type(model).generate(model, input_ids, **arguments)
        sampling = rules.sampling_params(processors, bool(do_sample), len(prompt), [0], vocab_size)
        stop = rules.stop_rules(criteria, len(prompt))
        found = sampling, replace(stop, criteria=stop.criteria + self._stop_strings)
        # A processor or a criterion may hold the prompt, or a state.
        if not (sampling.processors or stop.criteria) and len(self._remembered) < _MAX_REMEMBERED:
            self._remembered[key] = found
        return found

    def generate(self, prompt: list[int], **changes: Hashable) -> list[list[int]]:
        """The answers of `generate` itself, without their padding."""
        input_ids = torch.tensor([prompt], device=self._model.device)
        config = self._with({"return_dict_in_generate": False} | changes).generation_config
        arguments = self._arguments | {"attention_mask": torch.ones_like(input_ids), "tokenizer": self._tokenizer}
        own = vars(self._model.generation_config)  # from which `generate` would fill what the caller has unset
        arguments |= {name: None for name, given in vars(config).items() if given is None and own.get(name) is not None}
        answers = self._model.generate(input_ids, config, **arguments)[:, len(prompt) :].tolist()
        ends = eos_token_ids(config)
        return [list(compress(row, accumulate((x not in ends for x in row), min, initial=True))) for row in answers]

    def _with(self, changes: dict[str, Any]) -> Any:
        """A stand-in, as `generate` would fill whatever is None in a given config from the model's."""
        config = copy.copy(self.config)
        vars(config).update({"max_length": None} | changes)
        return shallow_copy(self._model, {"generation_config": config})


class ConfigDefaults:
    """A generation config, read once, for requests that bring their own temperature, filters and penalty."""

    def __init__(self, reader: ConfigReader, vocab_size: int) -> None:
        self._reader = reader
        self._vocab_size = vocab_size
        config = reader.config
        filters: dict[str, Any] = dict(_FILTERS)
        for name in _FILTERS:
            if config.do_sample and getattr(config, name) is not None:
                filters[name] = max(getattr(config, name), 0)
        count = max(config.min_new_tokens or 1, config.min_length or 1)  # with fewer, transformers warns
        sampling, self.stop = self._prepared([0], count, _FILTERS | {"repetition_penalty": 1.0})
        self.sampling = replace(sampling, **filters, repetition_penalty=config.repetition_penalty or 1.0)
        rules_are_shareable = all(type(rule) in _SHAREABLE for rule in (*sampling.processors, *self.stop.criteria))
        self._depends_on_prompt = bool(config.min_length) or not rules_are_shareable

    def rules_for(self, prompt: list[int], count: int, settings: dict[str, Any]) -> tuple[SamplingParams, StopRules]:
        """For `count` new tokens. `settings` has the temperature, the filters and the repetition penalty."""
        if self._depends_on_prompt:
            return self._prepared(prompt, count, settings)
        return replace(self.sampling, **settings), replace(self.stop, max_new_tokens=count)

    def _prepared(self, prompt: list[int], count: int, settings: dict[str, Any]) -> tuple[SamplingParams, StopRules]:
        do_sample = bool(settings["temperature"])
        changes = settings if do_sample else settings | dict.fromkeys(_FILTERS)
        return self._reader.rules_for(prompt, self._vocab_size, **changes, do_sample=do_sample, max_new_tokens=count)


def eos_token_ids(config: hf.GenerationConfig) -> frozenset[int]:
    return frozenset(() if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).flatten().tolist())


def _prepared(
    model: hf.PreTrainedModel,
    input_ids: torch.Tensor,
    logits_processor: hf.LogitsProcessorList,
    stopping_criteria: hf.StoppingCriteriaList,
    generation_config: hf.GenerationConfig,
    **_: object,
) -> tuple[hf.LogitsProcessorList, hf.StoppingCriteriaList, bool | None]:
    return logits_processor, stopping_criteria, generation_config.do_sample
