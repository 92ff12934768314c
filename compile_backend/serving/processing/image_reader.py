"""From a request's data URLs to a prompt with images, within limits that are checked before any pixel is decoded."""

import base64
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakSet

from accelerate_awq.custom_ops.cpu.threads import release_team
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.engine import Engine, Request, StopRules, Unsupported
from accelerate_awq.engine import Sequence as EngineSequence
from accelerate_awq.generation.chat_template import TemplateRefusal, image_mark
from accelerate_awq.generation.image_prompts import ImagePrompts, Processed
from accelerate_awq.model_patches.images.prompt import (
    Image,
    PromptImages,
    UnsupportedImages,
    place_images,
    placeholder_id,
    placeholder_runs,
    split_images,
    tower_arguments,
)
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.processing.prompt_encoder import TooLong

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_IMAGES = 32
MAX_FILE_BYTES = 20 << 20
MAX_PIXELS = 50_000_000
MAX_PIXELS_IN_ALL = 200_000_000  # of one request
MAX_ASPECT_RATIO = 256  # some processors scale the shorter side up to theirs, however long the other then gets
MAX_HELD_BYTES = 2 << 30  # of the processor's tensors, for all requests whose answers have not ended

_TRIAL_SIZE = (224, 224)

Encode = Callable[[list[str], int], list[int]]


class ImageReader:
    def __init__(self, prompts: ImagePrompts, engine: Engine) -> None:
        self.prompts = prompts
        self._engine = engine
        self._held: WeakSet[Image] = WeakSet()
        self._lock = threading.Lock()

    def warm_up(self, engine: Engine) -> None:
        """Answer about a blank picture, which builds the step. Raises `Unsupported` if the model's cannot be served."""
        from PIL.Image import new

        template = self.prompts.template
        pieces = template.render([{"role": "user", "content": f"{image_mark(0)}?"}])
        processed = self.prompts.process([new("RGB", _TRIAL_SIZE, "white")])
        unknown = processed.tensors.keys() - tower_arguments(self.prompts.model, processed.tensors).keys()
        if unknown or "pixel_values" not in processed.tensors:
            raise Unsupported(f"its processor gives {', '.join(unknown or processed.tensors)}")
        token_ids = template.encode(self.prompts.expanded(pieces, [processed]))
        try:
            images = place_images(self.prompts.model, token_ids, self._split(processed), bool(processed.type_names))
        except UnsupportedImages as error:
            raise Unsupported(str(error)) from error
        first = engine.accept_images(replace(images, spans=images.spans[:1]))  # further tiles would show nothing new
        seq = EngineSequence(token_ids[: first.stop + 1], Request(stop=StopRules(1)).with_images(first))
        engine.add([seq])
        engine.complete([seq])
        if seq.error is not None:
            raise Unsupported(f"a step with an image fails with {first_line(seq.error)}")

    def read(
        self, urls: list[str], order: list[int], pieces: list[str], encode: Encode, limit: int
    ) -> tuple[list[int], PromptImages]:
        """`pieces` are the rendered chat, which has the `urls` with these indices. Raises `TooLong`."""
        try:
            return self._read(urls, order, pieces, encode, limit)
        finally:
            release_team()  # an idle one would slow the engine's

    def _read(
        self, urls: list[str], order: list[int], pieces: list[str], encode: Encode, limit: int
    ) -> tuple[list[int], PromptImages]:
        opened = _open_all(urls)
        try:
            self.prompts.check_places(pieces, len(urls))
        except TemplateRefusal as error:
            raise _refusal(str(error)) from error
        num_tokens = len(encode(pieces, limit)) - len(urls)
        all_processed = []
        images: list[Image] = []
        for index in order:
            self._check_memory(images)
            processed = self._process(opened[index], index + 1)
            num_tokens += len(processed.token_ids)
            if num_tokens > limit + len(urls):  # an image's ends may join the text's tokens
                raise TooLong
            all_processed.append(processed)
            images += self._split(processed)
        token_ids = encode(self.prompts.expanded(pieces, all_processed), limit)
        try:
            return token_ids, self.place(token_ids, images, bool(all_processed[0].type_names))
        except UnsupportedImages as error:
            raise _refusal(f"The prompt cannot be answered, because {error}. Change the messages.") from error

    def place(self, token_ids: list[int], images: list[Image], has_token_types: bool) -> PromptImages:
        return self._engine.accept_images(place_images(self.prompts.model, token_ids, images, has_token_types))

    def _process(self, opened: "Picture", number: int) -> Processed:
        from accelerate_awq.model_patches.images.files import decode_image

        with _about_image(number):
            picture = decode_image(opened)
        try:
            return self.prompts.process([picture])
        except (ValueError, RuntimeError, ZeroDivisionError) as error:  # such as for a sliver
            problem = f"The model's processor refuses image {number}, of {picture.width} by {picture.height} pixels"
            raise _refusal(f"{problem}: {first_line(error)}. Crop or pad it.") from error

    def _split(self, processed: Processed) -> list[Image]:
        runs = placeholder_runs(processed.token_ids, placeholder_id(self.prompts.model))
        images = split_images(processed.tensors, runs)
        with self._lock:
            self._held.update(images)
        return images

    def _check_memory(self, own: list[Image]) -> None:
        """A request that is alone is bounded by the context."""
        if self._held_bytes() > MAX_HELD_BYTES:
            gc.collect()  # a request that has ended may be in a cycle
            if self._held_bytes() > max(MAX_HELD_BYTES, sum(image.nbytes for image in own)):
                problem = "The server holds too many images. Try again in a moment."
                raise APIError(429, problem, code="rate_limit_exceeded")

    def _held_bytes(self) -> int:
        with self._lock:
            return sum(image.nbytes for image in self._held)


def _open_all(urls: Sequence[str]) -> list["Picture"]:
    from accelerate_awq.model_patches.images.files import open_image

    if len(urls) > MAX_IMAGES:
        raise _refusal(f"A request may have {MAX_IMAGES} images, and this one has {len(urls)}. Send fewer.")
    opened = []
    for number, url in enumerate(urls, 1):
        with _about_image(number):
            picture = open_image(_content(url))
            if picture.width * picture.height > MAX_PIXELS:
                size = f"{picture.width} by {picture.height}"
                raise ValueError(f"has {size} pixels, and may have {MAX_PIXELS:,} in all. Scale it down.")
            if max(picture.size) > MAX_ASPECT_RATIO * min(picture.size):
                raise ValueError(f"has one side over {MAX_ASPECT_RATIO} times as long as the other. Crop or pad it.")
        opened.append(picture)
    if sum(picture.width * picture.height for picture in opened) > MAX_PIXELS_IN_ALL:
        raise _refusal(f"A request's images may have {MAX_PIXELS_IN_ALL:,} pixels together. Scale them down.")
    return opened


def _content(url: str) -> bytes:
    """The media type is ignored, since clients often name the wrong one."""
    header, _, data = url.partition(",")
    if header[:5].lower() != "data:" or header[-7:].lower() != ";base64":
        raise ValueError("is not a data URL, and no address is fetched. Send it as data:image/png;base64,...")
    if len(data) * 3 // 4 > MAX_FILE_BYTES:
        raise ValueError(f"has over {MAX_FILE_BYTES >> 20} MB. Scale it down, or save it as a JPEG.")
    try:
        return base64.b64decode(data + "==")  # some clients leave out the padding
    except ValueError as error:
        raise ValueError("is not in base64. Encode the file's bytes.") from error


@contextmanager
def _about_image(number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _refusal(f"Image {number} {error}") from error


def _refusal(problem: str) -> APIError:
    return APIError(400, problem, "messages")
