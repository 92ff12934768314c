"""A transformers `DynamicCache` whose contents lie in the engine's blocks until somebody asks for them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.engine import Engine, Request, Sequence, Unsupported
from accelerate_awq.generation.fallback_reasons import FOREIGN_CACHE
from accelerate_awq.model_patches.paged.cache_specs import states_of

_MAX_OPEN = 2  # with guidance, a call has a second cache


class PagedCache:
    """Each row is a sequence, which leaves out the columns that the attention mask hides."""

    def __init__(self, cache: DynamicCache, engine: Engine, mask: Tensor, token_ids: Tensor) -> None:
        """`mask` and `token_ids` are `[rows, columns that the cache holds]`, on the CPU."""
        self.cache = cache
        self.mask = mask
        self._engine = engine
        self._bridge = engine.dynamic_caches
        keeps_windows = self._bridge.needs_whole_windows(cache)
        self.request = Request(caller=id(self), keeps_blocks=True, keeps_windows=keeps_windows)
        self.seqs = [Sequence(row[own].tolist(), self.request) for row, own in zip(token_ids, mask, strict=True)]
        # transformers' own layers, how many columns they hold, and which of their rows each of ours began as.
        self._layers: list[Any] | None = cache.layers
        self._num_loaded = mask.shape[1]
        self._origins = torch.arange(len(mask))
        if self._num_loaded:
            self._bridge.load(self.seqs, mask, cache.layers)
        proxies: list[Any] = [_ProxyLayer(self, index) for index in range(self._bridge.num_layers)]
        cache.layers = proxies

    @property
    def is_open(self) -> bool:
        return self._layers is not None

    @interrupts.deferred()
    def close(self, hands_back: bool) -> None:
        """Free the blocks. Unless it `hands_back` their contents, the cache is left as it came."""
        if self._layers is None:
            return
        self.cache.layers = self._layers
        self._layers = None
        try:
            if hands_back:
                self._hand_back()
        finally:
            self._engine.abort(self.seqs)

    def crop(self, count: int) -> bool:
        """Drop the last `count` columns, if that can be done here."""
        length = self.mask.shape[1] - count
        if count < 0 or length < self._num_loaded:
            return False
        if not self._bridge.truncate(self.seqs, self.mask[:, :length].sum(1).tolist()):
            return False
        self.mask = self.mask[:, :length]
        return True

    @interrupts.deferred()
    def reorder(self, order: Tensor) -> None:
        before = self.seqs
        order = order.cpu().long()
        self.seqs = self._bridge.fork([before[row] for row in order.tolist()])
        self.mask = self.mask[order]
        self._origins = self._origins[order]
        self._engine.abort(before)

    def _hand_back(self) -> None:
        if self._num_loaded and not torch.equal(self._origins, torch.arange(len(self._origins))):
            self.cache.reorder_cache(self._origins)  # type: ignore[arg-type]
        if self.mask.shape[1] > self._num_loaded:
            self._bridge.store(self.seqs, self.mask, self.cache, self._num_loaded)


class OpenCaches:
    """Those of one call of `generate`."""

    def __init__(self) -> None:
        self._caches: list[PagedCache] = []

    def find(self, cache: DynamicCache) -> PagedCache | None:
        return next((paged for paged in self._caches if paged.cache is cache and paged.is_open), None)

    def check(self, cache: DynamicCache, engine: Engine, num_rows: int) -> None:
        """Raises `Unsupported` if the engine cannot go on from `cache`."""
        paged = self.find(cache)
        if paged is None and not engine.dynamic_caches.fits(cache):
            raise Unsupported(FOREIGN_CACHE)
        if not cache.get_seq_length():
            return
        held = _num_rows(cache) if paged is None else len(paged.seqs)
        if held != num_rows:
            raise RuntimeError(f"The cache holds {held} rows and the input {num_rows}. Make them agree.")

    def open(self, cache: DynamicCache, engine: Engine, mask: Tensor, token_ids: Tensor) -> PagedCache:
        self._caches = [paged for paged in self._caches if paged.is_open]
        older = self.find(cache)
        if older is None and len(self._caches) == _MAX_OPEN:
            older = self._caches[0]
        if older is not None:
            older.close(hands_back=True)
        with interrupts.deferred():
            self._caches.append(PagedCache(cache, engine, mask, token_ids))
        return self._caches[-1]

    def close(self, is_seen: Callable[[DynamicCache], bool]) -> None:
        for paged in self._caches:
            paged.close(hands_back=is_seen(paged.cache))


def _num_rows(cache: DynamicCache) -> int:
    """Of one that has transformers' own layers, and is not empty."""
    tensors = (x for layer in cache.layers for x in (getattr(layer, "keys", None), *states_of(layer, True).values()))
    return next(len(x) for x in tensors if x is not None and x.numel())


class _ProxyLayer:
    """Answers what transformers' loops ask between steps. Anything else brings transformers' own layers back first."""

    is_compileable = False
    is_croppable = True

    def __init__(self, paged: PagedCache, index: int) -> None:
        self._paged = paged
        self._index = index

    def get_seq_length(self) -> int:
        return self._paged.mask.shape[1] if self._paged.is_open else self._upstream().get_seq_length()

    def crop(self, count: int) -> None:
        if not self._paged.is_open or (self._index == 0 and not self._paged.crop(-int(count))):
            self._upstream().crop(count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if not self._paged.is_open:
            self._upstream().reorder_cache(beam_idx)
        elif self._index == 0:
            self._paged.reorder(beam_idx)

    def __getattr__(self, name: str) -> object:
        return getattr(self._upstream(), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., object], tuple[object]]:
        return copy.copy, (self._upstream(),)

    def _upstream(self) -> Any:
        self._paged.close(hands_back=True)
        return self._paged.cache.layers[self._index]


CacheLayerMixin.register(_ProxyLayer)  # older transformers asks only such a layer for its length
