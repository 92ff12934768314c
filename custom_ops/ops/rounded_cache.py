"""Keys and values in 8 or 4 bits, as `paged_attention` keeps them.

Each run of 32 channels of a head gets a Hadamard rotation, which spreads its outliers. Before that a key's channels are
multiplied by their gains, and after it the key loses the mean of its span of positions. What is left is stored as
`code * scale + offset`. A scale and an offset, its *grid*, serve a run in 4 bits and a whole head in 8.

A cache is int32 `[kv_heads, blocks, 16, words]`, where `words` is one slot's share of a block:

- In 8 bits a byte is a channel. In 4, byte `i` of a run has channel `i` in its low half and `i + 16` in its high one.
- The words of a head's codes are followed by one for each grid: the offset's bfloat16 above the scale's.
- A block of keys has word 0 of all 16 slots, then word 1, and so on, so that one load gives a channel of many keys.
  A block of values has all codes slot by slot, and then the grids as for keys.
"""

from typing import NamedTuple

import torch
from torch import Tensor

RUN = 32  # channels
SLOTS = 16  # in a block
MEAN_SPAN = 256  # positions

_UPPER_HALF = -(1 << 16)


class KeyStatistics(NamedTuple):
    """Any values are valid. The better they describe a layer's keys, the less is lost by rounding those."""

    gains: Tensor  # [kv_heads, D], not zero
    means: Tensor  # [kv_heads, spans, D], of keys with their gains and rotation. The last serves all later positions

    def encode(self, keys: Tensor, positions: Tensor) -> Tensor:
        """`keys` is `[kv_heads, T, D]` and `positions` `[T]`."""
        return hadamard(keys.float() * self.gains[:, None]) - self._means_at(positions)

    def decode(self, stored: Tensor, positions: Tensor) -> Tensor:
        return hadamard(stored + self._means_at(positions)) / self.gains[:, None]

    def _means_at(self, positions: Tensor) -> Tensor:
        return self.means.index_select(1, (positions // MEAN_SPAN).clamp(0, self.means.shape[1] - 1))


class RoundedCache(NamedTuple):
    """One layer's. Keys and values are `[kv_heads, T, D]`, and `slots` and `positions` `[T]`."""

    keys: Tensor
    values: Tensor
    statistics: KeyStatistics

    def write(self, slots: Tensor, positions: Tensor, keys: Tensor, values: Tensor) -> None:
        encoded = self.statistics.encode(keys, positions), hadamard(values.float())
        for cache, states, places in zip((self.keys, self.values), encoded, self._places(slots), strict=True):
            cache.flatten(1).index_copy_(1, places, _pack(states, self.bits).flatten(1))

    def read(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """In float32."""
        keys, values = (
            _unpack(
                cache.flatten(1).index_select(1, places).unflatten(1, (-1, cache.shape[3])), self.head_dim, self.bits
            )
            for cache, places in zip((self.keys, self.values), self._places(slots), strict=True)
        )
        return self.statistics.decode(keys, positions), hadamard(values)

    @property
    def head_dim(self) -> int:
        return self.statistics.gains.shape[1]

    @property
    def bits(self) -> int:
        return bits_of(self.keys.shape[3], self.head_dim)

    def _places(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Of each slot's words, among one head's keys and among its values."""
        words, code_words = self.keys.shape[3], self.head_dim * self.bits // 32
        word = torch.arange(words, device=slots.device)
        lane = slots.long()[:, None] % SLOTS
        block_start = (slots[:, None] - lane) * words
        of_keys = word * SLOTS + lane
        of_values = torch.where(word < code_words, lane * code_words + word, of_keys)
        return (block_start + of_keys).flatten(), (block_start + of_values).flatten()


def slot_words(head_dim: int, bits: int) -> int:
    return head_dim * bits // 32 + head_dim // group_size(head_dim, bits)


def bits_of(words: int, head_dim: int) -> int:
    return 8 if words == slot_words(head_dim, 8) else 4


def group_size(head_dim: int, bits: int) -> int:
    """The channels that share a grid."""
    return RUN if bits == 4 else head_dim


def hadamard(heads: Tensor) -> Tensor:
    """The rotation of each run of the last dimension, which is its own inverse."""
    runs = heads.unflatten(-1, (-1, RUN))
    for _ in range(RUN.bit_length() - 1):
        first, second = runs.chunk(2, dim=-1)
        runs = torch.stack((first + second, first - second), dim=-1).flatten(-2)
    return runs.flatten(-2) * RUN**-0.5


def _pack(states: Tensor, bits: int) -> Tensor:
    top = 2**bits - 1
    groups = states.unflatten(-1, (-1, group_size(states.shape[-1], bits)))
    offset = _nearest_bfloat16(groups.amin(-1, keepdim=True))
    scale = _nearest_bfloat16((groups.amax(-1, keepdim=True) - offset) / top)
    codes = ((groups - offset) / scale.where(scale != 0, 1) + 0.5).clamp(0, top).to(torch.uint8)
    if bits == 4:
        codes = codes[..., : RUN // 2] | codes[..., RUN // 2 :] << 4
    grids = offset.view(torch.int32) | (scale.view(torch.int32) >> 16 & 0xFFFF)
    return torch.cat((codes.flatten(-2).contiguous().view(torch.int32), grids.flatten(-2)), dim=-1)


def _unpack(words: Tensor, head_dim: int, bits: int) -> Tensor:
    code_words = head_dim * bits // 32
    grids = words[..., code_words:, None]
    codes = words[..., :code_words].contiguous().view(torch.uint8).unflatten(-1, (grids.shape[-2], -1))
    if bits == 4:
        codes = torch.cat((codes & 15, codes >> 4), dim=-1)
    return (codes * (grids << 16).view(torch.float32) + (grids & _UPPER_HALF).view(torch.float32)).flatten(-2)


def _nearest_bfloat16(x: Tensor) -> Tensor:
    """In float32. A tie goes away from zero."""
    return (x.view(torch.int32) + 0x8000 & _UPPER_HALF).view(torch.float32)
