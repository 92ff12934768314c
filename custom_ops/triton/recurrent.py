"""The ops that carry a state. A program keeps its part of one sequence's state in registers for all the tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.gated_delta_rule import L2_EPS
from accelerate_awq.custom_ops.ops.samples import Arguments
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.runtime.tensor_trees import tensors_in
from accelerate_awq.custom_ops.triton.launching import aligned, launch, warp_options
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel

_CHANNELS = 128  # of a program of the convolution
_MAX_TAPS, _MAX_KEY_DIM = 16, 256
_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def causal_conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    query_start_loc: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    seq, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, stop = tl.load(query_start_loc + seq), tl.load(query_start_loc + seq + 1)
    source = tl.load(read_slots + seq)
    inside = channel < CHANNELS
    token = start
    while token < stop:
        target = tl.load(write_slots + token)
        total = tl.zeros((BLOCK,), tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, inside, other=0).to(tl.float32)
        for tap in tl.static_range(TAPS):
            value = _conv_input(x, states, channel, inside, token + 1 - TAPS + tap, start, source, CHANNELS, TAPS)
            total += value * tl.load(weight + channel * TAPS + tap, inside, other=0).to(tl.float32)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + token.to(tl.int64) * CHANNELS + channel, total, inside)
        if target > 0:
            for tap in tl.static_range(TAPS):
                kept = _conv_input(x, states, channel, inside, token + 1 - TAPS + tap, start, source, CHANNELS, TAPS)
                tl.store(states + (target.to(tl.int64) * TAPS + tap) * CHANNELS + channel, kept, inside)
        token += 1


@triton.jit
def _conv_input(
    x: tl.tensor,
    states: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    token: tl.tensor,
    start: tl.tensor,
    source: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Those before a sequence's `start` come from its state."""
    new = tl.load(x + token.to(tl.int64) * CHANNELS + channel, inside & (token >= start), other=0)
    row = (source.to(tl.int64) + 1) * TAPS + token - start
    old = tl.load(states + row * CHANNELS + channel, inside & (token < start) & (source > 0), other=0)
    return new.to(tl.float32) + old.to(tl.float32)


@triton.jit
def gated_delta_rule_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    states: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    query_start_loc: tl.tensor,
    out: tl.tensor,
    scale: float,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAY_ROWS: tl.constexpr,
    DECAY_COLUMNS: tl.constexpr,
    L2_NORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    seq, head = tl.program_id(0), tl.program_id(1)
    row, column = tl.arange(0, ROWS)[:, None], (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_row, is_column = row < KEY_DIM, column < VALUE_DIM
    source = tl.load(read_slots + seq)
    own, size = states + (head * KEY_DIM + row) * VALUE_DIM + column, HEADS * KEY_DIM * VALUE_DIM
    state = tl.load(own + source.to(tl.int64) * size, is_row & is_column & (source > 0), other=0)
    token, stop = tl.load(query_start_loc + seq), tl.load(query_start_loc + seq + 1)
    while token < stop:
        target = tl.load(write_slots + token)
        index, key_index = (
            token.to(tl.int64) * HEADS + head,
            token.to(tl.int64) * KEY_HEADS + head // (HEADS // KEY_HEADS),
        )
        q = tl.load(query + key_index * KEY_DIM + row, is_row, other=0).to(tl.float32)
        k = tl.load(key + key_index * KEY_DIM + row, is_row, other=0).to(tl.float32)
        if L2_NORM:
            q *= tl.rsqrt(tl.sum(q * q) + _L2_EPS)
            k *= tl.rsqrt(tl.sum(k * k) + _L2_EPS)
        decays = log_decay + index * (DECAY_ROWS * DECAY_COLUMNS)
        if DECAY_ROWS > 1:
            decays += tl.minimum(row, KEY_DIM - 1) * DECAY_COLUMNS
        if DECAY_COLUMNS > 1:
            decays += tl.minimum(column, VALUE_DIM - 1)
        state *= tl.exp(tl.load(decays).to(tl.float32))
        change = tl.load(value + index * VALUE_DIM + column, is_column, other=0).to(tl.float32)
        if beta is not None:
            change = (change - tl.sum(state * k, 0, keep_dims=True)) * tl.load(beta + index).to(tl.float32)
        state += k * change
        tl.store(out + index * VALUE_DIM + column, tl.sum(state * q, 0, keep_dims=True) * scale, is_column)
        if target > 0:
            tl.store(own + target.to(tl.int64) * size, state, is_row & is_column)
        token += 1


class _Recurrent(TunableKernel):
    packed: tuple[str, ...]  # the arguments with a row for each token

    def accepts(self, args: Arguments) -> bool:
        floats = [x for x in tensors_in(args) if x.is_floating_point()]
        return all(x.dtype in FLOAT_TYPES for x in floats) and OpCall(self.op, args).states.is_contiguous()

    def validate(self, args: Arguments) -> None:
        call = OpCall(self.op, args)
        seqs, tokens = len(call.read_slots), len(args[0])
        indices = {"read_slots": (seqs,), "write_slots": (tokens,), "query_start_loc": (seqs + 1,)}
        wanted = self.expected_shapes(call) | indices
        for name, shape in wanted.items():
            if (tensor := getattr(call, name)) is not None and tensor.shape != shape:
                raise RuntimeError(f"{name} has the shape {list(tensor.shape)}, expected {list(shape)}")

    def expected_shapes(self, call: OpCall) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def probe(self, args: Arguments) -> Arguments:
        """States of its own, for a new sequence and an old one."""
        call, device = OpCall(self.op, args), args[0].device
        noise = Noise(device)
        given = {name: x for name in self.packed if (x := getattr(call, name)) is not None}
        changes = {name: noise.like(x, 6, *x.shape[1:]) / 4 for name, x in given.items()}
        changes["states"] = noise.like(call.states, 5, *call.states.shape[1:])
        changes["read_slots"] = torch.tensor([0, 3], dtype=torch.int32, device=device)
        changes["write_slots"] = torch.tensor([0, 4, 0, 0, 2, 1], dtype=torch.int32, device=device)
        return call.replace(**changes, query_start_loc=torch.tensor([0, 5, 6], dtype=torch.int32, device=device))

    @staticmethod
    def indices(call: OpCall) -> tuple[Tensor, ...]:
        return aligned(call.read_slots), aligned(call.write_slots), aligned(call.query_start_loc)


class Convolutions(_Recurrent):
    packed = ("x",)

    def accepts(self, args: Arguments) -> bool:
        return super().accepts(args) and OpCall(self.op, args).weight.shape[-1] <= _MAX_TAPS

    def shape(self, args: Arguments) -> Shape:
        call = OpCall(self.op, args)
        dtypes = dtypes_of(call.x, call.weight, call.bias, call.states)
        return Shape("{} channels, {} taps", (*call.weight.shape, call.silu), dtypes)

    def expected_shapes(self, call: OpCall) -> dict[str, tuple[int, ...]]:
        channels, taps = call.weight.shape
        return {"x": (len(call.x), channels), "bias": (channels,), "states": (len(call.states), taps, channels)}

    def run(self, config: object, chip: Chip, args: Arguments) -> Tensor:
        call = OpCall(self.op, args)
        (channels, taps), out = call.weight.shape, call.x.new_empty(call.x.shape)
        inputs = (None if x is None else aligned(x) for x in (call.x, call.weight, call.bias))
        tensors = (*inputs, call.states, *self.indices(call), out)
        grid = len(call.read_slots), triton.cdiv(channels, _CHANNELS)
        launch(causal_conv_kernel, grid, *tensors, channels, taps, call.silu, _CHANNELS, num_warps=2)
        return out


class DeltaRules(_Recurrent):
    packed = ("query", "key", "value", "log_decay", "beta")

    def accepts(self, args: Arguments) -> bool:
        return super().accepts(args) and OpCall(self.op, args).key.shape[-1] <= _MAX_KEY_DIM

    def shape(self, args: Arguments) -> Shape:
        call = OpCall(self.op, args)
        sizes = (*self._sizes(call), call.l2_norm)
        return Shape("{}/{} heads of {} by {}", sizes, dtypes_of(*(getattr(call, name) for name in self.packed)))

    def expected_shapes(self, call: OpCall) -> dict[str, tuple[int, ...]]:
        tokens, (heads, key_heads, key_dim, value_dim, rows, columns) = len(call.value), self._sizes(call)
        if heads % key_heads:
            raise RuntimeError(f"{heads} heads cannot share {key_heads} key heads")
        return dict.fromkeys(("query", "key"), (tokens, key_heads, key_dim)) | {
            "log_decay": (tokens, heads, 1 if rows == 1 else key_dim, 1 if columns == 1 else value_dim),
            "beta": (tokens, heads),
            "states": (len(call.states), heads * key_dim * value_dim),
        }

    def precision(self, args: Arguments) -> torch.dtype:
        dtype: torch.dtype = OpCall(self.op, args).value.dtype
        return dtype

    def run(self, config: object, chip: Chip, args: Arguments) -> Tensor:
        call = OpCall(self.op, args)
        heads, _, key_dim, value_dim, *_ = sizes = self._sizes(call)
        rows, out = triton.next_power_of_2(key_dim), call.value.new_empty(call.value.shape)
        columns = min(triton.next_power_of_2(value_dim), max(2048 // rows, 16))
        inputs = (None if (x := getattr(call, name)) is None else aligned(x) for name in self.packed)
        tensors = (*inputs, call.states, *self.indices(call), out)
        grid = len(call.read_slots), heads, triton.cdiv(value_dim, columns)
        options = warp_options(chip, 4)
        launch(gated_delta_rule_kernel, grid, *tensors, call.scale, *sizes, call.l2_norm, rows, columns, **options)
        return out

    @staticmethod
    def _sizes(call: OpCall) -> tuple[int, ...]:
        return call.value.shape[1], *call.key.shape[1:], call.value.shape[2], *call.log_decay.shape[2:]


KERNELS = [Convolutions("causal_conv"), DeltaRules("gated_delta_rule")]
