"""The passes on small functions: what they must match, and the look-alikes that they must not get wrong."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama import modeling_llama as llama

from accelerate_awq.compiler.backend import compile_graph
from accelerate_awq.compiler.passes import matching, run_passes
from accelerate_awq.compiler.passes.selection import select_after_attention
from accelerate_awq.custom_ops import ops
from support.op_cases import Samples

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def fusions(function, *shapes):
    """The ops in `function` after the passes, once its results have been found unchanged."""
    found = {}

    def backend(graph, inputs):
        compiled = compile_graph(graph, inputs, "default")
        found.update(compiled.summary.ops)
        return compiled.run

    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    with torch.no_grad():
        actual = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*[x.clone() for x in inputs])
        torch.testing.assert_close(actual, function(*inputs), atol=1e-4, rtol=1e-4, equal_nan=True)
    return found


HEADS, ANGLES = (4, 4, 4, 8), (4, 4, 8)  # equal sizes, so that a mixed-up dimension raises no error


def rotary_with(turn, spread=lambda table: table.unsqueeze(1)):
    return lambda q, k, cos, sin: tuple(x * spread(cos) + turn(x) * spread(sin) for x in (q, k))


def test_llama_s_rotary_is_matched():
    assert fusions(llama.apply_rotary_pos_emb, HEADS, HEADS, ANGLES, ANGLES) == {"rotary": 1}


@pytest.mark.parametrize(
    "function",
    [
        cohere.apply_rotary_pos_emb,
        rotary_with(lambda x: torch.cat((x[..., 4:], -x[..., :4]), -1)),
        rotary_with(lambda x: torch.cat((-x[..., :4], x[..., 4:]), -1)),
        rotary_with(lambda x: torch.cat((-x[..., 2:], x[..., :2]), -1)),
        rotary_with(lambda x: torch.cat((-x[:, :, 2:], x[:, :, :2]), 2)),
        rotary_with(llama.rotate_half, spread=lambda table: table.unsqueeze(2)),
    ],
    ids=["cohere", "other sign", "not swapped", "uneven", "other dimension", "heads last"],
)
def test_look_alikes_of_the_rotary_stay(function):
    assert fusions(function, HEADS, HEADS, ANGLES, ANGLES) == {}


def test_a_view_still_works_on_the_rotary_s_result():
    def function(q, k, cos, sin):
        q, _ = turned = llama.apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        return q.transpose(1, 2).view(4, 4, 32), turned[1]

    assert fusions(function, HEADS, HEADS, ANGLES, ANGLES) == {"rotary": 1}


@pytest.mark.parametrize("norm", [llama.LlamaRMSNorm, Gemma2RMSNorm])
def test_each_norm_keeps_its_own_formula(norm):
    module = norm(8, eps=0.3)
    torch.nn.init.normal_(module.weight)
    assert fusions(module, (8, 8)) == {"rms_norm": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.1)),
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(-1) + 0.1)),
        lambda x, w: w * (x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1)),
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 0.1)),
        lambda x, w: w * (x * torch.rsqrt((x - 1).pow(2).mean(-1, keepdim=True) + 0.1)),
        lambda x, w: w[:, None] * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)),
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)).half(),
    ],
    ids=["columns", "no keepdim", "fourth power", "sum", "other input", "gain by row", "rounded between"],
)
def test_look_alikes_of_the_norm_stay(function):
    assert fusions(function, (8, 8), (8,)) == {}


def test_nothing_moves_across_a_write():
    def function(x, first, second):
        before = F.linear(x, first)
        x.mul_(2)
        return before + x, F.linear(x, second)

    assert fusions(function, (2, 8), (8, 8), (8, 8)) == {}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, a, b: F.gelu(F.linear(x, a)) * F.linear(x, b), {"norm_gated": 1}),
        (lambda x, a, b: F.relu(F.linear(x, a)) * F.linear(x, b), {"norm_linears": 1}),
        (lambda x, a, b: F.silu(F.linear(x, a)) * F.linear(x + 1, b), {"norm_linears": 2}),
        (lambda x, a, b: F.silu((h := F.linear(x, a).chunk(2, -1))[0]) * h[1], {"norm_gated": 1}),
        (lambda x, a, b: F.silu((h := F.linear(x, a).chunk(2, -1))[1]) * h[0], {"norm_linears": 1}),
        (lambda x, a, b: x + F.linear(x, a), {"linear_residual": 1}),
        (lambda x, a, b: x[:1] + F.linear(x, a), {"norm_linears": 1}),
        (lambda x, a, b: torch.add(x, F.linear(x, a), alpha=2), {"norm_linears": 1}),
        (lambda x, a, b: (x + (y := F.linear(x, a)), y), {"norm_linears": 1}),
    ],
    ids=["gate", "relu", "two inputs", "halves", "halves swapped", "residual", "broadcast", "alpha", "needed twice"],
)
def test_linear_layers(function, expected):
    assert fusions(function, (2, 8), (8, 8), (8, 8)) == expected


@pytest.mark.parametrize(
    ("also_returned", "rows"), [(None, [2, 2, 2, 2]), ("part", [9, 9, 2, 2]), ("last", [9, 9, 9, 9])]
)
def test_after_the_last_attention_only_rows_that_need_logits_are_computed(also_returned, rows):
    samples, found = Samples("cpu", torch.float32, "panels"), []
    x, *pair = samples.norm_linears(9, 64, [64, 64], 32)
    _, _, *layer = samples.linear_residual(9, 64, 64, 32)

    def function(x, indices):
        mixed = x.cumsum(0)
        part, other = ops.norm_linears(ops.linear_residual(mixed, x, *layer), *pair)
        last = ops.linear_residual(ops.linear_residual(part, other, *layer), x, *layer)
        return last.index_select(0, indices), {None: mixed, "part": part, "last": last}[also_returned]

    def backend(graph, _):
        run_passes(graph.graph)
        select_after_attention(graph.graph)
        found.extend(len(matching.value(node.args[0])) for node in graph.graph.nodes if node.target in ops.BY_TARGET)
        graph.recompile()
        return graph

    arguments = x, torch.tensor([8, 3])
    with torch.no_grad():
        actual = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*arguments)
        torch.testing.assert_close(actual, function(*arguments), atol=0, rtol=0)
    assert found == rows


@pytest.mark.parametrize(
    ("first", "second", "matmuls"),
    [((3, 4, 1), (3, 1, 5), 0), ((4, 1), (2, 1, 5), 0), ((4, 2), (2, 5), 1), ((4, 1), (1,), 1)],
)
def test_only_an_outer_product_becomes_a_multiplication(first, second, matmuls):
    def backend(graph, _):
        run_passes(graph.graph)
        assert [matching.name_of(node) for node in graph.graph.nodes].count("matmul") == matmuls
        graph.recompile()
        return graph

    a, b = torch.randn(first[::-1]).permute(*reversed(range(len(first)))), torch.randn(second)
    assert torch.equal(torch.compile(lambda a, b: (a @ b).view(-1), backend=backend)(a, b), (a @ b).view(-1))
