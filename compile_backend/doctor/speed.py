"""Our matmul beside `torch.matmul` on unquantised weights and PyTorch's tinygemm."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops import ops, torch_compat
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.fallback.torch_int4 import scale_pairs
from accelerate_awq.custom_ops.ops.samples import Arguments, Samples
from accelerate_awq.custom_ops.tuning.timing import seconds

ROW_COUNTS = (1, 4, 16, 64, 256, 1024, 4096)
_GROUP = 128


def matmul_shape(where: torch.device) -> tuple[int, int]:
    return (2048, 4096) if where.type == "cpu" else (4096, 14336)


def time_matmuls(where: torch.device) -> Iterator[dict[str, Any]]:
    """Microseconds for each contender, and the rate at which ours moves its weights and activations."""
    (inputs, outputs), layout = matmul_shape(where), device_for(where).current_layout
    samples = Samples(where, torch.float16, layout.name)
    weight = samples.weight(inputs, outputs, _GROUP)
    packed = layout.pack(weight)
    contenders: dict[str, tuple[torch.dtype, Callable[..., Tensor], Arguments]] = {
        "ours": (torch.float16, ops.awq_matmul, (*packed, None, layout.name, _GROUP, outputs))
    }
    for dtype in (torch.bfloat16, torch.float32) if where.type == "cpu" else (torch.float16,):
        dense = weight.dequantize().to(dtype).contiguous()
        contenders[str(dtype).removeprefix("torch.")] = dtype, F.linear, (dense,)
    try:
        pairs = scale_pairs(weight.scales, weight.zeros, torch.bfloat16)
        theirs = torch_compat.pack_int4(weight.codes().T), _GROUP, pairs
        torch_compat.int4_matmul(samples.floats(1, inputs).bfloat16(), *theirs)
        contenders["tinygemm"] = torch.bfloat16, torch_compat.int4_matmul, theirs
    except RuntimeError:  # PyTorch has none for a T4 or for RDNA
        pass

    for rows in ROW_COUNTS:
        x, repeats = samples.floats(rows, inputs), 1 if where.type == "cpu" and rows > 64 else 9
        times = {name: seconds(call, (x.to(t), *rest), repeats) for name, (t, call, rest) in contenders.items()}
        moved = sum(tensor.nbytes for tensor in packed) + 2 * rows * (inputs + outputs)
        microseconds = {name: round(time * 1e6, 1) for name, time in times.items()}
        yield {"rows": rows, "microseconds": microseconds, "gb_per_s": round(moved / times["ours"] / 1e9, 1)}
