"""What `accelerate_awq` installs as `model.generate`."""

import inspect
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.engine.lm_head import MIN_NEW_TOKENS
from accelerate_awq.engine.probe import Unsupported
from accelerate_awq.engine.sampler import NonFiniteLogits
from accelerate_awq.engine.sequence import Sequence, StopRules
from accelerate_awq.engine.session import EngineCache, Session
from accelerate_awq.generation import obstacles
from accelerate_awq.generation.request import Request, Tally


class Generate:
    def __init__(self, engines: EngineCache, foreign_layers: str | None) -> None:
        self.engines = engines
        self.foreign_layers = foreign_layers  # why another package's 4-bit layers were not taken over
        self.last_request: Tally | None = None
        self.last_batch: str | None = None  # why the last `generate_batch` was not ours, or not compiled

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
            request = Request(session, args, kwargs)
            try:
                return request.run()
            finally:
                self.last_request = request.tally

        return self.engines.call(run)


def warm_up(model: PreTrainedModel) -> str | None:
    """Build the kernels and compile the step, by decoding a few tokens. Returns why `generate` is eager, if it is."""
    if (generate := Generate.of(model)) is None:
        return "accelerate_awq(model) has not been called"
    settings = vars(model.generation_config) | {"use_cache": True}
    with interrupts.deferred(), generate.engines.session() as session:
        if obstacle := session.obstacle or obstacles.in_settings(settings.get, model):
            return obstacle
        try:
            session.add([seq := Sequence([0], stop=StopRules(MIN_NEW_TOKENS))])
        except Unsupported as error:
            return str(error)
        try:
            interrupts.allowed(lambda: session.engine.complete([seq]))
        finally:
            session.engine.abort([seq])
        if seq.error is not None and not isinstance(seq.error, NonFiniteLogits):  # token 0 may never have been trained
            raise seq.error
        return session.engine.runner.obstacle
