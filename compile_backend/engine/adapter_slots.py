"""Which adapter lies in which slot of the stacks that a step reads.

The stacks are a cache of copies, in the model's dtype. An adapter is known by its values, so one that has been trained
or scaled is copied again, and takes no prefix of its former self. The number of slots varies in the graph, as that of
the KV cache's blocks does.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.add_lora import NO_ADAPTER
from accelerate_awq.engine.sequence import AdapterSlot, Sequence
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.model_patches.adapters import Update
from accelerate_awq.model_patches.paged.lora import Stack

_NO_SLOT = AdapterSlot(NO_ADAPTER, b"")


class AdapterSlots:
    """Has no stacks if the model has no adapters, or if PEFT's own layers are traced."""

    def __init__(self, snapshot: ModelSnapshot) -> None:
        def zeros(height: int, width: int) -> Tensor:
            return torch.zeros((1, height, width), dtype=snapshot.model.dtype, device=snapshot.model.device)

        shapes = {} if snapshot.adapters is None else snapshot.adapters.shapes
        self.stacks = {
            path: Stack(zeros(shape.rank, shape.inputs), zeros(shape.outputs, shape.rank))
            for path, shape in shapes.items()
        }
        self.before_moving: list[Callable[[], None]] = []
        self._digests: list[bytes | None] = [None]  # of what each slot holds
        self._in_use: WeakValueDictionary[bytes, AdapterSlot] = WeakValueDictionary()  # by sequences, or `_by_name`
        self._snapshot: ModelSnapshot | None = None
        self._by_name: dict[str | None, AdapterSlot] = {}  # as that snapshot has the adapters

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for path, stack in self.stacks.items():
            yield f"{path} lora_a", stack.a
            yield f"{path} lora_b", stack.b

    def assign(self, seqs: Iterable[Sequence], snapshot: ModelSnapshot) -> None:
        """Give each new sequence the slot of its request's adapter."""
        if not self.stacks:
            return
        new = [seq for seq in seqs if seq.adapter is None]
        self.load([seq.request.adapter for seq in new], snapshot)
        for seq in new:
            seq.adapter = self._by_name[seq.request.adapter]

    def load(self, names: Collection[str | None], snapshot: ModelSnapshot) -> None:
        """Copy these adapters into slots, unless they are there. They stay until the next snapshot at least."""
        if snapshot.adapters is None or not names:
            return
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            self._by_name = {}
        unknown = {name: snapshot.adapters.updates(name) for name in dict.fromkeys(names) if name not in self._by_name}
        digests = {name: _digest(updates, snapshot) for name, updates in unknown.items() if updates}
        kept = {*self._in_use, *digests.values()}
        if len(kept) > len(self._digests):
            self._grow(len(kept))
        for name, updates in unknown.items():
            self._by_name[name] = self._slot_for(updates, digests[name], kept) if updates else _NO_SLOT

    def release(self) -> None:
        """Once no call is left. What a slot holds can then be replaced, and is found again until it is."""
        self._in_use.clear()
        self._snapshot = None
        self._by_name = {}

    def _slot_for(self, updates: dict[str, Update], digest: bytes, kept: set[bytes]) -> AdapterSlot:
        if digest not in self._digests:
            free = [index for index, held in enumerate(self._digests) if held not in kept]
            index = min(free, key=lambda index: self._digests[index] is not None)
            self._digests[index] = None  # in case the copy fails
            for path, stack in self.stacks.items():
                _write(stack.a[index], stack.b[index], updates.get(path))
            self._digests[index] = digest
        return self._in_use.setdefault(digest, AdapterSlot(self._digests.index(digest), digest))

    def _grow(self, num_slots: int) -> None:
        """All stacks or none, if memory runs out."""

        def grown(old: Tensor) -> Tensor:
            return torch.cat((old, old.new_zeros((num_slots - len(old), *old.shape[1:]))))

        larger = [(stack, grown(stack.a), grown(stack.b)) for stack in self.stacks.values()]
        for forget_addresses in self.before_moving:
            forget_addresses()
        for stack, a, b in larger:
            stack.a = a
            stack.b = b
        self._digests += [None] * (num_slots - len(self._digests))


def _digest(updates: dict[str, Update], snapshot: ModelSnapshot) -> bytes:
    checksums = snapshot.checksums_of([weight for update in updates.values() for weight in (update.a, update.b)])
    settings = [(path, update.scale, update.a.shape, update.a.dtype) for path, update in updates.items()]
    return hashlib.sha256(repr((settings, checksums)).encode()).digest()


def _write(a: Tensor, b: Tensor, update: Update | None) -> None:
    """The scale goes into A, whose values are the larger ones and so the farthest from underflow."""
    rank = 0 if update is None else len(update.a)
    if rank < len(a):
        a.zero_()
        b.zero_()
    if update is not None:
        a[:rank] = update.a * update.scale
        b[:, :rank] = update.b
