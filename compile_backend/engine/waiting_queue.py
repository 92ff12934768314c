"""The sequences that wait for a place in the batch."""

from collections import OrderedDict

from accelerate_awq.engine.sequence import Sequence


def rank(seq: Sequence) -> int:
    """Lower goes first. A caller who holds blocks and waits for all its rows does not queue behind a batch job."""
    return -1 if seq.request.keeps_blocks else max(seq.priority, 0)


class WaitingQueue:
    """By rank, and within a rank first come, first served."""

    def __init__(self) -> None:
        self._by_rank: dict[int, OrderedDict[Sequence, None]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def first(self) -> Sequence:
        return next(iter(self._by_rank[min(self._by_rank)]))

    def add(self, seq: Sequence, at_front: bool = False) -> None:
        queue = self._by_rank.setdefault(rank(seq), OrderedDict())
        queue[seq] = None
        queue.move_to_end(seq, last=not at_front)
        self._length += 1

    def remove(self, seq: Sequence) -> bool:
        """Returns whether it was there."""
        queue = self._by_rank.get(rank(seq))
        if queue is None or seq not in queue:
            return False
        del queue[seq]
        self._length -= 1
        if not queue:
            del self._by_rank[rank(seq)]
        return True
