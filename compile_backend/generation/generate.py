"""What `accelerate_awq` installs as `model.generate`."""

import inspect
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.engine import EnginePool, Session, Unsupported
from accelerate_awq.generation import fallback_reasons
from accelerate_awq.generation.call import GenerateCall
from accelerate_awq.generation.stats import CallStats


class Generate:
    def __init__(self, engines: EnginePool, foreign_layers: str | None) -> None:
        self.engines = engines
        self.foreign_layers = foreign_layers  # why another package's 4-bit layers were not taken over
        self.last_request: CallStats | None = None

    @staticmethod
    def of(model: nn.Module) -> "Generate | None":
        found = vars(model).get("generate")
        return found if isinstance(found, Generate) else None

    @property
    def model(self) -> PreTrainedModel:
        return self.engines.model

    @property
    def __wrapped__(self) -> MethodType:
        """The stock method, whose signature this has."""
        return MethodType(inspect.getattr_static(type(self.model), "generate"), self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def run(session: Session) -> Any:
            call = GenerateCall(session, args, kwargs)
            try:
                return call.run()
            finally:
                self.last_request = call.stats

        return self.engines.call(run)


def warm_up(model: PreTrainedModel) -> str | None:
    """Build the kernels and compile the step, by decoding a few tokens. Returns why `generate` is eager, if it is."""
    generate = Generate.of(model)
    if generate is None:
        return "accelerate_awq(model) has not been called"
    settings = vars(model.generation_config) | {"use_cache": True}

    def run(session: Session) -> str | None:
        reason = session.eager_reason or fallback_reasons.in_settings(settings.get, model)
        if reason is not None:
            return reason
        try:
            engine = session.engine
        except Unsupported as error:
            return str(error)
        engine.warm_up()
        return engine.eager_reason

    return generate.engines.call(run)
