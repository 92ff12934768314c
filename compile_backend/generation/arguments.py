"""The arguments of one call of `generate`."""

import copy
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from accelerate_awq.model_patches import hf_compat


class Arguments:
    def __init__(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = dict(kwargs)
        self._defaults = model.generation_config
        self._config: GenerationConfig | None = args[1] if len(args) > 1 else kwargs.get("generation_config")
        # TRL's config always sets `disable_compile`, to keep transformers from compiling a model that is in training.
        self._ignored_in_config = {"disable_compile"} if hf_compat.has_trainer_forward(model) else set()
        # AutoAWQ saves `use_cache: false`, which changes nothing but the speed. Only the caller's own is obeyed.
        if self._defaults.use_cache is False and "use_cache" not in kwargs:
            self._turn_cache_on()

    def setting(self, name: str) -> Any:
        """From the keywords, the given generation config or the model's, in that order."""
        if name in self.kwargs:
            return self.kwargs[name]
        given = None if name in self._ignored_in_config else getattr(self._config, name, None)
        return getattr(self._defaults, name, None) if given is None else given

    def includes(self, item: object) -> bool:
        return any(value is item for value in self.kwargs.values())

    def _turn_cache_on(self) -> None:
        if self._config is None:
            self.kwargs["use_cache"] = True
            return
        self._config = copy.copy(self._config)
        self._config.use_cache = True
        if len(self.args) > 1:
            self.args = (self.args[0], self._config, *self.args[2:])
        else:
            self.kwargs["generation_config"] = self._config
