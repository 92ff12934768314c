"""Sole use of an engine, which several threads may share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.custom_ops.runtime.streams import StreamOrder, made_current
from accelerate_awq.model_patches.paged.kv_cache import KVCache


class EngineLock:
    def __init__(self, cache: KVCache) -> None:
        self._device = cache.device
        self._order = StreamOrder(cache.device, lambda: (tensor for _, tensor, _ in cache.named_tensors()))
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        """With the engine's device current, no autograd, and a stream that has waited for the last holder's.

        Ctrl-C waits for the block's end, so that it spoils neither the lock nor the blocks of other sequences.
        """
        with interrupts.deferred():
            # Python's locks are not fair: without the turnstile, a thread that steps would keep the others out.
            with self._turnstile:
                self._lock.acquire()
            try:
                with made_current(self._device):
                    self._order.follow()
                    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
                        with torch.inference_mode(False), torch.no_grad():
                            yield
                    else:
                        yield
            finally:
                self._lock.release()
