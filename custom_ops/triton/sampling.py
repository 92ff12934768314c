"""`sample` and `sample_into`: two launches for greedy rows alone, and otherwise three on float32 logits."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Arguments
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.runtime.tensor_trees import tensors_in
from accelerate_awq.custom_ops.triton.launching import aligned, launch, warp_options
from accelerate_awq.custom_ops.triton.sampling_kernels import choose_kernel, greedy_kernel, maxima_kernel, weigh_kernel
from accelerate_awq.custom_ops.triton.sampling_shortlist import SLOTS
from accelerate_awq.custom_ops.triton.sampling_weights import CHUNK, COLUMNS
from accelerate_awq.custom_ops.tuning.probes import Shape
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel

_CHUNK_WARPS = 4
_ROW_WARPS = 8
_MIN_CHUNKS = 64  # so that vocabularies of up to 262,144 share their binaries
_MAX_VOCABULARY = 128 * CHUNK.value
_CUTS = ("temperature", "top_k", "top_p", "min_p")
_DTYPES = (torch.float32, torch.int64, torch.float32, torch.float32, torch.int64, torch.int64, torch.int64)
_PROBED_CUTS = (  # a row for each way to a token
    (0.0, 0, 1.0, 0.0),
    (0.7, 20, 0.8, 0.0),
    (2.0, 50, 1.0, 0.3),
    (0.3, 0, 0.6, 0.0),
    (0.6, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.05),
    (3.0, 0, 0.9, 0.0),
    (3.0, 300, 0.9, 0.01),
    (1e20, 0, 0.618, 0.0),  # all weights are equal, so the search covers the whole row and no rounding counts
)
_PROBED_LIKELY = 600


def sample_into(call: OpCall, tokens: Tensor, chip: Chip) -> None:
    is_greedy = call.temperature is None
    logits = aligned(call.logits if is_greedy else call.logits.float())
    rows, vocab_size = logits.shape
    grid = rows, triton.cdiv(vocab_size, CHUNK.value)
    chunks = max(triton.next_power_of_2(grid[1]), _MIN_CHUNKS)
    sizes = vocab_size, chunks
    cell_maxima = logits.new_empty((rows, chunks, COLUMNS.value), dtype=torch.float32)
    peaks = logits.new_empty((rows, chunks), dtype=torch.float32)
    peak_ids = logits.new_empty((rows, chunks), dtype=torch.int32)
    launch(maxima_kernel, grid, logits, cell_maxima, peaks, peak_ids, *sizes, **warp_options(chip, _CHUNK_WARPS))
    if is_greedy:
        launch(greedy_kernel, (rows,), peaks, peak_ids, tokens, *sizes, num_warps=1)
        return

    settings = _settings(call)
    totals = logits.new_empty((rows, chunks), dtype=torch.int64)
    launch(weigh_kernel, grid, logits, peaks, totals, *settings, *sizes, **warp_options(chip, _CHUNK_WARPS))
    scratch = logits.new_empty((rows, 2, SLOTS.value), dtype=torch.int32), torch.empty_like(logits)
    tensors = logits, cell_maxima, peaks, totals, *scratch, aligned(call.seeds), aligned(call.positions), tokens
    launch(choose_kernel, (rows,), *tensors, *settings, *sizes, **warp_options(chip, _ROW_WARPS))


def _settings(call: OpCall) -> tuple[Any, ...]:
    """The filters, and which optional ones are given. Unread tensors stand for the others, so one binary serves all."""
    optional = call.top_k, call.top_p, call.min_p
    placeholders = call.seeds, call.temperature, call.temperature
    filters = [unread if own is None else own for own, unread in zip(optional, placeholders, strict=True)]
    return tuple(map(aligned, (call.temperature, *filters))), *(int(own is not None) for own in optional)


def _probed_logits(rows: int, vocab_size: int) -> Tensor:
    """In quarters, so that they tie at every cut, and with a NaN in the last row.

    A card's `exp` is not torch's to the last bit, and among very many light tokens that could move a draw. So only a
    few have any weight, the same ones in the same order for every large vocabulary.
    """
    generator = torch.Generator().manual_seed(0)
    likely = torch.randn((rows, _PROBED_LIKELY), generator=generator, device="cpu")[:, :vocab_size] * 3
    logits = torch.randn((rows, vocab_size), generator=generator, device="cpu") * 3 - 100
    count = likely.shape[1]
    logits[:, torch.arange(count, device="cpu") * vocab_size // count] = likely
    logits[-1, -1] = torch.nan
    return (logits * 4).round() / 4


class Samplers(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        logits, *others = args
        fits = logits.dtype in FLOAT_TYPES and 0 < logits.shape[1] <= _MAX_VOCABULARY
        are_usual = all(x is None or x.dtype == dtype for x, dtype in zip(others, _DTYPES, strict=False))
        return fits and are_usual and all(x.is_contiguous() for x in OPS[self.op].written(args))

    def shape(self, args: Arguments) -> Shape:
        call = OpCall(self.op, args)
        if call.temperature is None:
            return Shape("greedy among {}", (call.logits.shape[1],), (call.logits.dtype,))
        return Shape("among {}", (call.logits.shape[1],), (torch.float32,))

    def validate(self, args: Arguments) -> None:
        logits, *others = tensors_in(args)
        if any(x.shape != logits.shape[:1] for x in others):
            raise RuntimeError(f"logits of shape {list(logits.shape)} need each setting once for each row")

    def probe(self, args: Arguments) -> Arguments:
        call = OpCall(self.op, args)
        device, rows = call.logits.device, len(_PROBED_CUTS) + 1
        seeds = torch.arange(rows, device=device) * 0x0123456789ABCDEF
        changes = {"logits": _probed_logits(rows, call.logits.shape[1]).to(device, call.logits.dtype)}
        changes |= {"seeds": seeds, "positions": torch.arange(rows, device=device)}
        if self.op == "sample_into":
            changes["tokens"] = torch.zeros_like(seeds)
        if call.temperature is None:
            return call.replace(**changes, **dict.fromkeys(_CUTS))
        columns = zip(*_PROBED_CUTS, _PROBED_CUTS[1], strict=True)
        for name, column, dtype in zip(_CUTS, columns, _DTYPES, strict=False):
            changes[name] = torch.tensor(column, dtype=dtype, device=device)
        return call.replace(**changes)

    def other_sizes(self, args: Arguments, tokens: int, seqs: int) -> Iterator[Arguments]:
        """Greedy rows come as the head gives them, or in float32 after penalties."""
        call = OpCall(self.op, args)
        yield call.replace(temperature=None)
        yield call.replace(logits=torch.empty_like(call.logits, dtype=torch.float32), temperature=None)
        yield call.replace(temperature=torch.empty_like(call.seeds, dtype=torch.float32))

    def run(self, config: Any, chip: Chip, args: Arguments) -> Tensor | None:
        call = OpCall(self.op, args)
        if self.op == "sample_into":
            sample_into(call, call.tokens, chip)
            return None
        tokens = call.seeds.new_empty(call.seeds.shape)
        sample_into(call, tokens, chip)
        return tokens


KERNELS = [Samplers("sample"), Samplers("sample_into")]
