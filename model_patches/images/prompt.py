"""A prompt's images: what the tower takes of each, and which tokens and positions it has."""

import hashlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

GRID = "image_grid_thw"  # of each image's patches, in a model with M-RoPE
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # 1 for a placeholder, and 0 for text

_ids = count()


class UnsupportedImages(ValueError):
    """The compiled step cannot take these images. The message says why."""


@dataclass(frozen=True, eq=False)
class Image:
    """One call of the tower. Where a processor cuts a picture into tiles, that may be one of them."""

    tensors: dict[str, Tensor]  # the arguments of `forward`
    num_tokens: int
    digest: bytes
    id: int = field(default_factory=_ids.__next__)

    @staticmethod
    def of(tensors: dict[str, Tensor], num_tokens: int) -> "Image":
        digest = hashlib.sha256(str(num_tokens).encode())
        for name, tensor in sorted(tensors.items()):
            digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return Image(tensors, num_tokens, digest.digest())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class ImageSpan(NamedTuple):
    """Placeholders that follow one another, and stand for an image's features from `first_row` on."""

    start: int
    stop: int
    image: Image
    first_row: int


@dataclass(frozen=True, eq=False)
class PromptImages:
    spans: tuple[ImageSpan, ...]
    has_token_types: bool  # without them, a model treats the placeholders' features like those of text
    rope_positions: Tensor | None = None  # for M-RoPE: `[3, tokens up to the last span's end]`
    position_offset: int = 0  # of the positions of later tokens from their indices
    attends_both_ways: bool = False  # whether a span's tokens see each other. `Engine.accept_images` settles this

    @property
    def stop(self) -> int:
        return self.spans[-1].stop

    @property
    def images(self) -> list[Image]:
        return [span.image for span in self.spans if not span.first_row]

    def positions(self, start: int, stop: int) -> Tensor:
        """`[3, tokens]`: time, height and width. They agree for text, and everywhere without M-RoPE."""
        positions = (torch.arange(start, stop, device="cpu") + self.position_offset).repeat(3, 1)
        if self.rope_positions is not None:
            known = self.rope_positions[:, start:stop]
            positions[:, : known.shape[1]] = known
        return positions

    def identity(self, start: int, stop: int) -> bytes:
        """Stands for what the spans that begin in this range add to the ids. Empty if there is none."""
        identity = b""
        for span in self.spans:
            if start <= span.start < stop:
                facts = span.first_row, self.attends_both_ways, self.positions(span.start, span.stop + 1).tolist()
                identity += hashlib.sha256(span.image.digest + repr(facts).encode()).digest()
        return identity

    def chunk_stop(self, start: int, stop: int, has_one_image: bool) -> int:
        """Where a prefill chunk that was planned from `start` to `stop` must end. That may be later."""
        reached = [span for span in self.spans if start < span.stop and span.start < stop]
        if has_one_image:
            for span in reached:
                if span.image is not reached[0].image:
                    return span.start
        if self.attends_both_ways and reached and stop < reached[-1].stop:
            return reached[-1].start if start < reached[-1].start else reached[-1].stop
        return stop


def placeholder_id(model: PreTrainedModel) -> int | None:
    """None for a model that takes no images, or takes them in another way."""
    return getattr(model.config, "image_token_id", None) if hasattr(model.base_model, "get_image_features") else None


def tower_arguments(model: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    names = inspect.signature(model.base_model.get_image_features).parameters
    return {name: given for name, given in arguments.items() if name in names and given is not None}


def placeholder_runs(token_ids: Iterable[int], placeholder: int | None) -> list[range]:
    runs = []
    start = 0
    for token_id, group in groupby(token_ids):
        stop = start + len(list(group))
        if token_id == placeholder:
            runs.append(range(start, stop))
        start = stop
    return runs


def split_images(tensors: dict[str, Tensor], runs: Sequence[range]) -> list[Image]:
    """One for each run of placeholders. If a processor's `tensors` do not divide like that, they stay one."""
    parts = _parts(tensors)
    if len(parts) != len(runs):
        return [Image.of(tensors, sum(map(len, runs)))]
    return [Image.of(part, len(run)) for part, run in zip(parts, runs, strict=True)]


def place_images(model: Any, token_ids: list[int], images: Sequence[Image], has_token_types: bool) -> PromptImages:
    """The images fill the placeholders in order, as they do in the model's own `forward`."""
    runs = placeholder_runs(token_ids, placeholder_id(model))
    if not runs or sum(map(len, runs)) != sum(image.num_tokens for image in images):
        raise UnsupportedImages("its placeholder tokens do not match its images")
    if runs[-1].stop == len(token_ids):
        raise UnsupportedImages("it ends with an image")
    spans = _spans(runs, images)
    if not (has_token_types and hasattr(model.base_model, "get_rope_index")):
        return PromptImages(spans, has_token_types)

    positions = _rope_positions(model, token_ids, images)
    stop = spans[-1].stop
    offset = int(positions[0, stop]) - stop
    placed = PromptImages(spans, has_token_types, positions[:, :stop], offset)
    if len(positions) != 3 or not torch.equal(placed.positions(0, len(token_ids)), positions):
        raise UnsupportedImages("its positions are not those of M-RoPE")
    return placed


def _parts(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Processors have three layouts: all images' patches in a row, tiles for each text, or a row for each image."""
    pixels = tensors["pixel_values"]
    if tensors.keys() == {"pixel_values", GRID}:
        sizes = tensors[GRID].prod(-1).tolist()
        if sum(sizes) != len(pixels):
            return [tensors]
        pairs = zip(pixels.split(sizes), tensors[GRID].split(1), strict=True)
        return [{"pixel_values": patches, GRID: grid} for patches, grid in pairs]
    if pixels.ndim == 5 and all(x.ndim > 3 and x.shape[:2] == pixels.shape[:2] for x in tensors.values()):
        tiles = pixels.flatten(2).any(-1).nonzero().tolist()  # one of zeros is padding
        return [{name: x[row, tile][None, None] for name, x in tensors.items()} for row, tile in tiles]
    if all(x.shape[:1] == pixels.shape[:1] for x in tensors.values()):
        return [{name: x[row, None] for name, x in tensors.items()} for row in range(len(pixels))]
    return [tensors]


def _spans(runs: list[range], images: Sequence[Image]) -> tuple[ImageSpan, ...]:
    spans = []
    free = runs[::-1]
    for image in images:
        first_row = 0
        while first_row < image.num_tokens:
            run = free.pop()
            taken = run[: image.num_tokens - first_row]
            spans.append(ImageSpan(taken.start, taken.stop, image, first_row))
            first_row += len(taken)
            if len(taken) < len(run):
                free.append(run[len(taken) :])
    return tuple(spans)


def _rope_positions(model: Any, token_ids: list[int], images: Sequence[Image]) -> Tensor:
    if not all(GRID in image.tensors for image in images):
        raise UnsupportedImages(f"its images have no {GRID}")
    input_ids = torch.tensor([token_ids], device="cpu")
    grids = torch.cat([image.tensors[GRID].cpu() for image in images])
    token_types = input_ids.eq(model.config.image_token_id).int()
    try:
        positions, _ = model.base_model.get_rope_index(input_ids, mm_token_type_ids=token_types, image_grid_thw=grids)
    except (TypeError, RuntimeError, StopIteration) as error:
        raise UnsupportedImages(f"get_rope_index fails with {type(error).__name__}") from error
    return positions[:, 0]
