"""The engine's options. Each field is also a keyword of `accelerate_awq` and `load`, and a flag of the commands.

The command line imports this to show its help, so it must not import torch.
"""

from dataclasses import dataclass, field, fields
from typing import Any

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "eager")
_KV_CACHE_BITS = {None: 0, "int8": 8, "int4": 4}


def _option(default: Any, meaning: str, *, least: int | None = None, unset: str | None = None) -> Any:
    """`unset` says what happens with a default of None."""
    return field(default=default, metadata={"meaning": meaning, "least": least, "unset": unset})


@dataclass(frozen=True)
class EngineConfig:
    mode: str = _option("reduce-overhead", "A torch.compile mode, or eager.")
    activations: str | None = _option(None, "int8 is for faster prompts and large batches, at some accuracy.")
    screen: bool = _option(True, "Give a large output head a 6-bit copy, which saves time and changes no result.")
    prefix_cache: bool = _option(True, "Reuse what was computed for a text that begins the same.")
    speculate: bool = _option(True, "Check draft tokens in each step, which saves steps.")
    # A model, or its name or path. `accelerate_awq` puts the loaded drafter in its place.
    draft: Any = _option(None, "A small model or a trained head, to make drafts.")  # noqa: RUF009
    max_batch: int | None = _option(None, "Answers in one step.", least=1, unset="32 on a CPU, otherwise 256")
    max_prefill_tokens: int | None = _option(
        None, "Prompt tokens in one step.", least=1, unset="256 on a CPU, otherwise 2048"
    )
    cache_tokens: int | None = _option(None, "The cache for all requests together.", least=16, unset="by free memory")
    kv_cache_dtype: str | None = _option(
        None, "int8 or int4 makes long texts smaller and faster, at some accuracy.", unset="the model's dtype"
    )

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"The mode {self.mode!r} is unknown. Choose from {', '.join(MODES[:-1])} and eager.")
        if self.activations not in (None, "int8"):
            hint = """Pass "int8", or None for the model's own dtype."""
            raise ValueError(f"activations={self.activations!r} is unknown. {hint}")
        if self.kv_cache_dtype not in list(_KV_CACHE_BITS):
            hint = """Pass "int8" or "int4", or None for the model's own dtype."""
            raise ValueError(f"kv_cache_dtype={self.kv_cache_dtype!r} is unknown. {hint}")
        for option in fields(self):
            least = option.metadata["least"]
            given = getattr(self, option.name)
            if least is not None and given is not None and (type(given) is not int or given < least):
                raise ValueError(f"{option.name} is {given!r}. Give a whole number of {least} or more, or None.")

    @staticmethod
    def of(options: dict[str, Any]) -> "EngineConfig":
        unknown = options.keys() - OPTION_NAMES
        if unknown:
            raise TypeError(f"There is no option {min(unknown)!r}. Choose from {', '.join(OPTION_NAMES)}.")
        return EngineConfig(**options)

    @property
    def int8_activations(self) -> bool:
        return self.activations == "int8"

    @property
    def kv_cache_bits(self) -> int:
        """0 if the cache is not rounded."""
        return _KV_CACHE_BITS[self.kv_cache_dtype]


OPTION_NAMES = tuple(option.name for option in fields(EngineConfig))
