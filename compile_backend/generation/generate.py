"""What `accelerate_awq` installs as `model.generate`."""

import inspect
from dataclasses import replace
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.config import EngineConfig
from accelerate_awq.drafters.choice import named_drafter
from accelerate_awq.engine import EnginePool, Session, Unsupported
from accelerate_awq.generation import fallback_reasons
from accelerate_awq.generation.call import GenerateCall
from accelerate_awq.generation.stats import CallStats

# With these the assistant has another tokenizer or is of another kind, or the engine would not choose the tokens.
_KEEPS_ASSISTED_LOOP = ("assistant_tokenizer", "speculation_type", "logits_processor", "output_scores", "output_logits")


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
        config = self._config_with_assistant(kwargs)

        def run(session: Session) -> Any:
            own = dict(kwargs)
            if config is not None and _has_drafter(session):
                del own["assistant_model"]
            call = GenerateCall(session, args, own)
            try:
                return call.run()
            finally:
                self.last_request = call.stats

        return self.engines.call(run, config)

    def _config_with_assistant(self, kwargs: dict[str, Any]) -> EngineConfig | None:
        """For a call whose `assistant_model` can be the engine's drafter. Any other is left to transformers."""
        assistant = kwargs.get("assistant_model")
        if assistant is None or any(kwargs.get(name) for name in _KEEPS_ASSISTED_LOOP):
            return None
        try:
            return replace(self.engines.config, draft=named_drafter(assistant, self.model).optional(), speculate=True)
        except ValueError:
            return None


def _has_drafter(session: Session) -> bool:
    try:
        return session.eager_reason is None and session.engine.has_drafter
    except Unsupported:
        return False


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
