"""What fails for one sequence, or for want of memory, leaves the others their own answers."""

import pytest
import torch

from accelerate_awq.engine import SamplingParams
from accelerate_awq.engine.kv_cache import sizing
from accelerate_awq.model_patches.paged.kv_cache import CacheGroup
from support.models import open_engine, prompt, sequence


def ids(length):
    return prompt(length, seed=length)[0].tolist()


class Counting:
    """A processor with a state: its n-th call forces token n."""

    def __init__(self, fails_in=None):
        self.calls, self.fails_in = 0, fails_in

    def __call__(self, input_ids, scores):
        self.calls += 1
        if self.calls == self.fails_in:
            raise ValueError("once only")
        return scores + 1e4 * (torch.arange(scores.shape[1]) == self.calls)


def test_a_step_that_is_tried_again_calls_no_processor_twice(qwen):
    processors = Counting(), Counting(fails_in=3), Counting()
    before, failing, after = seqs = [sequence(ids(4), 5, SamplingParams(processors=(own,))) for own in processors]
    with open_engine(qwen.model) as engine:
        engine.add(seqs)
        engine.complete(seqs)
    assert before.output_ids == after.output_ids == [1, 2, 3, 4, 5]
    assert (failing.output_ids, str(failing.error)) == ([1, 2], "once only")
    assert [own.calls for own in processors] == [5, 3, 5]


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
    ids=["a GPU's", "a CPU's"],
)
def test_a_cache_that_cannot_grow_pre_empts_and_fails_only_what_never_fits(qwen, monkeypatch, error):
    def allocate_with_little_room(group, spec, num_blocks):
        """The third tensor fails, when two have grown."""
        grown = sum(x.shape[group.kind.block_dim] > 8 for entry in group.entries for x in entry.tensors.values())
        if num_blocks > 8 and grown == 2:
            refused.append(num_blocks)
            raise error
        return allocate(group, spec, num_blocks)

    allocate, refused = CacheGroup._allocate, []
    monkeypatch.setattr(sizing, "_INITIAL_TOKENS", 64)
    *fitting, too_long = seqs = [sequence(ids(length), 30) for length in (40, 41, 200)]
    with open_engine(qwen.load()) as engine:
        monkeypatch.setattr(CacheGroup, "_allocate", allocate_with_little_room)
        engine.add(seqs)
        engine.complete(seqs)
        assert engine.stats().num_preemptions > 0
        group = engine._model.cache.groups[0]
        assert sum(x.nbytes for entry in group.entries for x in entry.tensors.values()) == group.nbytes
    assert 0 < len(refused) <= 4  # and not in every step
    assert isinstance(too_long.error, torch.OutOfMemoryError)
    for seq in fitting:
        tokens = seq.as_tensor()[:, : seq.prompt_len]
        options = {"max_new_tokens": 30, "do_sample": False, "eos_token_id": None}
        expected = qwen.twin.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        assert torch.equal(seq.as_tensor(), expected)
