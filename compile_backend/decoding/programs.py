"""The two functions that are traced: one token after a cache, and a short prompt into an empty one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import Cache, PreTrainedModel

from accelerate_awq.decoding.workspace import StepInputs, Workspace
from accelerate_awq.model_patches.attention import with_step_attention
from accelerate_awq.model_patches.cache import SlotCache
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.traced_caches import PromptCache, StepCache

PROMPT_BUCKETS = (16, 32, 64, 128, 256)


def _forward(model: PreTrainedModel, cache: Cache, inputs: StepInputs, **extra: Tensor) -> Any:
    return model.forward(
        input_ids=inputs.input_ids,
        position_ids=inputs.position_ids,
        attention_mask=inputs.attention_mask,
        use_cache=True,
        return_dict=True,
        **{CACHE_ARGUMENT: cache},
        **extra,
    ).logits


def decode_step(model: PreTrainedModel, cache: Cache, inputs: StepInputs) -> Any:
    return _forward(model, cache, inputs, step_position=inputs.position)


def prompt_step(model: PreTrainedModel, cache: Cache, inputs: StepInputs) -> Any:
    return _forward(model, cache, inputs, logits_to_keep=inputs.position)


@dataclass(frozen=True)
class Program:
    name: str
    function: Callable[[PreTrainedModel, Cache, StepInputs], Any]
    stand_in: Callable[[PreTrainedModel], PreTrainedModel]
    face: Callable[[SlotCache, Tensor], Cache]
    fewest_tokens: int

    def arguments(
        self, model: PreTrainedModel, workspace: Workspace, inputs: StepInputs
    ) -> tuple[PreTrainedModel, Cache, StepInputs]:
        return self.stand_in(model), self.face(workspace.cache, inputs.position), inputs


DECODE = Program("the decode step", decode_step, with_step_attention, StepCache, 1)
PROMPT = Program("the graph for short prompts", prompt_step, lambda model: model, PromptCache, PROMPT_BUCKETS[0])
