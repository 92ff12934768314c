"""What a step reads, apart from the weights and the cache."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor


class ForwardBatch(NamedTuple):
    """Decoding, a prefill chunk and a draft differ only in these numbers."""

    input_ids: Tensor  # int64 [tokens], packed without padding between sequences
    positions: Tensor  # int64 [tokens]
    logits_indices: Tensor  # int64: the tokens whose logits are wanted
    seq_lens: Tensor  # int32 [sequences], with the new tokens
    query_start_loc: Tensor  # int32 [sequences + 1]
    groups: tuple[dict[str, Tensor], ...]  # for each group of the cache: where the tokens are read and written
    inputs_embeds: Tensor | None = None  # [tokens, features], in the place of `input_ids`
    uses_long_rope: Tensor | None = None  # bool [tokens], for a model with a `LongRope`

    def named_tensors(self) -> Iterator[tuple[str, Tensor, tuple[int, ...]]]:
        """Each with the dimensions that vary from step to step."""
        for name, tensor in self._asdict().items():
            if isinstance(tensor, Tensor):
                yield name, tensor, (0,)
        for index, inputs in enumerate(self.groups):
            for name, tensor in inputs.items():
                yield f"group {index} {name}", tensor, tuple(range(tensor.ndim))
