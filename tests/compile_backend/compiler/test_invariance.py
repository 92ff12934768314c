"""On a CPU a token gets the same bits whatever else is in its step, and a graph for which that is unsure says so."""

import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from transformers import CONFIG_MAPPING, DynamicCache

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.compiler.passes import invariance, run_passes
from accelerate_awq.compiler.passes.invariant_ops import use_invariant_ops
from accelerate_awq.custom_ops.device_registry import ANY_ROWS
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from support.architectures import tiny_architecture
from support.models import prompt, summary, tally
from support.op_cases import DTYPES

ARCHITECTURES = {  # float32 shows a difference most readily
    "qwen3_5": torch.float32,  # a gated delta net
    "qwen3_next": torch.bfloat16,  # with a shared expert and its gate
    "granitemoehybrid": torch.float32,  # Mamba-2
    "nemotron_h": torch.float16,  # with a sigmoid router that chooses among groups
    "lfm2_moe": torch.bfloat16,  # short convolutions
    "qwen3_moe": torch.float16,
    "gpt_oss": torch.float32,
    "gpt_neox": torch.float32,  # LayerNorm and GELU
}
# These leave a remainder after torch's vectors.
ODD_SIZES = {"intermediate_size": 72, "moe_intermediate_size": 40}


def odd_model(name, dtype):
    defaults = CONFIG_MAPPING[name]().get_text_config(decoder=True)
    model = tiny_architecture(name, **{key: size for key, size in ODD_SIZES.items() if hasattr(defaults, key)})
    for module in model.modules():
        if hasattr(module, "time_step_limit"):  # with one, transformers itself tells a prompt from an answer
            module.time_step_limit = (0.0, math.inf)
    return accelerate_awq(quantize(model.to(dtype), method="rtn", group_size=-1), prefix_cache=False)


@cache
def model_of(name):
    return odd_model(name, ARCHITECTURES[name])


def generate(model, ids, new_tokens=1, **options):
    """The text, and the logits of its last token."""
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None} | options
    output = model.generate(ids, max_new_tokens=new_tokens, output_logits=True, return_dict_in_generate=True, **options)
    assert not tally(model)[1]  # no step was eager
    return output.sequences, output.logits[-1]


def assert_same_bits_however_computed(model, length):
    text, decoded = generate(model, prompt(length), new_tokens=4)
    ids = text[:, :-1]
    assert decoded.isfinite().all()
    assert torch.equal(generate(model, ids)[1], decoded)

    cache = {CACHE_ARGUMENT: DynamicCache(config=model.config)}
    for stop in (1, 4, 23):
        generate(model, ids[:, :stop], **cache)
    assert torch.equal(generate(model, ids, **cache)[1], decoded)

    batch = torch.cat((prompt(ids.shape[1], 2, seed=1), ids))
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[5], [0], [0]])).long()
    assert torch.equal(generate(model, batch, attention_mask=mask)[1][2:], decoded)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_have_the_same_bits_decoded_in_one_prompt_in_chunks_and_beside_others(name):
    assert_same_bits_however_computed(model_of(name), 42)
    assert summary(model_of(name)).is_batch_invariant
    assert "would round differently" not in explain(model_of(name))


@pytest.mark.parametrize("name", ["granitemoehybrid", "gpt_oss"])
def test_logits_have_the_same_bits_where_threads_split_a_prompt(name):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_same_bits_however_computed(model_of(name), 300)
    finally:
        torch.set_num_threads(threads)


def test_a_mixture_of_experts_drafts_and_keeps_its_answer():
    model, options = model_of("qwen3_moe"), {"max_new_tokens": 40, "do_sample": False, "eos_token_id": None}
    ids = model.generate(prompt(4).repeat(1, 9), **options)
    plain = accelerate_awq(model, prefix_cache=False, speculate=False).generate(ids, **options)
    assert torch.equal(accelerate_awq(model, prefix_cache=False, speculate=True).generate(ids, **options), plain)
    assert "speculation  drafts from" in explain(model)


def invariant_rows(function, *others):
    """Of `function` on 5 tokens of 64 channels, once its result has been found unchanged by the passes."""
    found, x = [], torch.randn(5, 64, generator=torch.Generator().manual_seed(0))

    def backend(graph, inputs):
        run_passes(graph.graph)
        use_invariant_ops(graph.graph)
        found.append(invariance.invariant_rows(graph.graph))
        graph.recompile()
        return graph.forward

    torch._dynamo.mark_dynamic(x, 0)
    with torch.no_grad():
        actual = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(x, *others)
        torch.testing.assert_close(actual, function(x, *others), atol=1e-4, rtol=1e-4)
    return found[0]


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") + torch.tanh(x**3), ANY_ROWS),
        (lambda x: x.view(-1, 4, 16).sum(1) * x.square().mean((-1,), keepdim=True).pow(-0.5), ANY_ROWS),
        (lambda x: x.view(-1, 4, 16).transpose(1, 2).sigmoid().transpose(1, 2).view(-1, 64), ANY_ROWS),
        (lambda x: F.softplus(x, beta=2), 0),
        (lambda x: x.abs() ** 1.5, 0),
        (lambda x: x - x.mean(0), 0),
        (lambda x: x.view(-1, 4, 16).sum((1, 2)), 0),
        (lambda x: x.view(-1, 4, 16).softmax(1), 0),
        (lambda x: torch.add(x, x, alpha=0.3), 0),
        (lambda x: torch.var_mean(x, -1)[0], 0),
        (lambda x: torch.view_as_complex(x.view(-1, 32, 2)).square().abs(), 0),
    ],
)
def test_only_what_is_known_to_be_invariant_counts(function, expected):
    assert invariant_rows(function) == expected


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_wide_unquantised_layer_limits_the_rows_unless_it_is_the_head():
    narrow, wide, wanted = torch.randn(16, 64), torch.randn(64, 64), torch.tensor([1, 4])
    assert invariant_rows(lambda x, weight: F.linear(x, weight), narrow) == ANY_ROWS
    assert invariant_rows(lambda x, weight: F.linear(x, weight), wide) == 16
    assert invariant_rows(lambda x, weight, rows: F.linear(x.index_select(0, rows), weight), wide, wanted) == ANY_ROWS
    assert invariant_rows(lambda x, rows: F.mish(x.index_select(0, rows)), wanted) == 0


TRUSTED = {name: getattr(torch, name) for name in invariance._VECTORISED.split()} | {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], x.new_full(x.shape[-1:], 1.1), x.new_full(x.shape[-1:], 0.3)),
    "softmax": lambda x: x.softmax(-1),
    "topk": lambda x: x.round().topk(2, sorted=False).indices,
    "with a number": lambda x: (x * 1.702 + 0.3) / 1.7 - 0.1,
    "with a column": lambda x: (x * x[:, :1] + x[:, 1:2]) / x[:, 2:3],
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", TRUSTED)
def test_what_is_left_to_torch_gives_a_row_the_same_bits_alone(name, dtype):
    for width in (3, 75):
        x = (torch.rand(200, width, generator=torch.Generator().manual_seed(0)) * 5 + 0.1).to(dtype)
        assert torch.equal(TRUSTED[name](x), torch.cat([TRUSTED[name](row) for row in x.split(1)]))
