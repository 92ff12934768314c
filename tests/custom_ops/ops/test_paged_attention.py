"""What `paged_attention` can do beyond causal attention over an unrounded cache, in each of its kernels."""

import pytest
import torch

from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Heads, Samples
from accelerate_awq.custom_ops.runtime.tensor_trees import difference, map_tensors
from support.kernels import BUILDS, exact, on_cpu, place, variants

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
    samples = Samples(place(build)[0], torch.float32, "rows")
    arguments = samples.paged_attention(query_lens, [262, 45], Heads(2, 1, 32, 32), **options)
    expected = exact(OP, arguments)
    for run in variants(build, OP, arguments, most_blocks=32):
        own = map_tensors(torch.clone, arguments)
        assert difference(on_cpu((run(*own), own)), expected, torch.float32) is None
