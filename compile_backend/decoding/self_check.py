"""Before a graph from Inductor or from disk is trusted, its replays must agree with eager steps."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.notices import first_line
from accelerate_awq.custom_ops.registry import references_only
from accelerate_awq.custom_ops.samples import difference
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.decoding.programs import Program
from accelerate_awq.decoding.workspace import StepInputs, Workspace
from accelerate_awq.model_patches.parallel import ranks

Start = Callable[[PreTrainedModel, Workspace, StepInputs], tuple[Tensor, Callable[..., Tensor]]]

CURE = 'mode="eager" in accelerate_awq or load, or ACCELERATE_AWQ_DISABLE_KERNELS=all'
_SLOTS = 48
_REPLAYS = 3
# Rounding grows from layer to layer, so logits get a wide margin, as a share of their norm. A stale or misplaced
# input shows at once in the first layer's cache, which is held to the kernels' own tolerance.
_LOGIT_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.25}


def problem_with_replays(
    program: Program, start: Start, model: PreTrainedModel, like: Workspace, recorded: bool = True
) -> str | None:
    """A graph that is not `recorded` has no replays to go stale, and one step beside the device's kernels will do."""
    try:
        problems = list(_compare(program, start, model, like, recorded))
    except Exception as error:
        raise_if_broken(model.device, f"a replay of {program.name}", CURE)
        if ranks.is_split(model):  # the others are still in a collective, and must see this rank go
            raise
        return f"failed with {first_line(error)}"
    if ranks.is_split(model):
        problems = [problem for found in ranks.from_all(problems) for problem in found]
    return next(iter(problems), None)


def _compare(program: Program, start: Start, model: PreTrainedModel, like: Workspace, recorded: bool) -> Iterator[str]:
    # A saved graph may hold only for batches about as large as the one that it was found for.
    rows, tokens = min(like.batch, 2) if recorded else like.batch, program.fewest_tokens
    ours, plain = (like.scratch(rows, _SLOTS) for _ in range(2))
    inputs = program.inputs(ours)
    _, replay = start(model, ours, inputs)  # runs directly; the next call warms up, and the one after records
    for _ in range(2 * recorded):
        replay()
    for layer in ours.cache.slots:
        for buffer in layer.buffers:
            buffer.zero_()

    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    precision = model.dtype if model.dtype in _LOGIT_TOLERANCES else torch.float32
    for turn in range(_REPLAYS) if recorded else [1]:
        slot, count = (turn * tokens, tokens) if program.follows_cache else (0, tokens - 3 * turn)
        input_ids = torch.randint(vocabulary, (rows, count), generator=generator).to(model.device)
        inputs.set(slot, input_ids, torch.arange(count, device=model.device)[None] + 3 * turn, None)
        actual = replay().float()
        with torch.no_grad(), references_only() if recorded else nullcontext():
            expected = program.function(*program.arguments(model, plain, inputs)).float()
        if problem := difference(ours.cache.slots[0].buffers, plain.cache.slots[0].buffers, precision):
            yield f"wrote a cache that {problem}"
        if not (error := float((actual - expected).norm() / expected.norm())) <= _LOGIT_TOLERANCES[precision]:
            yield f"gave logits that are {error:.0%} off"
