"""The identities of a text's full blocks, under which the prefix cache finds them."""

import hashlib
from array import array
from dataclasses import dataclass, field, replace

from accelerate_awq.model_patches.images.prompt import PromptImages
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE


@dataclass
class BlockHashes:
    """A block's hash stands for `root` and for all tokens and images up to the block's end."""

    root: bytes  # all else that the cache's contents depend on: the weights, the owner and the positions
    max_tokens: int  # later ones are not shared
    images: PromptImages | None = None
    known: list[bytes] = field(default_factory=list)

    def count(self, num_tokens: int) -> int:
        """How many blocks with a hash this many tokens fill."""
        return min(num_tokens, self.max_tokens) // BLOCK_SIZE

    def of(self, token_ids: "array[int]", index: int) -> bytes:
        while len(self.known) <= index:
            start = len(self.known) * BLOCK_SIZE
            before = self.known[-1] if self.known else self.root
            content = token_ids[start : start + BLOCK_SIZE].tobytes()
            if self.images is not None:
                content += self.images.identity(start, start + BLOCK_SIZE)
            self.known.append(hashlib.sha256(before + content).digest())
        return self.known[index]

    def of_long_text(self) -> "BlockHashes":
        """Those of the same tokens under the long frequencies of a `LongRope`."""
        return replace(self, root=hashlib.sha256(b"long" + self.root).digest(), known=[])

    def truncated(self, num_tokens: int) -> "BlockHashes":
        """A copy for a text that shares only its first `num_tokens` with this one."""
        return replace(self, known=self.known[: num_tokens // BLOCK_SIZE])
