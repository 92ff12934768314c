"""What `paged_attention` can do beyond causal attention over an unrounded cache, in each of its kernels."""

from itertools import accumulate, pairwise

import pytest
import torch

from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.rounded_cache import KeyStatistics, RoundedCache, hadamard
from accelerate_awq.custom_ops.ops.samples import Heads, Samples
from accelerate_awq.custom_ops.runtime.tensor_trees import difference, map_tensors
from support.kernel_builds import BUILDS, NATIVE, exact, kernel, on_cpu, place, variants
from support.op_cases import among_nans

OP = "paged_attention"
reference = OPS[OP].reference


def test_the_tokens_of_a_span_see_each_other():
    call = OpCall(OP, Samples("cpu", torch.float32, "rows").paged_attention([11], [11], Heads(1, 1, 8, 0), span=3))
    mask = torch.ones(11, 11).tril().bool()
    mask[3:6, 3:6] = mask[9:, 9:] = True
    states = (x.transpose(0, 1) for x in (call.query, call.key, call.value))
    expected = torch.nn.functional.scaled_dot_product_attention(*states, attn_mask=mask)
    torch.testing.assert_close(reference(*call.args), expected.transpose(0, 1))


def test_queries_alone_read_what_an_earlier_call_wrote():
    samples = Samples("cpu", torch.float32, "rows")
    call = OpCall(OP, samples.paged_attention([1, 3], [20, 9], Heads(4, 2, 8, 8), offset=0.0))
    expected = reference(*call.args)
    assert torch.equal(reference(*call.replace(key=None, value=None)), expected)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("options", [{"span": 25, "sliding_window": 40}, {"writes": False}], ids=str)
@pytest.mark.parametrize("query_lens", [[1, 1], [9, 40]], ids=str)
def test_kernels_match_the_reference_with_spans_and_without_keys(build, options, query_lens):
    samples = Samples(place(build)[0], torch.float16, "rows")
    arguments = samples.paged_attention(query_lens, [262, 45], Heads(2, 1, 32, 32), **options)
    expected = exact(OP, arguments)
    for run in variants(build, OP, arguments, most_blocks=16)[-2:]:
        own = map_tensors(torch.clone, arguments)
        assert difference(on_cpu((run(*own), own)), expected, torch.float16) is None


def rounded_cache_of(call):
    return RoundedCache(call.key_cache, call.value_cache, KeyStatistics(call.key_gains, call.key_means))


def test_the_rotation_is_sylvester_s_hadamard_matrix():
    matrix = torch.ones(1, 1)
    for _ in range(5):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    torch.testing.assert_close(hadamard(torch.eye(64)), torch.block_diag(matrix, matrix) / 32**0.5)


@pytest.mark.parametrize(("bits", "most_error"), [(8, 0.007), (4, 0.09)])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_a_rounded_cache_returns_what_was_written_and_spares_the_other_slots(bits, most_error, size):
    samples = Samples("cpu", torch.float32, "rows")
    call = OpCall(OP, samples.paged_attention([1], [600], Heads(2, 2, 96, 0), cache_bits=bits))
    call.key_means.mul_(size)
    cache, slots = rounded_cache_of(call), torch.randperm(600, generator=samples.generator)
    states = samples.floats(2, 2, 500, 96) * size
    states[1, :, 0] = 0
    others = cache.read(slots[500:], slots[500:])
    cache.write(slots[:500], slots[:500], *states)
    found = torch.stack(cache.read(slots[:500], slots[:500]))
    assert most_error / 2 < (found - states).norm() / states.norm() < most_error
    assert not found[1, :, 0].any()
    assert all(map(torch.equal, cache.read(slots[500:], slots[500:]), others))


ROUNDED_CALLS = {
    "decoding": ([1, 1], [300, 1], Heads(1, 1, 64, 64), {}),
    "decoding with GQA": ([1], [70], Heads(7, 1, 128, 64), {"offset": 1.0, "sinks": True}),
    "drafts in a window": ([3, 0, 1], [300, 0, 40], Heads(1, 1, 96, 96), {"sliding_window": 50, "softcap": 2.0}),
    "prompts": ([30, 20], [270, 20], Heads(3, 1, 32, 32), {"span": 8}),
}


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", ROUNDED_CALLS)
def test_kernels_write_and_read_a_rounded_cache_as_the_reference_does(build, bits, name):
    """The last bit of a sum can tip a code, so a few words may differ. The kernel's own are what it has to read."""
    *sizes, options = ROUNDED_CALLS[name]
    dtype = torch.float32 if name == "decoding" else torch.float16  # in which the interpreter has fewer blocks to run
    before = OpCall(OP, Samples(place(build)[0], dtype, "rows").paged_attention(*sizes, **options, cache_bits=bits))
    expected = OpCall(OP, exact(OP, before.args)[1])
    for run in variants(build, OP, before.args, most_blocks=16)[-2:]:
        call = OpCall(OP, map_tensors(among_nans, before.args))
        result = run(*call.args)
        for cache in ("key_cache", "value_cache"):
            old, ours, theirs = (getattr(each, cache).cpu() for each in (before, call, expected))
            assert (ours != theirs).sum() <= (old != theirs).sum() // 50
        assert difference(result.cpu(), exact(OP, call.replace(key=None, value=None))[0], dtype) is None


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("bits", [0, 8, 4])
@pytest.mark.parametrize("heads", [Heads(1, 1, 96, 96), Heads(7, 1, 64, 64)], ids=str)
def test_chunks_of_any_size_give_the_same_bits_and_the_same_cache(isa, bits, heads):
    samples = Samples("cpu", torch.float32 if bits else torch.bfloat16, "rows")
    whole = OpCall(OP, samples.paged_attention([530], [530], heads, sliding_window=290, cache_bits=bits))
    chunked = OpCall(OP, map_tensors(torch.clone, whole.args))
    expected = kernel(isa, OP)(*whole.args)
    for start, stop in pairwise(accumulate([0, 1, 240, 2, 3, 4, 5, 6, 7, 8, 9, 243, 1, 1])):
        names = ("query", "key", "value", "cos", "sin", "slot_mapping")
        part = {name: getattr(chunked, name)[start:stop] for name in names}
        part |= {"seq_lens": torch.tensor([stop]).int(), "query_start_loc": torch.tensor([0, stop - start]).int()}
        assert torch.equal(kernel(isa, OP)(*chunked.replace(**part)), expected[start:stop])
    assert torch.equal(chunked.key_cache, whole.key_cache)
    assert torch.equal(chunked.value_cache, whole.value_cache)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", ["key_cache", "value_cache", "key_gains", "key_means"])
def test_a_rounded_cache_of_the_wrong_shape_is_refused(build, name):
    samples = Samples(place(build)[0], torch.float32, "rows")
    call = OpCall(OP, samples.paged_attention([1], [9], Heads(1, 1, 64, 0), cache_bits=4))
    with pytest.raises(RuntimeError, match=r"shape|multiple of 32"):
        kernel(build, OP)(*call.replace(**{name: getattr(call, name)[..., 1:].contiguous()}))
