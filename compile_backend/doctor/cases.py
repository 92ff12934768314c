"""The calls that the doctor tries: a decoder layer's ops, in the shapes of real models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from accelerate_awq.custom_ops.samples import Arguments, Heads, Samples

Case = tuple[str, Arguments]


@dataclass(frozen=True)
class Layer:
    hidden: int
    intermediate: int
    heads: Heads
    group_size: int
    softcap: float = 0.0
    head_norm: float | None = None  # its offset
    has_sinks: bool = False
    sliding_window: int = 0


QWEN_7B = Layer(3584, 18944, Heads(28, 4, 128, 128), 128)
SMOL_360M = Layer(960, 2560, Heads(15, 5, 64, 64), 64, head_norm=0.0)
UNUSUAL = Layer(1440, 2336, Heads(4, 4, 256, 128), 32, softcap=50.0, head_norm=1.0, has_sinks=True, sliding_window=128)


def projections(samples: Samples, layer: Layer, row_counts: Sequence[int]) -> Iterator[Case]:
    heads, group = layer.heads, layer.group_size
    qkv = [count * heads.width for count in (heads.queries, heads.keys, heads.keys)]
    for rows in row_counts:
        yield "norm_linears", samples.norm_linears(rows, layer.hidden, qkv, group)
        yield "norm_gated", samples.norm_gated(rows, layer.hidden, [layer.intermediate] * 2, group, bias=False)
        yield "linear_residual", samples.linear_residual(rows, layer.intermediate, layer.hidden, group, bias=False)


def others(samples: Samples, layer: Layer) -> Iterator[Case]:
    yield "awq_matmul", samples.awq_matmul(20, layer.hidden, layer.hidden, layer.group_size)
    yield "top_experts", samples.top_experts(3, 60, 4)
    yield "expert_matmul", samples.expert_matmul(1, layer.hidden, 512, layer.group_size)
    yield "expert_gated", samples.expert_gated(16, layer.hidden, 512, layer.group_size)
    yield "expert_gated", samples.expert_gated(100, layer.hidden, 512, layer.group_size)
    yield "screened_head", samples.screened_head(1, layer.hidden, 4000, 20)
    yield "add_lora", samples.add_lora(3, layer.hidden, [layer.intermediate] * 2, 16, activation="silu")
    yield "rms_norm", samples.rms_norm(5, layer.hidden)
    yield "rotary", samples.rotary(2, 9, layer.heads)
    yield "causal_conv", samples.causal_conv([1, 9, 2], layer.hidden, 4)
    yield "gated_delta_rule", samples.gated_delta_rule([1, 9, 2], layer.heads, 128)
    yield "checksum", samples.checksum(5000)
    yield "feed", samples.feed(20, 3, 64)
    yield "penalize", samples.penalize(3, 5008, 304)
    yield "sample", samples.sample(12, 5008)
    yield "sample_into", samples.sample_into(12, 5008, is_greedy=True)
    options = (layer.heads, layer.softcap, layer.head_norm, layer.has_sinks, layer.sliding_window)
    for query_lens in ([1], [1] * 4, [1, 7], [1, 70, 40]):
        yield "paged_attention", samples.paged_attention(query_lens, [700, 200, 40, 9][: len(query_lens)], *options)
