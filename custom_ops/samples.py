"""Random arguments for each op, and the comparison of a kernel with its reference on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from accelerate_awq.custom_ops.layouts import DENSE, layout_named
from accelerate_awq.custom_ops.packing import QuantizedWeight, ceil_div
from accelerate_awq.custom_ops.screen import Screen

Arguments = tuple[Any, ...]

# Relative to the largest expected value: a few roundings to the dtype, and for float32 a different order of summing.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Heads:
    """The shape of an attention layer, with `rotated` channels of each head under the rotary."""

    queries: int
    keys: int
    width: int
    rotated: int


class Samples:
    """Each method named after an op returns arguments for it. The global random state is not touched."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype, layout: str, seed: int = 0) -> None:
        self.device, self.dtype, self.layout = torch.device(device), dtype, layout
        self._generator = torch.Generator().manual_seed(seed)
        self._origin = "meta" if self.device.type == "meta" else "cpu"  # the same values on every device

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._origin).to(self.device, self.dtype)

    def weight(
        self, inputs: int, outputs: int, group_size: int, scale_type: torch.dtype = torch.float16
    ) -> QuantizedWeight:
        def integers(low: int, high: int, rows: int, dtype: torch.dtype) -> Tensor:
            options: dict[str, Any] = {"generator": self._generator, "dtype": dtype, "device": self._origin}
            return torch.randint(low, high, (rows, outputs), **options).to(self.device)

        scales = (self.floats(inputs // group_size, outputs) * 0.15 * inputs**-0.5).to(scale_type)
        words = integers(-(2**31), 2**31, ceil_div(inputs, 8), torch.int32)
        words[-1] &= -1 if inputs % 8 == 0 else 16 ** (inputs % 8) - 1
        return QuantizedWeight(words, integers(0, 16, len(scales), torch.uint8), scales, group_size)

    def awq_matmul(self, rows: int, inputs: int, outputs: int, group_size: int, bias: bool = True) -> Arguments:
        return (
            self.floats(rows, inputs),
            *self._layer(inputs, outputs, group_size, bias),
            self.layout,
            group_size,
            outputs,
        )

    def expert_matmul(self, tokens: int, inputs: int, outputs: int, group_size: int, shared: bool = True) -> Arguments:
        """Each token takes two of five experts, with one input for both if `shared`."""
        stacks = zip(*(self._layer(inputs, outputs, group_size, False)[:3] for _ in range(5)), strict=True)
        chosen = torch.rand((tokens, 5), generator=self._generator).argsort(1)[:, :2].contiguous().to(self.device)
        x = self.floats(tokens, 1 if shared else 2, inputs)
        return x, chosen, *map(torch.stack, stacks), self.layout, group_size, outputs

    def expert_gated(self, *sizes: Any, activation: str = "silu") -> Arguments:
        return *self.expert_matmul(*sizes), activation

    def top_experts(self, tokens: int, experts: int, k: int, softmax: bool = True, normalize: bool = True) -> Arguments:
        """No two of the best are equal."""
        ranks = torch.rand((tokens, experts), generator=self._generator).argsort(1)
        return (2 - ranks / 8).to(self.device, self.dtype), k, softmax, normalize

    def linear_residual(self, rows: int, inputs: int, outputs: int, group_size: int, bias: bool = True) -> Arguments:
        x, *rest = self.awq_matmul(rows, inputs, outputs, group_size, bias)
        return x, self.floats(rows, outputs), *rest

    def norm_linears(
        self,
        rows: int,
        inputs: int,
        widths: Sequence[int],
        group_size: int,
        bias: bool = True,
        offset: float | None = 0.0,
    ) -> Arguments:
        """An `offset` of None leaves out the norm."""
        weights, scales, zeros, biases = zip(*(self._layer(inputs, n, group_size, bias) for n in widths), strict=True)
        packing = ([], []) if self.layout == DENSE else (list(scales), list(zeros))
        norm = (None if offset is None else self.floats(inputs), 1e-5, offset or 0.0)
        return (
            self.floats(rows, inputs),
            *norm,
            list(weights),
            *packing,
            list(biases),
            self.layout,
            group_size,
            list(widths),
        )

    def norm_gated(self, *sizes: Any, activation: str = "silu", **options: Any) -> Arguments:
        return *self.norm_linears(*sizes, **options), activation

    def add_lora(
        self,
        rows: int,
        inputs: int,
        widths: Sequence[int],
        rank: int,
        offset: float | None = 0.0,
        activation: str | None = None,
        in_float32: bool = True,
    ) -> Arguments:
        """PEFT keeps adapters in float32, unless it is told not to."""

        def weight(outputs: int, inputs: int) -> Tensor:
            return (self.floats(outputs, inputs) * inputs**-0.5).to(torch.float32 if in_float32 else self.dtype)

        return (
            *(self.floats(rows, inputs), None if offset is None else self.floats(inputs), 1e-5, offset or 0.0),
            [self.floats(rows, width) for width in widths],
            *([weight(rank, inputs) for _ in widths], [weight(width, rank) for width in widths]),
            *([2.0 / (1 + index) for index in range(len(widths))], activation),
        )

    def screened_head(self, rows: int, inputs: int, outputs: int, k: int) -> Arguments:
        weight = self.floats(outputs, inputs) * inputs**-0.5
        return self.floats(rows, inputs), self.floats(inputs), 1e-5, 0.0, weight, None, *Screen.of(weight), None, k

    def rms_norm(self, rows: int, width: int, offset: float = 0.0, residual: bool = True) -> Arguments:
        return (
            self.floats(rows, width),
            self.floats(width),
            1e-5,
            offset,
            self.floats(rows, width) if residual else None,
        )

    def rotary(self, batch: int, tokens: int, heads: Heads, shared_angles: bool = False) -> Arguments:
        query, key = (self.floats(batch, tokens, n, heads.width).transpose(1, 2) for n in (heads.queries, heads.keys))
        return query, key, *self._angles(1 if shared_angles else batch, tokens, heads)

    def paged_attention(
        self,
        query_lens: Sequence[int],
        seq_lens: Sequence[int],
        heads: Heads,
        softcap: float = 0.0,
        offset: float | None = None,
        sinks: bool = False,
        sliding_window: int = 0,
        chunk_size: int = 0,
        block_size: int = 16,
    ) -> Arguments:
        """The blocks are scattered over the cache. An `offset` of None leaves out the norms."""
        tokens, width = sum(query_lens), ceil_div(max(seq_lens), block_size)
        table = torch.randperm(len(seq_lens) * width, generator=self._generator).view(-1, width)
        slots = (table[:, :, None] * block_size + torch.arange(block_size)).flatten(1)
        new = [own[length - count : length] for own, count, length in zip(slots, query_lens, seq_lens, strict=True)]
        lengths = (table, torch.tensor(seq_lens), torch.tensor([0, *query_lens]).cumsum(0))
        return (
            *(self.floats(tokens, 1, count * heads.width) for count in (heads.queries, heads.keys, heads.keys)),
            *(None if offset is None else self.floats(heads.width) * 0.5 for _ in range(2)),
            *(1e-5, offset or 0.0),
            *(self._angles(tokens, 1, heads) if heads.rotated else (None, None)),
            *(self.floats(heads.keys, table.numel(), block_size, heads.width) for _ in range(2)),
            torch.cat(new).to(self.device),
            *(numbers.to(self.device, torch.int32) for numbers in lengths),
            self.floats(heads.queries) if sinks else None,
            *(heads.width**-0.5, softcap, sliding_window, chunk_size),
        )

    def causal_conv(self, query_lens: Sequence[int], channels: int, taps: int, bias: bool = True) -> Arguments:
        """One with a bias has an activation too."""
        states = self.floats(3 * len(query_lens) + 1, taps, channels)
        layer = (self.floats(channels, taps), self.floats(channels) if bias else None)
        return self.floats(sum(query_lens), channels), *layer, states, *self._state_slots(query_lens), bias

    def gated_delta_rule(
        self,
        query_lens: Sequence[int],
        heads: Heads,
        value_dim: int,
        beta: bool = True,
        decays: tuple[bool, bool] = (False, False),
    ) -> Arguments:
        """`decays` says whether each row of a state has its own, and each column. One with `beta` norms its keys."""
        tokens, count, size = sum(query_lens), heads.queries, heads.queries * heads.width * value_dim
        return (
            *(self.floats(tokens, heads.keys, heads.width) for _ in range(2)),
            self.floats(tokens, count, value_dim),
            -self.floats(tokens, count, heads.width ** decays[0], value_dim ** decays[1]).float().square(),
            self.floats(tokens, count).sigmoid() if beta else None,
            self.floats(3 * len(query_lens) + 1, size).float(),
            *(*self._state_slots(query_lens), beta, heads.width**-0.5),
        )

    def feed(self, tokens: int, rows: int, length: int) -> Arguments:
        """About half of the inputs are still on the device, and the first row of the last step has failed."""
        input_ids = self._integers(2 * rows, tokens) - rows
        last_tokens = self._integers(1000, rows)
        last_tokens[:1] = -1
        history = self._integers(1000, rows, length)
        return input_ids, last_tokens, history, self._integers(tokens, rows), self._integers(length + 1, rows)

    def penalize(self, rows: int, vocab_size: int, length: int) -> Arguments:
        seq_lens, prompt_lens = (self._integers(length + 1, rows) for _ in range(2))
        return (
            *(self.floats(rows, vocab_size).float(), self._integers(vocab_size, rows, length), seq_lens, prompt_lens),
            *(self.floats(rows).float().exp(), self.floats(rows).float(), self.floats(rows).float()),
            *(self._integers(vocab_size, rows, 5), self.floats(rows, 5).float(), self._integers(2 * length, rows, 5)),
        )

    def sample(self, rows: int, vocab_size: int) -> Arguments:
        """Each row leaves out some of the settings."""

        def among(*choices: float) -> Tensor:
            return torch.tensor(choices, device=self.device)[self._integers(len(choices), rows)]

        settings = (
            among(0.0, 0.3, 1.0, 2.0),
            among(0, 0, 1, 5, 50),
            among(1.0, 1.0, 0.0, 0.5, 0.9),
            among(0.0, 0.0, 0.1),
        )
        logits = self.floats(rows, vocab_size).float() * 2
        return logits, *settings, self._integers(2**63 - 1, rows), self._integers(1000, rows)

    def sample_into(self, rows: int, vocab_size: int, is_greedy: bool = False) -> Arguments:
        logits, *settings, seeds, positions = self.sample(rows, vocab_size)
        cuts = [None] * len(settings) if is_greedy else settings
        return logits.to(self.dtype), *cuts, seeds, positions, torch.zeros_like(seeds)

    def checksum(self, size: int) -> Arguments:
        """Tensors of several types and lengths, among them a transposed one and one that starts inside a word."""
        matrix = self.floats(size, 3)
        odd_bytes = self._integers(256, size | 7).to(torch.uint8)
        tensors = [matrix, matrix.T, matrix[1:], matrix[:0], self.floats(), odd_bytes, self._integers(2**62, size)]
        return self._integers(100, len(tensors)), tensors

    def _state_slots(self, query_lens: Sequence[int]) -> tuple[Tensor, ...]:
        """The second sequence is new. Some tokens store a state, up to twice as many as there are sequences."""
        seqs, tokens = len(query_lens), sum(query_lens)
        slots = torch.randperm(3 * seqs, generator=self._generator) + 1
        read_slots = slots[:seqs]
        read_slots[1:2] = 0
        storing = torch.randperm(tokens, generator=self._generator)[: 2 * seqs]
        write_slots = torch.zeros(tokens, dtype=torch.int64)
        write_slots[storing] = slots[seqs : seqs + len(storing)]
        query_start_loc = torch.tensor([0, *query_lens]).cumsum(0)
        return tuple(x.to(self.device, torch.int32) for x in (read_slots, write_slots, query_start_loc))

    def _integers(self, stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, generator=self._generator).to(self.device)

    def _angles(self, batch: int, tokens: int, heads: Heads) -> tuple[Tensor, Tensor]:
        angles = self.floats(batch, tokens, heads.rotated)
        return angles.cos(), angles.sin()

    def _layer(self, inputs: int, outputs: int, group_size: int, bias: bool) -> tuple[Tensor | None, ...]:
        if self.layout == DENSE:
            tensors: tuple[Tensor | None, ...] = (self.floats(outputs, inputs) * inputs**-0.5, None, None)
        else:
            tensors = layout_named(self.layout).pack(self.weight(inputs, outputs, group_size))
        return *tensors, self.floats(outputs) if bias else None


def map_tensors(function: Callable[[Tensor], Tensor], arguments: Any) -> Any:
    return map_aggregate(arguments, lambda item: function(item) if isinstance(item, Tensor) else item)


def tensors_in(structure: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(structure, lambda item: found.append(item) if isinstance(item, Tensor) else None)
    return found


def difference(actual: Any, expected: Any, dtype: torch.dtype) -> str | None:
    """How the tensors in `actual` differ from those in `expected` by more than rounding to `dtype` explains."""
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        if got.shape != wanted.shape:
            return f"gives the shape {list(got.shape)}, not {list(wanted.shape)}"
        if not got.is_floating_point() and not torch.equal(got, wanted):
            return f"gives other integers in {int((got != wanted).sum())} places"
        if got.numel() and got.is_floating_point():
            error, size = float((got.float() - wanted.float()).abs().max()), max(float(wanted.abs().max()), 1.0)
            if not error <= TOLERANCES[dtype] * size:  # NaN fails too
                return f"is off by {error:.3g}, where values reach {size:.3g}"
    return None
