"""Our loader's place in front of the stock ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, cast

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from accelerate_awq.model_patches.loading import configs
from accelerate_awq.model_patches.loading.quantizer import Quantizer

_wants_gptq = ContextVar("wants_gptq", default=False)


def register() -> None:
    _take_over("awq", configs.read_awq)
    _take_over("compressed-tensors", configs.read_compressed)


@contextmanager
def reading_gptq() -> Iterator[None]:
    """GPTQ and AutoRound have living loaders in transformers, so ours reads them only in this block and thread."""
    register()
    _take_over("gptq", _read_in_block)
    _take_over("auto-round", _read_in_block)
    token = _wants_gptq.set(True)
    try:
        yield
    finally:
        _wants_gptq.reset(token)


def _read_in_block(settings: dict[str, Any]) -> configs.Config | None:
    return configs.read_settings(settings) if _wants_gptq.get() else None


@contextmanager
def _naming_foreign_setting(settings: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if (setting := configs.foreign_setting(settings)) is None:
            raise
        raise ImportError(f"accelerate_awq does not read a checkpoint with {setting}. {error}") from error


@cache
def _take_over(method: str, read: Callable[[dict[str, Any]], Any]) -> None:
    """Handle the checkpoints of `method` that `read` accepts, and pass on the rest to whoever had them."""
    stock_config: Any = AUTO_QUANTIZATION_CONFIG_MAPPING[method]
    stock_quantizer: Any = AUTO_QUANTIZER_MAPPING[method]

    class Config(stock_config):  # type: ignore[misc]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return stock_config(*args, **kwargs)

        @classmethod
        def from_dict(cls, settings: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            if not (args or kwargs) and (ours := read(settings)) is not None:
                return ours
            with _naming_foreign_setting(settings):
                return stock_config.from_dict(settings, *args, **kwargs)

    class Chooser(stock_quantizer):  # type: ignore[misc]
        def __new__(cls, config: Any, **kwargs: Any) -> Any:
            wanted = kwargs.get("pre_quantized", True) and not getattr(config, "dequantize", False)
            if wanted and (ours := read(config.to_dict())) is not None:
                return Quantizer(ours, **kwargs)
            if isinstance(config, configs.CompressedTensorsConfig):
                config = stock_config.from_dict(config.to_dict() | config.get_loading_attributes())
            return stock_quantizer(config, **kwargs)

    AUTO_QUANTIZATION_CONFIG_MAPPING[method] = Config
    AUTO_QUANTIZER_MAPPING[method] = cast(Any, Chooser)
