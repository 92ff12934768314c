"""`latent_attention` against attention over expanded keys and values, in each of its kernels."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.latent_attention import LatentHeads
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.tensor_trees import difference, map_tensors
from support.kernel_builds import BUILDS, NATIVE, exact, kernel, on_cpu, place, variants
from support.op_cases import among_nans

OP = "latent_attention"
ODD = LatentHeads(queries=3, latent=44, key=10, rotary=6, value=21)
CALLS = {
    "decoding": ([1, 1], [300, 1], ODD, torch.float16),
    "DeepSeek's sizes": ([1], [40], LatentHeads(2, 512, 128, 64, 128), torch.bfloat16),
    "many heads": ([1], [20], LatentHeads(64, 16, 8, 8, 8), torch.float16),
    "drafts": ([3, 0, 1], [258, 0, 40], ODD, torch.float32),
    "prompts": ([50, 17], [70, 17], ODD._replace(queries=1), torch.float16),
}


@pytest.mark.parametrize("query_lens", [[1, 1], [12], [1, 12, 3]], ids=str)
def test_the_reference_is_attention_over_the_expanded_latents(query_lens):
    seq_lens = [30, 12, 19][: len(query_lens)]
    call = OpCall(OP, Samples("cpu", torch.float32, "rows").latent_attention(query_lens, seq_lens, ODD))
    results = OPS[OP].reference(*call.args).split(query_lens)
    for seq, (query, result) in enumerate(zip(call.query.split(query_lens), results, strict=True)):
        blocks, length = call.block_table[seq].long(), seq_lens[seq]
        latents, rotary_keys = (x[0, blocks].flatten(0, 1)[:length] for x in (call.latent_cache, call.rotary_cache))
        assert torch.equal(latents[-len(query) :], call.latent.split(query_lens)[seq][:, 0])
        assert torch.equal(rotary_keys[-len(query) :], call.rotary_key.split(query_lens)[seq][:, 0])
        keys = torch.cat((latents @ call.key_weight.mT, rotary_keys.expand(ODD.queries, -1, -1)), -1)
        mask = torch.ones(length, length).tril().bool()[-len(query) :]
        heads = query.view(len(query), ODD.queries, -1).transpose(0, 1)
        expected = F.scaled_dot_product_attention(heads, keys, latents @ call.value_weight, mask)
        torch.testing.assert_close(result[:, 0], expected.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", CALLS)
def test_kernels_match_the_reference_and_read_no_unwritten_slot(build, name):
    query_lens, seq_lens, heads, dtype = CALLS[name]
    clean = OpCall(OP, Samples(place(build)[0], dtype, "rows").latent_attention(query_lens, seq_lens, heads))
    expected, written = exact(OP, clean.args)
    for run in variants(build, OP, clean.args):
        call = OpCall(OP, map_tensors(among_nans, clean.args))
        for cache in (call.latent_cache, call.rotary_cache):
            for blocks, count, length in zip(call.block_table.long(), query_lens, seq_lens, strict=True):
                position = torch.arange(16 * len(blocks), device=cache.device).view(-1, 16, 1)
                cache[:, blocks] = cache[:, blocks].where(position < length - count, torch.nan)
        assert difference(on_cpu(run(*call.args)), expected, dtype) is None
        for cache in ("latent_cache", "rotary_cache"):
            ours, theirs = getattr(call, cache).cpu().float(), getattr(OpCall(OP, written), cache)
            assert torch.equal(ours[~ours.isnan()], theirs[~ours.isnan()])
            assert (~ours.isnan()).all(-1).sum() == sum(seq_lens)


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("heads", [ODD, LatentHeads(64, 16, 8, 8, 8)], ids=str)
def test_chunks_of_any_size_give_the_same_bits(isa, heads):
    call = OpCall(OP, Samples("cpu", torch.float32, "rows").latent_attention([290], [290], heads))
    expected = kernel(isa, OP)(*call.args)
    for start, stop in pairwise(accumulate([0, 1, 240, 2, 3, 4, 5, 6, 7, 20, 1, 1])):
        part = {name: getattr(call, name)[start:stop] for name in ("query", "latent", "rotary_key", "slot_mapping")}
        part |= {"seq_lens": torch.tensor([stop]).int(), "query_start_loc": torch.tensor([0, stop - start]).int()}
        assert torch.equal(kernel(isa, OP)(*call.replace(**part)), expected[start:stop])


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", OPS[OP].parameters[:7])
def test_a_tensor_of_the_wrong_shape_is_refused(build, name):
    call = OpCall(OP, Samples(place(build)[0], torch.float32, "rows").latent_attention([1], [9], ODD))
    tensor = getattr(call, name)
    cut = tensor[:, 1:] if name == "value_weight" else tensor[..., 1:]
    with pytest.raises(RuntimeError, match="has the shape"):
        kernel(build, OP)(*call.replace(**{name: cut.contiguous()}))
