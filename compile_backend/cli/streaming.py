"""Printing an answer as it is written."""

import time

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from accelerate_awq.generation.config import eos_token_ids
from accelerate_awq.generation.generate import Generate


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[int]]:
    """The setting for `generate`. A fine-tuned model often names its end of turn only in the tokenizer."""
    own = tokenizer.eos_token_id
    return {} if own is None else {"eos_token_id": sorted(eos_token_ids(model.generation_config) | {own})}


class TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # the prompt's, then each new token's
        self.tokens: list[int] = []  # likewise

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        self.tokens += value.flatten().tolist()
        super().put(value)

    def summary(self, model: PreTrainedModel) -> str:
        if len(self.times) < 2:
            return "no new token"
        start, first, *rest = self.times
        rate = f", then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else ""
        if (generate := Generate.of(model)) and (last := generate.last_request) and last.accepted:
            rate += f", {last.tokens_per_step:.2f} tokens a step"
        return f"{1 + len(rest)} new token{'s' * bool(rest)}: the first in {first - start:.2f} s{rate}"
