"""How one call of `generate` ran."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class CallStats:
    on_engine: bool = False  # False if transformers' loop chose the tokens
    has_prefilled: bool = False
    eager_prompt: str | None = None  # why
    cached: int = 0  # prompt tokens that were not computed again
    compiled: int = 0  # steps after the prompt
    screened: int = 0  # of the compiled steps, those whose head was screened
    drafts: int = 0  # of the compiled steps, those that checked a draft for transformers' loop
    accepted: int = 0  # tokens that speculation gained beyond one for each step
    eager: Counter[str] = field(default_factory=Counter)  # steps after the prompt, by reason

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.accepted / max(self.compiled, 1)

    def count(self, eager_reason: str | None, steps: int = 1) -> None:
        """The first that is counted is the prefill."""
        if not self.has_prefilled:
            self.has_prefilled = True
            self.eager_prompt = eager_reason
        elif eager_reason is None:
            self.compiled += steps
        elif steps:
            self.eager[eager_reason] += steps
