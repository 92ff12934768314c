"""What the manager of each kind of cache does. `managers.py` has the kinds."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accelerate_awq.engine.kv_cache.block_pool import BlockPool
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.step import Scheduled

InputSpecs = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Prefix(NamedTuple):
    """What the prefix cache has of a sequence's start."""

    hashes: list[bytes]  # of the blocks that every group can supply
    num_seen: int  # blocks that an earlier text had in common with it, which may be more


class CacheManager(ABC):
    """The blocks that each sequence holds in one group.

    A sequence is attached, then has blocks allocated before each step and committed after it, and is freed. A step
    never overwrites what is committed, so it can be run twice or dropped.
    """

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    @abstractmethod
    def longest_prefix(self, seq: Sequence, hashes: list[bytes]) -> int:
        """The most of these blocks after which `seq` could go on with what this group has cached."""

    @abstractmethod
    def attach(self, seq: Sequence, prefix: Prefix) -> None:
        """Let `seq`, which holds nothing yet, start after `prefix`."""

    @abstractmethod
    def allocate(self, item: Scheduled) -> bool:
        """Give the sequence what this share of a step writes to. False if there is no room."""

    @abstractmethod
    def commit(self, seq: Sequence, num_computed: int, filled: dict[int, bytes]) -> None:
        """Keep the first `num_computed` tokens. What the step wrote for later ones, a rejected draft, is given up.

        `filled` has the index and the hash of each block that has become full, if the prefix cache is to have it.
        """

    @abstractmethod
    def free(self, seq: Sequence) -> None:
        """Release all that `seq` holds, if anything."""

    @abstractmethod
    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Let `child` share what `parent` has committed."""

    @abstractmethod
    def can_truncate(self, seq: Sequence, length: int) -> bool:
        """Whether `seq` can go back to fewer tokens than it has committed."""

    @abstractmethod
    def truncate(self, seq: Sequence, length: int) -> None: ...

    @abstractmethod
    def input_specs(self, num_tokens: int, num_seqs: int, table_width: int) -> InputSpecs:
        """This group's tensors in a `ForwardBatch`."""

    @abstractmethod
    def fill_inputs(self, batch: list[Scheduled], arrays: dict[str, np.ndarray]) -> None:
        """Write those tensors. The places beyond `batch` are padding, and go to the null block."""

    @abstractmethod
    def slots(self, seqs: list[Sequence], mask: Tensor) -> Tensor:
        """For `CacheSpec.load` and `store`. `mask` `[rows, columns]` marks the columns that are tokens of `seqs`."""

    @abstractmethod
    def blocks_needed(self, text_blocks: int, num_seqs: int) -> int:
        """To decode this many sequences, whose texts fill `text_blocks` together."""

    @abstractmethod
    def blocks_wanted(self, text_blocks: int, num_seqs: int) -> int:
        """The same, with room for the prefixes that they leave behind."""

    @abstractmethod
    def max_draft_tokens(self) -> int:
        """How many the next step may have, over all its sequences."""

    @property
    @abstractmethod
    def bytes_per_draft_token(self) -> int:
        """What a step writes for one, beyond what it would write for a token of a prompt."""
