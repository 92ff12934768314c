"""The tensors of the paged cache. Layers of one kind form a group, and share its numbered blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from accelerate_awq.model_patches.paged.cache_specs import (
    NULL_BLOCK,
    CacheSpec,
    FullAttentionSpec,
    LayerSpec,
    RecurrentSpec,
    Tensors,
    TensorSpec,
)
from accelerate_awq.model_patches.paged.taps import TappedStatesSpec

Spec = TypeVar("Spec", bound=CacheSpec, covariant=True)


@dataclass(eq=False)
class CacheEntry(Generic[Spec]):
    """One layer's tensors of one kind."""

    spec: Spec
    group: int  # its index in `KVCache.groups` and `ForwardBatch.groups`
    tensors: Tensors = field(default_factory=dict)
    watch: Callable[[Tensor, Tensor], None] | None = None  # is shown the queries and new keys of an eager step


class LayerCache(NamedTuple):
    attention: CacheEntry[FullAttentionSpec] | None
    recurrent: CacheEntry[RecurrentSpec] | None

    @property
    def spec(self) -> LayerSpec:
        attention = None if self.attention is None else self.attention.spec
        recurrent = None if self.recurrent is None else self.recurrent.spec
        return LayerSpec(attention, recurrent)


class CacheGroup:
    """The entries of one kind. A CPU commits their memory only once it is written."""

    def __init__(self, kind: type[CacheSpec], device: torch.device, before_moving: Callable[[], None]) -> None:
        self.kind = kind
        self.device = device
        self.entries: list[CacheEntry[CacheSpec]] = []
        self.num_blocks = 0  # with the null block
        self.block_bytes = 0
        self._before_moving = before_moving

    @property
    def nbytes(self) -> int:
        return self.num_blocks * self.block_bytes

    def add(self, entry: CacheEntry[CacheSpec]) -> None:
        entry.tensors = {name: self._allocate(spec, 0) for name, spec in entry.spec.tensors().items()}
        self.entries.append(entry)
        self.block_bytes += entry.spec.block_bytes

    def resize(self, num_blocks: int, kept: Sequence[int]) -> None:
        """The `kept` blocks become blocks 1, 2 and so on. One tensor at a time, so that memory is not needed twice."""
        self._before_moving()
        self.num_blocks = min(self.num_blocks, num_blocks)  # what holds if memory runs out half-way
        dim = self.kind.block_dim
        with torch.inference_mode(False):
            sources = torch.tensor(kept, dtype=torch.long, device=self.device)
            for entry in self.entries:
                for name, spec in entry.spec.tensors().items():
                    new = self._allocate(spec, num_blocks)
                    new.select(dim, NULL_BLOCK).zero_()
                    if kept:
                        new.narrow(dim, 1, len(kept)).copy_(entry.tensors[name].index_select(dim, sources))
                    entry.tensors[name] = new
        self.num_blocks = num_blocks

    def trim(self) -> None:
        """After a `resize` that failed half-way, give the tensors that had grown their old size again."""
        dim = self.kind.block_dim
        with torch.inference_mode(False):
            for entry in self.entries:
                for name in entry.tensors:
                    if entry.tensors[name].shape[dim] > self.num_blocks:
                        blocks = entry.tensors[name].narrow(dim, 0, self.num_blocks)
                        entry.tensors[name] = blocks.clone(memory_format=torch.contiguous_format)

    def copy_block(self, source: int, target: int) -> None:
        dim = self.kind.block_dim
        for entry in self.entries:
            for tensor in entry.tensors.values():
                tensor.select(dim, target).copy_(tensor.select(dim, source))

    def _allocate(self, spec: TensorSpec, num_blocks: int) -> Tensor:
        size = list(spec.block_shape)
        size.insert(self.kind.block_dim, num_blocks)
        return torch.empty(size, dtype=spec.dtype, device=self.device)


class KVCache:
    """The first group is that of full attention, even if no layer lies there, so it always counts the tokens."""

    def __init__(
        self, specs: Sequence[LayerSpec], num_blocks: int, device: torch.device, tapped: TappedStatesSpec | None = None
    ) -> None:
        self.device = device
        self.before_moving: list[Callable[[], None]] = []  # each must let go of the tensors
        self.groups = [CacheGroup(FullAttentionSpec, device, self._notify)]
        self.layers = [LayerCache(self._entry(spec.attention), self._entry(spec.recurrent)) for spec in specs]
        self.tapped = None if tapped is None else CacheEntry(tapped, 0)
        if self.tapped is not None:
            self.groups[0].add(self.tapped)
        for more, group in enumerate(self.groups):  # Dynamo takes sizes that are equal for one
            group.resize(num_blocks + more, kept=[])

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.groups)

    @property
    def attention_specs(self) -> list[FullAttentionSpec]:
        return [layer.attention.spec for layer in self.layers if layer.attention is not None]

    @property
    def bits(self) -> int:
        """To which keys and values are rounded, or 0."""
        return max((spec.bits for spec in self.attention_specs), default=0)

    @property
    def is_recurrent(self) -> bool:
        return any(layer.recurrent is not None for layer in self.layers)

    @property
    def prefill_differs(self) -> bool:
        return any(layer.recurrent is not None and layer.recurrent.spec.prefill_differs for layer in self.layers)

    @property
    def counts_padding(self) -> bool:
        """Whether padding in the middle of a text would change what follows it in transformers."""
        return self.is_recurrent or any(spec.sliding_window or spec.chunk_size for spec in self.attention_specs)

    def named_tensors(self) -> Iterator[tuple[str, Tensor, int]]:
        """Each with the dimension in which it grows."""
        for index, layer in enumerate(self.layers):
            for entry in filter(None, layer):
                for name, tensor in entry.tensors.items():
                    yield f"cache {index} {name}", tensor, entry.spec.block_dim
        if self.tapped is not None:
            for name, tensor in self.tapped.tensors.items():
                yield f"cache {name}", tensor, self.tapped.spec.block_dim

    def named_statistics(self) -> Iterator[tuple[str, Tensor]]:
        for index, spec in enumerate(self.attention_specs):
            if spec.statistics is not None:
                yield f"cache {index} gains", spec.statistics.gains
                yield f"cache {index} means", spec.statistics.means

    def _entry(self, spec: Spec | None) -> CacheEntry[Spec] | None:
        if spec is None:
            return None
        if all(group.kind is not type(spec) for group in self.groups):
            self.groups.append(CacheGroup(type(spec), self.device, self._notify))
        entry = CacheEntry(spec, [group.kind for group in self.groups].index(type(spec)))
        self.groups[entry.group].add(entry)
        return entry

    def _notify(self) -> None:
        for callback in self.before_moving:
            callback()
