"""The cache that a drafter attends to, and so which tokens each of its passes computes.

A round begins with a *first* pass, which ends at the newest token, and each *later* one reads the draft token before
it. While a step of the target is in flight, its tokens are placeholders, and all of them are taken to be accepted:
the device takes back those that were not.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from accelerate_awq.engine.block_hashes import BlockHashes
from accelerate_awq.engine.kv_cache.coordinator import CacheCoordinator
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.spec_decode.drafter import MAX_PASS_TOKENS
from accelerate_awq.engine.spec_decode.proposer import MAX_ROWS
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE


class DraftCache(Protocol):
    """Each method takes one of the target's sequences. A share is None if there is no room for it."""

    can_go_back: bool  # by a number of tokens that only the device knows

    def num_unread(self, target: Sequence) -> int: ...

    def catch_up(self, target: Sequence, is_in_flight: bool) -> Iterator[Scheduled]:
        """What must be read before the first pass. Each share must be run before the next is asked for."""

    def first_pass(self, target: Sequence, in_flight: tuple[int, ...], newest_row: int) -> Scheduled | None:
        """`newest_row` is where the device has the newest accepted token."""

    def later_pass(self, target: Sequence, before: Scheduled, token_row: int) -> Scheduled | None: ...

    def end_round(self) -> None: ...

    def keep(self, target: Sequence, count: int) -> None:
        """This many more of the entries that the last round wrote have turned out right."""

    def forget(self, target: Sequence) -> None: ...

    def open(self, cache_tokens: int | None) -> None:
        """With the size of the target's cache, if that is fixed. No sequence may hold a block."""

    def close(self, keeps_prefixes: bool) -> None: ...

    def release_memory(self) -> None:
        """While it is closed."""

    def bytes_missing_for(self, num_blocks: int) -> int:
        """To grow to as many tokens as this many of the target's blocks hold."""


@dataclass(eq=False)
class _Text:
    seq: Sequence  # with only tokens that the target has chosen
    num_right: int  # entries. They are committed once the host has their tokens


class OwnCache:
    """A head's entry pairs a state with the token after it, so its text is the target's without the first token."""

    def __init__(self, cache: CacheCoordinator, is_head: bool) -> None:
        self.can_go_back = not cache.cache.is_recurrent
        self.coordinator = cache
        self._skipped = int(is_head)
        self._texts: dict[Sequence, _Text] = {}
        self._forks: list[Sequence] = []

    def num_unread(self, target: Sequence) -> int:
        text = self._text_of(target)
        return len(text.seq.token_ids) - text.num_right

    def catch_up(self, target: Sequence, is_in_flight: bool) -> Iterator[Scheduled]:
        """A long text is read up to its last full block, as if the prefix cache had had that much."""
        text = self._text_of(target)
        seq = text.seq
        end = len(seq.token_ids) if is_in_flight else len(seq.token_ids) - 1  # a pass needs a token
        if self.can_go_back or text.num_right <= end:
            self.coordinator.commit(seq, max(min(text.num_right, end), seq.num_computed))
        last_boundary = (len(seq.token_ids) - 1) // BLOCK_SIZE * BLOCK_SIZE
        if not is_in_flight:
            end = last_boundary if len(seq.token_ids) - seq.num_computed > MAX_ROWS else 0
        while seq.num_computed < end:
            stop = last_boundary if seq.num_computed < last_boundary else end
            item = Scheduled(seq, seq.num_computed, min(stop, seq.num_computed + MAX_PASS_TOKENS), 0)
            if not self.coordinator.allocate(item):
                return
            yield item
            self._commit(text, item.stop)

    def first_pass(self, target: Sequence, in_flight: tuple[int, ...], newest_row: int) -> Scheduled | None:
        text = self._text_of(target)
        seq = text.seq
        item = Scheduled(seq, seq.num_computed, len(seq.token_ids) + len(in_flight), 1, draft=in_flight)
        if not 0 < item.num_tokens <= MAX_ROWS or not self.coordinator.allocate(item):
            return None
        text.num_right = len(seq.token_ids) + bool(in_flight)
        return item

    def later_pass(self, target: Sequence, before: Scheduled, token_row: int) -> Scheduled | None:
        seq = before.seq
        if not self.can_go_back:  # so the draft goes on in a fork
            self.coordinator.commit(seq, before.stop)
            if seq not in self._forks:
                seq = self.coordinator.fork(seq)
                seq.block_hashes = None
                self._forks.append(seq)
        item = Scheduled(seq, before.stop, before.stop + 1, 1, pending_row=token_row)
        return item if self.coordinator.allocate(item) else None

    def end_round(self) -> None:
        while self._forks:
            self.coordinator.free(self._forks.pop())

    def keep(self, target: Sequence, count: int) -> None:
        if self.can_go_back and target in self._texts:
            self._texts[target].num_right += count

    def forget(self, target: Sequence) -> None:
        text = self._texts.pop(target, None)
        if text is not None:
            self.coordinator.free(text.seq)

    def open(self, cache_tokens: int | None) -> None:
        self.coordinator.sizer.start(cache_tokens, MAX_ROWS)

    def close(self, keeps_prefixes: bool) -> None:
        self._texts.clear()
        self._forks.clear()
        self.coordinator.free_all()
        self.coordinator.sizer.shrink_when_idle(keeps_prefixes)

    def release_memory(self) -> None:
        self.coordinator.sizer.release_memory()

    def bytes_missing_for(self, num_blocks: int) -> int:
        return max(self.coordinator.sizer.bytes_needed(num_blocks, 1) - self.coordinator.cache.nbytes, 0)

    def _text_of(self, target: Sequence) -> _Text:
        if target not in self._texts:
            seq = Sequence(target.token_ids[self._skipped :])
            hashes = target.block_hashes
            if hashes is not None:  # so it shares with just those that the target would share with
                root = hashlib.sha256(hashes.root + target.token_ids[: self._skipped].tobytes()).digest()
                seq.block_hashes = BlockHashes(root, hashes.max_tokens)
            self.coordinator.attach(seq, self.coordinator.find_prefix(seq))
            self._texts[target] = _Text(seq, seq.num_computed)
        text = self._texts[target]
        text.seq.token_ids.extend(target.token_ids[self._skipped + len(text.seq.token_ids) :])
        return text

    def _commit(self, text: _Text, num_computed: int) -> None:
        self.coordinator.commit(text.seq, num_computed)
        text.num_right = num_computed


class TargetCache:
    """For a drafter with queries only. Each pass stands at the last token that the target has computed."""

    can_go_back = True

    def num_unread(self, target: Sequence) -> int:
        return 1

    def catch_up(self, target: Sequence, is_in_flight: bool) -> Iterator[Scheduled]:
        return iter(())

    def first_pass(self, target: Sequence, in_flight: tuple[int, ...], newest_row: int) -> Scheduled | None:
        num_computed = len(target.token_ids) - 1 + len(in_flight)
        return Scheduled(target, num_computed - 1, num_computed, 1, pending_row=newest_row)

    def later_pass(self, target: Sequence, before: Scheduled, token_row: int) -> Scheduled | None:
        return before._replace(pending_row=token_row)

    def end_round(self) -> None:
        """It writes nothing."""

    def keep(self, target: Sequence, count: int) -> None:
        """It writes nothing."""

    def forget(self, target: Sequence) -> None:
        """It keeps nothing."""

    def open(self, cache_tokens: int | None) -> None:
        """It keeps nothing."""

    def close(self, keeps_prefixes: bool) -> None:
        """It keeps nothing."""

    def release_memory(self) -> None:
        """It keeps nothing."""

    def bytes_missing_for(self, num_blocks: int) -> int:
        return 0
