"""The options of every command that runs a model. Those of the engine are made from the fields of `EngineConfig`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import typer

from accelerate_awq.cli import options
from accelerate_awq.config import OPTION_NAMES, EngineConfig

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Command = Callable[..., None]


@dataclass(frozen=True)
class ModelOptions:
    engine: EngineConfig
    quantize: options.QuantizeFlag = False
    device: options.DeviceOption = None
    dtype: options.DtypeOption = options.Dtype.auto
    revision: options.RevisionOption = None
    trust_remote_code: options.TrustRemoteCodeFlag = False

    @property
    def hub(self) -> options.Hub:
        return options.hub(self.revision, self.trust_remote_code)

    def load(
        self, name: str, tensor_parallel: bool = False, must_generate: bool = True, **others: Any
    ) -> "PreTrainedModel":
        from accelerate_awq.api import load, quantize
        from accelerate_awq.model_patches.loading.pretrained import placed_on

        placement: dict[str, Any] = {"device_map": self.device} if tensor_parallel else placed_on(self.device)
        settings: dict[str, Any] = {"dtype": self.dtype.value, **placement, **self.hub, **vars(self.engine)}
        model = load(name, tensor_parallel=tensor_parallel, **settings, **others)
        if must_generate and not model.can_generate():
            raise ValueError(f"{name} is a {type(model).__name__}, which does not generate. Name a language model.")
        return quantize(model, method="rtn") if self.quantize else model


def with_model_options(**defaults: object) -> Callable[[Command], Command]:
    """Give a command these flags, which it gets together as its keyword `loading`. `defaults` replace the usual."""

    def decorate(command: Command) -> Command:
        flags = _flags(defaults)

        @functools.wraps(command)
        def with_flags(**given: Any) -> None:
            engine = EngineConfig(**{name: given.pop(name) for name in OPTION_NAMES})
            others = {flag.name: given.pop(flag.name) for flag in flags if flag.name not in OPTION_NAMES}
            command(**given, loading=ModelOptions(engine, **others))

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "loading"]
        vars(with_flags)["__signature__"] = inspect.Signature([*own, *flags])
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
        return with_flags

    return decorate


def _flags(defaults: dict[str, object]) -> list[inspect.Parameter]:
    def flag(name: str, annotation: object, default: object) -> inspect.Parameter:
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(name, kind, default=defaults.get(name, default), annotation=annotation)

    flags = [flag(field.name, field.type, field.default) for field in fields(ModelOptions) if field.name != "engine"]
    types = get_type_hints(EngineConfig)
    for field in fields(EngineConfig):
        about = field.metadata
        option = typer.Option(help=about["meaning"], min=about["least"], show_default=about["unset"] or True)
        kind = str | None if types[field.name] is Any else types[field.name]  # such an object is given by its name
        flags.append(flag(field.name, Annotated[kind, option], field.default))
    return flags
