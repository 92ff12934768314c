"""Which weights a cached block was computed with, and when to read them all to find that out.

A write through `.data` leaves no trace in torch, so only a checksum can tell, and that costs about a step. A call with
nothing to reuse does not wait for it. Its blocks get a random stamp, under which no other call finds them. When the
call ends, and if they are worth a step, the weights are checked. If those are still the weights of the check before,
the stamp is given to later prompts that open with the same block.
"""

import uuid
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.snapshot import ModelSnapshot

MIN_BYTES = 64 << 20  # smaller weights are checked in a moment
_PROMPT_TOKENS_PER_STEP = 8
_MIN_STEPS = 16  # of work, for its blocks to be worth a check
_MAX_OPENINGS = 4096


class _Stamp(NamedTuple):
    value: bytes
    weights_hash: bytes


class _Unchecked(NamedTuple):
    stamp: bytes
    openings: dict[Sequence, bytes]
    snapshot: ModelSnapshot


class WeightsCheck:
    """An opening is the hash of a text's first block, whatever the weights."""

    def __init__(self, weight_bytes: int, is_tensor_parallel: bool) -> None:
        self._can_wait = weight_bytes >= MIN_BYTES and not is_tensor_parallel  # a rank that fails would not come
        self._is_first_of_lone_call = False
        self._last_hash: bytes | None = None
        self._unchecked: _Unchecked | None = None
        self._seen: OrderedDict[bytes, _Stamp | None] = OrderedDict()  # by opening; the latest is last

    def begin_call(self, is_alone: bool) -> None:
        """Beside another call, this one's end could come long after that one's, with the weights changed between."""
        self._settle()
        self._is_first_of_lone_call = is_alone

    def stamps(self, openings: dict[Sequence, bytes], snapshot: ModelSnapshot) -> list[bytes]:
        """For each sequence, what stands for the weights in its blocks' hashes."""
        may_wait = self._can_wait and self._is_first_of_lone_call and self._last_hash is not None
        self._is_first_of_lone_call = False
        is_new = self._seen.keys().isdisjoint(openings.values())
        self._remember(openings.values())
        has_images = any(seq.request.images is not None for seq in openings)  # their features need the check anyway
        if may_wait and is_new and not has_images:
            self._unchecked = _Unchecked(uuid.uuid4().bytes, openings, snapshot)
            return [self._unchecked.stamp] * len(openings)
        self._settle()
        self._last_hash = snapshot.weights_hash
        return [self._stamp_for(opening, self._last_hash) for opening in openings.values()]

    def end_calls(self) -> None:
        if self._unchecked is not None and sum(map(_steps_of, self._unchecked.openings)) < _MIN_STEPS:
            self._unchecked = None
        self._settle()

    def _settle(self) -> None:
        unchecked, self._unchecked = self._unchecked, None
        if unchecked is None:
            return
        weights_hash = unchecked.snapshot.weights_hash
        if weights_hash == self._last_hash:
            for opening in unchecked.openings.values():
                self._seen[opening] = _Stamp(unchecked.stamp, weights_hash)
        self._last_hash = weights_hash

    def _stamp_for(self, opening: bytes, weights_hash: bytes) -> bytes:
        stamp = self._seen.get(opening)
        return stamp.value if stamp is not None and stamp.weights_hash == weights_hash else weights_hash

    def _remember(self, openings: Collection[bytes]) -> None:
        for opening in openings:
            self._seen.setdefault(opening)
            self._seen.move_to_end(opening)
        while len(self._seen) > _MAX_OPENINGS:
            self._seen.popitem(last=False)


def _steps_of(seq: Sequence) -> float:
    return seq.prompt_len / _PROMPT_TOKENS_PER_STEP + len(seq.token_ids) - seq.prompt_len
