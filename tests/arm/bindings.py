"""What csrc/bindings/ does, less its checks: from an op's arguments to calls of the driver."""

import math
from functools import partial
from types import SimpleNamespace

import torch

from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.rounded_cache import bits_of
from accelerate_awq.custom_ops.weights.layouts import DENSE, PANELS_INT8
from arm import emulator
from arm.emulator import Written

ACTIVATIONS = [None, "silu", "gelu", "gelu_tanh"]
NO_NORM = (None, 0.0, 0.0)
BINDINGS = {}


def library(isa, compiler):
    """Stands for the namespace of `torch.ops` that `load_library` returns."""
    run = partial(emulator.run, isa, compiler)

    def kernel(op):
        return SimpleNamespace(default=lambda *args: BINDINGS[op](run, OpCall(op, args)))

    return SimpleNamespace(checksums=partial(checksums, run), **{op: kernel(op) for op in BINDINGS})


def binding(function):
    BINDINGS[function.__name__] = function
    return function


def norm_of(call, weight):
    return weight, float(call.eps), float(call.offset)


def rows_of(x):
    return x, math.prod(x.shape[:-1]), x.shape[-1]


def with_width(x, width):
    return x.new_empty((*x.shape[:-1], width))


def layer(layout, weight, scales, zeros, bias, outputs):
    if layout == DENSE:
        return weight, None, None, None, bias, outputs
    return None, weight, scales, zeros, bias, outputs


def layers_of(call):
    absent = [None] * len(call.weights)
    parts = zip(call.weights, call.scales or absent, call.zeros or absent, call.biases, call.out_features, strict=True)
    return [layer(call.layout, *each) for each in parts]


def project(run, call, x, layers, widths, norm=NO_NORM, activation=None, residual=None):
    results = [with_width(x, width) for width in widths]
    group = 0 if call.layout == DENSE else call.group_size
    inputs = (rows_of(x), group, call.layout == PANELS_INT8.name, norm, layers)
    run("project", inputs, ACTIVATIONS.index(activation), residual, list(map(Written, results)))
    return results


def rowwise(run, x, dtype, norm=NO_NORM, residual=None, angles=(0, None, None)):
    result = torch.empty(x.shape, dtype=dtype)
    run("rowwise", x, Written(result), rows_of(x)[1:], norm, residual, angles)
    return result


@binding
def awq_matmul(run, call):
    only = layer(call.layout, call.qweight, call.scales, call.zeros, call.bias, call.out_features)
    return project(run, call, call.x, [only], [call.out_features])[0]


def project_experts(run, call, width, activation=None):
    result = call.x.new_empty((*call.chosen.shape, width))
    first = layer(call.layout, call.qweight, call.scales, call.zeros, None, call.out_features)
    inputs = (call.x, call.chosen.numel(), call.x.shape[-1], call.group_size, call.layout == PANELS_INT8.name)
    stacked = (inputs, NO_NORM, [first], ACTIVATIONS.index(activation), None, [Written(result)])
    run("project_experts", stacked, call.chosen, len(call.qweight), call.chosen.shape[1] // call.x.shape[1])
    return result


@binding
def expert_matmul(run, call):
    return project_experts(run, call, call.out_features)


@binding
def expert_gated(run, call):
    return project_experts(run, call, call.out_features // 2, call.activation)


@binding
def top_experts(run, call):
    shares = with_width(call.scores.float() if call.softmax else call.scores, call.k)
    chosen = torch.empty(shares.shape, dtype=torch.int64)
    sizes = (*rows_of(call.scores)[1:], call.k)
    run("route", call.scores, Written(shares), Written(chosen), sizes, call.softmax, call.normalize)
    return shares, chosen


@binding
def mix_experts(run, call):
    result = call.x.new_empty((len(call.x), call.x.shape[2]))
    run("mix", call.x, call.shares, Written(result), *call.x.shape)
    return result


@binding
def linear_residual(run, call):
    only = layer(call.layout, call.weight, call.scales, call.zeros, call.bias, call.out_features)
    return project(run, call, call.x, [only], [call.out_features], residual=call.residual)[0]


@binding
def norm_linears(run, call):
    return project(run, call, call.x, layers_of(call), call.out_features, norm_of(call, call.norm_weight))


@binding
def norm_gated(run, call):
    width = sum(call.out_features) // 2
    return project(run, call, call.x, layers_of(call), [width], norm_of(call, call.norm_weight), call.activation)[0]


@binding
def add_lora(run, call):
    parts = zip(call.bases, call.lora_a, call.lora_b, call.scalings, strict=True)
    layers = [(base, a, b, b.shape[-2], float(scaling)) for base, a, b, scaling in parts]
    results = [with_width(call.x, b.shape[-2]) for b in (call.lora_b[:1] if call.activation else call.lora_b)]
    inputs = (rows_of(call.x), call.lora_a[0].shape[-2], norm_of(call, call.norm_weight), layers)
    run("add_lora", inputs, ACTIVATIONS.index(call.activation), list(map(Written, results)), call.adapter_ids)
    return results


@binding
def screened_head(run, call):
    result = with_width(call.x, len(call.weight)).float()
    head = layer(DENSE, call.weight, None, None, call.bias, len(call.weight))
    screen = (call.codes, call.bounds, call.columns)
    run("screen", rows_of(call.x), norm_of(call, call.norm_weight), head, screen, call.lowered, call.k, Written(result))
    return result


@binding
def paged_attention(run, call):
    result = call.query.new_empty(call.query.shape)
    kv_heads, blocks, block_size, head_dim = call.key_cache.shape
    rounding = (0, None, None, 0)
    if call.key_means is not None:
        _, spans, head_dim = call.key_means.shape
        rounding = (bits_of(call.key_cache.shape[3], head_dim), call.key_gains, call.key_means, spans)
    seqs, table_width = call.block_table.shape
    rotary_dim = 0 if call.cos is None else call.cos.shape[-1]
    run(
        "attend",
        (len(call.query), seqs, call.query.shape[2] // head_dim, kv_heads, head_dim, rotary_dim),
        (blocks * block_size, block_size, table_width, call.sliding_window, call.chunk_size),
        (call.query, call.key, call.value, call.cos, call.sin, call.sinks),
        (Written(result), Written(call.key_cache), Written(call.value_cache)),
        (norm_of(call, call.query_norm), norm_of(call, call.key_norm)),
        (call.slot_mapping, call.block_table, call.seq_lens, call.query_start_loc, call.last_visible),
        (float(call.scale), float(call.softcap)),
        rounding,
    )
    return result


@binding
def latent_attention(run, call):
    heads, _, value_dim = call.value_weight.shape
    result = with_width(call.query, heads * value_dim)
    run(
        "latents",
        (len(call.query), *call.block_table.shape, *call.key_weight.shape, value_dim, *call.rotary_cache.shape[2:]),
        (call.query, call.latent, call.rotary_key, call.key_weight, call.value_weight),
        (Written(call.latent_cache), Written(call.rotary_cache), Written(result)),
        (call.slot_mapping, call.block_table, call.seq_lens, call.query_start_loc, float(call.scale)),
    )
    return result


def sequences_of(call):
    return len(call.read_slots), call.read_slots, call.write_slots, call.query_start_loc


@binding
def causal_conv(run, call):
    result = call.x.new_empty(call.x.shape)
    inputs = (sequences_of(call), *call.weight.shape, call.x, call.weight, call.bias)
    run("convolve", inputs, Written(call.states), Written(result), call.silu)
    return result


@binding
def gated_delta_rule(run, call):
    result = call.value.new_empty(call.value.shape)
    _, heads, value_dim = call.value.shape
    run(
        "delta_rule",
        sequences_of(call),
        (heads, *call.key.shape[1:], value_dim, *call.log_decay.shape[2:]),
        (call.query, call.key, call.value, call.log_decay, call.beta, Written(result)),
        (Written(call.states), call.l2_norm, float(call.scale)),
    )
    return result


@binding
def ordered_sum(run, call):
    shape, dim = call.x.shape, call.dim % call.x.dim()
    result = torch.empty(call.x.sum(dim, call.keepdim).shape, dtype=call.x.dtype)
    sizes = (math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))
    run("sum", call.x, Written(result), sizes, dim == len(shape) - 1, float(shape[dim] if call.mean else 1))
    return result


@binding
def pointwise(run, call):
    result = call.x.new_empty(call.x.shape)
    run("pointwise", call.function, call.x, Written(result), call.x.numel())
    return result


@binding
def rms_norm(run, call):
    return rowwise(run, call.x, call.x.dtype, norm_of(call, call.weight), call.residual)


@binding
def rotary(run, call):
    def rotate(heads):
        cos, sin = (each[:, None].float().expand(*heads.shape[:-1], -1) for each in (call.cos, call.sin))
        return rowwise(run, heads, heads.dtype, angles=(cos.shape[-1], cos, sin))

    return rotate(call.query), rotate(call.key)


@binding
def rotary_angles(run, call):
    """The binding computes the angles itself, and leaves only their rounding to an inner loop."""
    angles = call.positions[..., None].float() * call.inv_freq.repeat(2)
    return [rowwise(run, wide * call.scale, call.dtype) for wide in (angles.cos(), angles.sin())]


@binding
def penalize(run, call):
    call.logits.scatter_add_(1, call.bias_ids, call.bias.where(call.seq_lens[:, None] < call.bias_until, 0))
    seq_lens = call.seq_lens.clamp(max=call.token_ids.shape[1])
    penalties = (call.repetition_penalty, call.presence_penalty, call.frequency_penalty)
    for logits, *settings in zip(call.logits, call.token_ids, seq_lens, call.prompt_lens, *penalties, strict=True):
        run("penalize", Written(logits), len(logits), *settings)


@binding
def sample(run, call):
    tokens = torch.empty(len(call.logits), dtype=torch.int64)
    defaults = ((call.temperature, 0.0), (call.top_k, 0), (call.top_p, 1.0), (call.min_p, 0.0))
    for row, logits in enumerate(call.logits):
        settings = (default if setting is None else setting[row] for setting, default in defaults)
        run("sample", Written(tokens[row]), logits, len(logits), *settings, call.seeds[row], call.positions[row])
    return tokens


def checksums(run, tensors):
    sums = torch.empty(len(tensors), dtype=torch.int64)
    for index, tensor in enumerate(tensors):
        run("checksum", Written(sums[index]), tensor, tensor.nbytes)
    return sums.tolist()
