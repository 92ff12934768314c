"""Images' features for prefill chunks. The tower runs when a chunk reaches an image whose features are not kept."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace

import torch

from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.engine.errors import Unsupported
from accelerate_awq.engine.execution.paged_model import PagedModel
from accelerate_awq.engine.request import Request
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.engine.stats import ImageStats
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.images import tower
from accelerate_awq.model_patches.images.prompt import Image, PromptImages, UnsupportedImages
from accelerate_awq.model_patches.images.tower import Features
from accelerate_awq.model_patches.paged.forward_batch import ImageInputs

MAX_CACHE_BYTES = 256 << 20  # of features. Those of the latest image stay, whatever their size


class ImageEncoder:
    def __init__(self, model: PagedModel) -> None:
        self._model = model
        self._snapshot: ModelSnapshot | None = None
        self._cache: OrderedDict[Hashable, Features] = OrderedDict()  # the latest is last
        self._cache_bytes = 0
        self._num_encoded = 0
        # The first image shows these:
        self.is_probed = False
        self._unsupported_reason: str | None = None
        self._both_ways: tuple[str, ...] = ()
        self._width = 0
        self._num_layer_features = 0

    def bind(self, snapshot: ModelSnapshot) -> None:
        self._snapshot = snapshot

    def unbind(self) -> None:
        if self._cache and self._snapshot is not None and self._snapshot.no_prefix_cache_reason is not None:
            self.release_memory()
        self._snapshot = None

    def release_memory(self) -> None:
        self._cache.clear()
        self._cache_bytes = 0

    def stats(self) -> ImageStats:
        return ImageStats(self._num_encoded, len(self._cache), self._cache_bytes, MAX_CACHE_BYTES)

    def probe(self, image: Image) -> None:
        if self.is_probed:  # by a thread that had the lock first
            return
        model = self._model
        try:
            features, self._both_ways = tower.probe(model.decoder.model, image)
        except UnsupportedImages as error:
            self._unsupported_reason = str(error)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the fault may be this image's, so the next is tried again
            raise Unsupported(f"it fails on an image alone, with {first_line(error)}") from error
        else:
            self._width = features.embeds.shape[1]
            self._num_layer_features = len(features.layer_features)
            self._keep(self._key(image, Request()), features)
            if self._both_ways and model.own_attention_reason is not None:
                self._unsupported_reason = "its images attend both ways, and its attention is its own"
        self.is_probed = True

    def settled(self, images: PromptImages) -> PromptImages:
        if self._unsupported_reason is not None:
            raise Unsupported(self._unsupported_reason)
        return replace(images, attends_both_ways=images.has_token_types and bool(self._both_ways))

    def inputs(self, item: Scheduled) -> ImageInputs:
        request = item.seq.request
        images = request.images
        assert images is not None
        decoder = self._model.decoder
        shape = item.num_tokens, self._width
        is_image = torch.zeros(item.num_tokens, dtype=torch.bool, device=decoder.device)
        last_visible = torch.zeros_like(is_image, dtype=torch.int32)
        targets = [is_image.new_zeros(shape, dtype=decoder.dtype) for _ in range(1 + self._num_layer_features)]
        for span in images.spans:
            start = max(span.start, item.start)
            stop = min(span.stop, item.stop)
            if start >= stop:
                continue
            features = self._features(span.image, request)
            tokens = slice(start - item.start, stop - item.start)
            rows = slice(span.first_row + start - span.start, span.first_row + stop - span.start)
            for target, source in zip(targets, (features.embeds, *features.layer_features), strict=True):
                target[tokens] = source[rows]
            is_image[tokens] = True
            if images.attends_both_ways:
                last_visible[tokens] = span.stop - 1
        positions = None
        if images.rope_positions is not None:
            positions = images.positions(item.start, item.stop).to(decoder.device)
        return ImageInputs(is_image, targets[0], tuple(targets[1:]), positions, last_visible, self._both_ways)

    def _features(self, image: Image, request: Request) -> Features:
        key = self._key(image, request)
        if key not in self._cache:
            self._keep(key, tower.encode(self._model.decoder.model, image))
        self._cache.move_to_end(key)
        return self._cache[key]

    def _keep(self, key: Hashable, features: Features) -> None:
        self._num_encoded += 1
        self._cache[key] = features
        self._cache_bytes += features.nbytes
        while self._cache_bytes > MAX_CACHE_BYTES and len(self._cache) > 1:
            self._cache_bytes -= self._cache.popitem(last=False)[1].nbytes

    def _key(self, image: Image, request: Request) -> Hashable:
        """Features pass from one request to another only where blocks of the prefix cache would."""
        assert self._snapshot is not None
        if self._snapshot.no_prefix_cache_reason is not None:
            return image.id
        return self._snapshot.weights_hash, request.cache_scope, image.digest
