"""PyTorch's own int4 matmul, for Apple's MPS and for a CPU on which our kernels cannot be built."""

import math
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES, Kernel, Kernels, KernelsUnavailable, TuningLog
from accelerate_awq.custom_ops.fallback import sampling
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.registry import OPS
from accelerate_awq.custom_ops.ops.samples import Arguments, Samples
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import Compiler, TunableKernel, TunedKernel
from accelerate_awq.custom_ops.weights.layouts import Layout, Packed, register_layout
from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, pack_nibbles, round_up

_BLOCK = 64  # outputs: PyTorch rearranges codes only within such a block, and each block alike
_MAX_FLOAT32_ROWS = 8  # on a CPU only bfloat16 is vectorised, so beyond this the reference is faster


def scale_pairs(scales: Tensor, zeros: Tensor, dtype: torch.dtype) -> Tensor:
    """`[G, N, 2]`, for a kernel that computes `(code - 8) * first + second`."""
    scales = scales.to(dtype).float()
    return torch.stack((scales, (8 - zeros.float()) * scales), dim=-1).to(dtype)


def _nibbles(qweight: Tensor, blocks: int) -> Tensor:
    packed = qweight.flatten().view(torch.uint8).view(blocks, -1)
    return torch.cat((packed & 15, packed >> 4), dim=1)


@lru_cache(maxsize=8)
def _places(device_type: str, inputs: int) -> Tensor:
    """Where each code of a block lies. The arrangement is not documented, so this packs the codes' own numbers."""
    numbers = torch.arange(_BLOCK * inputs).view(_BLOCK, inputs)
    found = torch.zeros(numbers.numel(), dtype=torch.long)
    for shift in range(0, numbers.numel().bit_length(), 4):
        digits = (numbers >> shift & 15).to(device_type, torch.uint8)
        found |= _nibbles(torch_compat.pack_int4(digits), 1)[0].cpu().long() << shift
    return found.argsort()


def _groups(group_size: int) -> tuple[int, int]:
    """A group's size with its padding, and the size of the pieces in which the kernel takes it."""
    padded = round_up(group_size, 32)
    return padded, math.gcd(padded, 256)


class Builtin(Layout):
    """`qweight` as PyTorch arranges them, the scales as they were, and `scale_pairs` in the place of the zeros."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.dtype = torch.bfloat16 if device_type == "cpu" else torch.float16
        variant = torch.backends.cpu.get_cpu_capability().lower() if device_type == "cpu" else device_type
        self.name = f"builtin-{variant}"

    def pack(self, weight: QuantizedWeight) -> Packed:
        (padded, piece), missing = _groups(weight.group_size), -weight.out_features % _BLOCK
        codes = weight.codes().unflatten(0, (-1, weight.group_size))
        codes = F.pad(codes, (0, missing, 0, padded - weight.group_size)).flatten(0, 1)
        pairs = F.pad(scale_pairs(weight.scales, weight.zeros, self.dtype), (0, 0, 0, missing))
        return Packed(
            torch_compat.pack_int4(codes.T), weight.scales.contiguous(), pairs.repeat_interleave(padded // piece, 0)
        )

    def unpack(self, packed: Packed, group_size: int, out_features: int) -> QuantizedWeight:
        (padded, piece), groups = _groups(group_size), len(packed.scales)
        places = _places(self.device_type, groups * padded).to(packed.qweight.device)
        codes = _nibbles(packed.qweight, packed.zeros.shape[1] // _BLOCK).index_select(1, places)
        codes = codes.view(-1, groups, padded)[:out_features, :, :group_size].flatten(1)
        zeros = _zeros(packed.zeros[:: padded // piece, :out_features])
        return QuantizedWeight(pack_nibbles(codes.T), zeros, packed.scales, group_size)


def _zeros(pairs: Tensor) -> Tensor:
    """A zero point is a small integer, so it survives the pair's rounding. Under a scale of 0 any will do."""
    scales, shifts = pairs.float().unbind(-1)
    return (8 - (shifts / scales).nan_to_num(0, 0, 0)).round().to(torch.uint8)


class _Matmul(TunableKernel):
    def __init__(self, layout: Builtin) -> None:
        super().__init__("awq_matmul")
        self._layout = layout
        self.takes = OPS[self.op].by_name(self._takes)

    def _takes(self, x: Tensor, layout: str) -> bool:
        is_slow = x.dtype == torch.float32 and x.is_cpu and x.numel() > _MAX_FLOAT32_ROWS * x.shape[-1]
        return x.dtype in FLOAT_TYPES and layout == self._layout.name and not is_slow

    def accepts(self, args: Arguments) -> bool:
        return self.takes(*args)

    def shape(self, args: Arguments) -> Shape:
        x, *_, group_size, outputs = args
        return Shape("{} to {}, group {}", (x.shape[-1], outputs, group_size, x.numel() == x.shape[-1]), dtypes_of(x))

    def validate(self, args: Arguments) -> None:
        call = OpCall(self.op, args)
        if call.x.shape[-1] != (inputs := len(call.scales) * call.group_size):
            raise RuntimeError(f"an input of {call.x.shape[-1]} features does not fit a weight with {inputs}")

    def probe(self, args: Arguments) -> Arguments:
        x = (call := OpCall(self.op, args)).x
        return call.replace(x=Noise(x.device).like(x, min(x.numel() // x.shape[-1], 5), x.shape[-1]))

    def precision(self, args: Arguments) -> torch.dtype:
        return torch.bfloat16 if args[0].is_cpu and args[0].dtype == torch.float16 else args[0].dtype

    def run(self, config: Any, chip: Chip, args: Arguments) -> Tensor:
        x, qweight, scales, pairs, bias, _, group_size, outputs = args
        (padded, piece), dtype = _groups(group_size), self.precision(args)
        rows = x.reshape(-1, x.shape[-1]).to(dtype=dtype)
        if padded != group_size:
            rows = F.pad(rows.unflatten(1, (-1, group_size)), (0, padded - group_size)).flatten(1)
        if pairs.dtype != dtype:
            exact = F.pad(scales, (0, pairs.shape[1] - outputs)).repeat_interleave(padded // piece, 0)
            pairs = scale_pairs(exact, _zeros(pairs), dtype)
        result = torch_compat.int4_matmul(rows.contiguous(), qweight, piece, pairs)
        if outputs % _BLOCK:
            result = result[:, :outputs].contiguous()
        result = result.view(*x.shape[:-1], outputs).type_as(x)
        return result if bias is None else result.add_(bias)


def builtin_kernels(device_type: str) -> Kernels:
    layout, tuning_log = Builtin(device_type), TuningLog()
    weight = Samples(device_type, torch.float32, layout.name).weight(192, 3 * _BLOCK, 64)
    try:
        is_lossless = torch.equal(layout.unpack(layout.pack(weight), 64, 3 * _BLOCK).qweight, weight.qweight)
    except RuntimeError as error:
        raise KernelsUnavailable(f"PyTorch's int4 packing failed ({first_line(error)}). Update torch.") from error
    if not is_lossless:
        raise KernelsUnavailable("this torch packs int4 weights in a way that cannot be undone. Please report it.")
    register_layout(layout)
    tunable = _Matmul(layout)
    kernel = Kernel(TunedKernel(tunable, tuning_log, Compiler(torch.__version__)), tunable.takes)
    arithmetic = ", in bfloat16 for 16-bit models" if device_type == "cpu" else ""
    by_op = {"awq_matmul": kernel} | ({"sample": sampling.SAMPLE} if device_type == "cpu" else {})
    return Kernels(f"PyTorch's built-in int4 matmul{arithmetic}", by_op, tuning_log, layout)
