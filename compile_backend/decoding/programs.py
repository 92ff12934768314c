"""The functions that are traced: a token or a draft after a cache, a token after pages, and a short prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import Cache, PreTrainedModel

from accelerate_awq.decoding.workspace import PagedWorkspace, StepInputs, Workspace
from accelerate_awq.model_patches.attention import with_step_attention
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT, takes_positions
from accelerate_awq.model_patches.rotaries import with_frequencies
from accelerate_awq.model_patches.stand_ins import shallow_copy
from accelerate_awq.model_patches.traced_caches import PagedCache, PromptCache, StepCache

PROMPT_BUCKETS = (16, 32, 64, 128, 256)
MAX_DRAFT_TOKENS = 32


def decode_step(model: PreTrainedModel, cache: Cache, inputs: StepInputs, **extra: Tensor) -> Any:
    return model.forward(
        input_ids=inputs.input_ids,
        attention_mask=inputs.attention_mask,
        use_cache=True,
        return_dict=True,
        **{CACHE_ARGUMENT: cache},
        **({"position_ids": inputs.position_ids} if model.takes_positions else {}),
        **extra,
    ).logits


def paged_step(model: PreTrainedModel, cache: Cache, inputs: StepInputs) -> Any:
    given = {"input_ids": inputs.input_ids, "position_ids": inputs.position_ids, "attention_mask": inputs.table >= 0}
    return model.forward(**given, use_cache=True, return_dict=True, **{CACHE_ARGUMENT: cache}).logits


def prompt_step(model: PreTrainedModel, cache: Cache, inputs: StepInputs) -> Any:
    return decode_step(model, cache, inputs, logits_to_keep=inputs.position)


@dataclass(frozen=True)
class Program:
    name: str
    function: Callable[[PreTrainedModel, Cache, StepInputs], Any]
    fewest_tokens: int
    follows_cache: bool = True
    own_attention: bool = False  # the model's, over the whole cache, and not `decode_attention`

    def inputs(self, workspace: Workspace, tokens: int | None = None) -> StepInputs:
        return workspace.inputs(tokens or self.fewest_tokens, self.follows_cache)

    def arguments(
        self, model: PreTrainedModel, workspace: Workspace, inputs: StepInputs
    ) -> tuple[PreTrainedModel, Cache, StepInputs]:
        stand_in = shallow_copy(with_frequencies(model, workspace.frequencies))
        vars(stand_in)["takes_positions"] = takes_positions(model)
        if isinstance(workspace, PagedWorkspace):
            stand_in = with_step_attention(stand_in, inputs.position, False, inputs.table)
            return stand_in, PagedCache(workspace.cache, inputs.slots, inputs.table), inputs
        if not self.own_attention:
            stand_in = with_step_attention(stand_in, inputs.position, tokens_are_rows=self.fewest_tokens > 1)
        return stand_in, (StepCache if self.follows_cache else PromptCache)(workspace.cache, inputs.slots), inputs


DECODE = Program("the decode step", decode_step, 1)
DRAFT = Program("the step that checks drafts", decode_step, 2)
PAGED = Program("the step for continuous batching", paged_step, 1)
PROMPT = Program("the graph for short prompts", prompt_step, PROMPT_BUCKETS[0], follows_cache=False, own_attention=True)
