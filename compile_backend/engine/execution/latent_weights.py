"""The weights that the op `latent_attention` reads: copies in the model's dtype, which follow the model's own."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from accelerate_awq.engine.execution.probe import without_tuning
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.model_patches.paged.decoder import Decoder
from accelerate_awq.model_patches.paged.latent import EXPANDING_LAYER, HeadWeights, latent_layers, more_than_a_matrix


class LatentWeights:
    """Empty until `use` is called, and for a model without latent attention."""

    def __init__(self, decoder: Decoder) -> None:
        self.by_path: dict[str, HeadWeights] = {}
        self.before_moving: list[Callable[[], None]] = []
        self._decoder = decoder
        self._sources: dict[str, list[str]] = {}  # for each layer, the names of the tensors that its copy depends on
        self._checksums: dict[str, list[int]] = {}

    @property
    def is_used(self) -> bool:
        return bool(self._sources)

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for path, weights in self.by_path.items():
            yield f"{path} key weight", weights.key
            yield f"{path} value weight", weights.value

    def use(self, snapshot: ModelSnapshot) -> str | None:
        """Unless a step that reads copies would do something wrong. Then it returns what."""
        layers = {path: f"{path}.{EXPANDING_LAYER}" for path in latent_layers(snapshot.model)}
        for layer in layers.values():
            problem = _problem_with_a_copy(layer, snapshot)
            if problem is not None:
                return problem
        for path, layer in layers.items():
            self._sources[path] = [name for name in snapshot.fingerprint.tensors if name.startswith(layer)]
        self.update(snapshot)
        return None

    def stop_using(self) -> None:
        self._sources = {}
        self.release_memory()

    def update(self, snapshot: ModelSnapshot) -> None:
        """Copy again those that have changed. A copy keeps its address, which CUDA graphs hold."""
        if not self.is_used:
            return
        tensors = snapshot.fingerprint.tensors
        snapshot.checksums_of([tensors[name] for names in self._sources.values() for name in names])  # in one go
        for path, names in self._sources.items():
            checksums = snapshot.checksums_of([tensors[name] for name in names])
            if checksums != self._checksums.get(path):
                self._checksums.pop(path, None)  # in case the copy fails
                self._copy(path)
                self._checksums[path] = checksums

    def release_memory(self) -> None:
        """Until the next `update`."""
        if self.by_path:
            for forget_addresses in self.before_moving:
                forget_addresses()
        self.by_path = {}
        self._checksums = {}

    def _copy(self, path: str) -> None:
        decoder = self._decoder
        with torch.inference_mode(False), torch.no_grad(), without_tuning(decoder):
            new = HeadWeights.of(decoder.model.get_submodule(path), decoder.dtype, decoder.device)
            held = self.by_path.setdefault(path, new)
            if held is not new:
                held.key.copy_(new.key)
                held.value.copy_(new.value)


def _problem_with_a_copy(path: str, snapshot: ModelSnapshot) -> str | None:
    if snapshot.interference is not None:
        return f"would skip {EXPANDING_LAYER}, though {snapshot.interference}"
    if snapshot.adapters is not None and path in snapshot.adapters.shapes:
        return f"would leave out each row's adapter in {path}"
    unread = [name for name in snapshot.fingerprint.unread if name.startswith(path)]
    if unread:
        return f"could miss a change in {unread[0]}"
    part = more_than_a_matrix(snapshot.model.get_submodule(path))
    return None if part is None else f"would leave out {part} in {path}"
