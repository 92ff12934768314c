"""Hypothesis strategies that vary the sizes and options of the ops whose kernels have many paths."""

import torch
from hypothesis import strategies as st

from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.activations import ACTIVATIONS
from accelerate_awq.custom_ops.ops.samples import Heads, Samples
from accelerate_awq.custom_ops.weights.layouts import DENSE

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
OFFSETS = st.sampled_from([None, 0.0, 1.0])


def example(op, device, layout, dtype=torch.float32):
    return OPS[op].example_inputs(Samples(device, dtype, layout))


@st.composite
def cases(draw, op, device, layout, dense=False, most_rows=400, most_outputs=150):
    if dense and op in ("norm_linears", "norm_gated", "linear_residual") and draw(st.booleans()):
        layout, most_rows = DENSE, 16
    samples = Samples(device, draw(st.sampled_from(DTYPES)), layout, seed=draw(st.integers(0, 1000)))
    rows = draw(st.just(1) | st.integers(0, 16) | st.integers(1, most_rows))
    group = draw(st.sampled_from([128, 64, 32, 16, 8, 20, 3, 200]))
    widths = st.integers(1, most_outputs) | st.sampled_from([32, 128])  # some kernels take only whole tiles
    inputs, outputs, bias = group * draw(st.integers(1, 5)), draw(widths), draw(st.booleans())
    if op in ("awq_matmul", "linear_residual"):
        return getattr(samples, op)(rows, inputs, outputs, group, bias)
    if op == "expert_matmul":
        return samples.expert_matmul(min(rows, most_rows // 10), inputs, outputs, group, draw(st.booleans()))
    if op == "norm_linears":
        widths = draw(st.lists(st.integers(1, most_outputs), min_size=1, max_size=3))
        return samples.norm_linears(rows, inputs, widths, group, bias, draw(OFFSETS))
    if op == "norm_gated":
        widths = draw(st.sampled_from([[outputs, outputs], [128], [256]]))
        activation = draw(st.sampled_from(sorted(ACTIVATIONS)))
        return samples.norm_gated(rows, inputs, widths, group, bias, draw(OFFSETS), activation=activation)
    if op == "add_lora":
        activation = draw(st.sampled_from([None, None, *sorted(ACTIVATIONS)]))
        widths = [outputs] * 2 if activation else draw(st.lists(st.integers(1, most_outputs), min_size=1, max_size=3))
        rank = draw(st.sampled_from([16, 8, 1, 5, 35]))
        adapters = draw(st.sampled_from([3, None, 1]))
        return samples.add_lora(rows, inputs, widths, rank, draw(OFFSETS), activation, draw(st.booleans()), adapters)
    if op == "rms_norm":
        return samples.rms_norm(rows, inputs, draw(OFFSETS) or 0.0, draw(st.booleans()))
    if op == "penalize":
        return samples.penalize(rows, outputs, draw(st.integers(1, 200)))
    if op == "sample":
        logits, *settings, seeds, positions = samples.sample(rows, outputs)
        return logits, *(setting if draw(st.integers(0, 3)) else None for setting in settings), seeds, positions

    batch, keys, width = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.sampled_from([64, 128, 32, 80, 6]))
    rotated = draw(st.sampled_from([width, width // 4 * 2] + [0] * (op == "paged_attention")))
    heads = Heads(keys * draw(st.sampled_from([1, 2, 7])), keys, width, rotated)
    if op == "rotary":
        return samples.rotary(batch, draw(st.integers(1, 9)), heads, draw(st.booleans()))
    counts = draw(st.sampled_from([st.just(1), st.integers(1, 5), st.integers(0, most_rows // 2)]))
    query_lens = [draw(counts) for _ in range(batch)]
    query_lens = query_lens if sum(query_lens) > batch else [1] * batch
    seq_lens = [count + draw(st.just(0) | st.integers(0, 20) | st.integers(0, 2 * most_rows)) for count in query_lens]
    local = st.sampled_from([0, 0, 1, 7, 300])
    options = (draw(st.sampled_from([0.0, 2.0])), draw(OFFSETS), draw(st.booleans()), draw(local), draw(local))
    return samples.paged_attention(query_lens, seq_lens, heads, *options, draw(st.sampled_from([16, 16, 1, 5])))


def among_nans(tensor):
    """A copy with the same strides in the middle of a buffer of NaN, or of set bits for integers."""
    room = torch.full((tensor.numel() + 512,), torch.nan if tensor.is_floating_point() else 127, device=tensor.device)
    return room.to(tensor.dtype).as_strided(tensor.shape, tensor.stride(), 256).copy_(tensor)
