"""What a step reads, apart from the weights and the cache."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor


class ImageInputs(NamedTuple):
    """For a prefill chunk of a prompt with images."""

    is_image: Tensor  # bool [tokens]
    embeds: Tensor  # [tokens, features], which take the place of those tokens' own
    layer_features: tuple[Tensor, ...]  # the same shape, with zeros for text: added after each of the first layers
    positions: Tensor | None  # int64 [3, tokens], for M-RoPE
    last_visible: Tensor  # int32 [tokens]: the index of the last token of its span, if it sees that one
    both_ways: tuple[str, ...]  # the kinds of layer in which it does

    def named_tensors(self) -> Iterator[tuple[str, Tensor, tuple[int, ...]]]:
        for index, tensor in enumerate((self.is_image, self.embeds, self.last_visible, *self.layer_features)):
            yield f"images {index}", tensor, (0,)
        if self.positions is not None:
            yield "images positions", self.positions, (1,)


class ForwardBatch(NamedTuple):
    """Decoding, a prefill chunk and a draft differ only in these numbers."""

    input_ids: Tensor  # int64 [tokens], packed without padding between sequences
    positions: Tensor  # int64 [tokens]
    logits_indices: Tensor  # int64: the tokens whose logits are wanted
    seq_lens: Tensor  # int32 [sequences], with the new tokens
    query_start_loc: Tensor  # int32 [sequences + 1]
    groups: tuple[dict[str, Tensor], ...]  # for each group of the cache: where the tokens are read and written
    inputs_embeds: Tensor | None = None  # [tokens, features], in the place of `input_ids`
    images: ImageInputs | None = None
    uses_long_rope: Tensor | None = None  # bool [tokens], for a model with a `LongRope`
    adapter_ids: Tensor | None = None  # int64 [tokens], for a model with stacks of LoRA adapters

    def named_tensors(self) -> Iterator[tuple[str, Tensor, tuple[int, ...]]]:
        """Each with the dimensions that vary from step to step."""
        for name, tensor in self._asdict().items():
            if isinstance(tensor, Tensor):
                yield name, tensor, (0,)
        if self.images is not None:
            yield from self.images.named_tensors()
        for index, inputs in enumerate(self.groups):
            for name, tensor in inputs.items():
                yield f"group {index} {name}", tensor, tuple(range(tensor.ndim))
