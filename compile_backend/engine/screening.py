"""Whether a model's output head gets a screen, and keeping that screen up to date. See `execution/lm_head.py`."""

import threading
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor, nn

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.custom_ops.runtime.memory import free_bytes
from accelerate_awq.custom_ops.weights.screen import Screen
from accelerate_awq.engine.execution.lm_head import can_screen
from accelerate_awq.engine.execution.model_runner import ModelRunner
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.snapshot import ModelSnapshot

MIN_BYTES = 32 << 20  # a smaller head is read from the CPU's caches
_MIN_SHARE = 0.08  # of the model's bytes
_ROOM = 2  # times the head's size must be free, so that its copy never takes what the cache needs


class ScreenCache:
    """The one screen that all engines of a model share. It is made again when the head has changed."""

    def __init__(self) -> None:
        self.rejection: str | None = None  # why the screen that was tried is not used
        self._screen: Screen | None = None
        self._key: Hashable = None
        self._lock = threading.Lock()

    def clear(self) -> None:
        with interrupts.deferred(), self._lock:
            self._screen = None

    def screen_of(self, head: nn.Linear, checksum: int) -> Screen | None:
        weight = head.weight.detach()
        key = weight.shape, weight.dtype, weight.device, checksum
        with interrupts.deferred(), self._lock, torch.inference_mode(False):
            if self._screen is None or key != self._key:
                self._screen = None  # before the new one takes memory
                self._key = key
                self._make(weight, head.bias)
            return self._screen

    def _make(self, weight: Tensor, bias: Tensor | None) -> None:
        if not weight.is_cpu and free_bytes(weight.device) < _ROOM * weight.nbytes:
            self.rejection = "the device has little memory to spare"
            return
        screen = Screen.of(weight)
        kernel = device_for(weight.device).kernels.by_op["screened_head"]
        args = (weight.new_empty((1, 1, weight.shape[1])), None, 0.0, 0.0, weight, bias, *screen, None, 1)
        if not kernel.accepts(*args):
            self.rejection = "the kernel for a screen does not take this head"
        elif not kernel.pays(*args):
            self.rejection = "that is faster on this device"
        else:
            self._screen = screen


class Screening:
    """Gives an engine's runner the screen, before the first sequence that could use it."""

    def __init__(self, runner: ModelRunner, screens: ScreenCache) -> None:
        self._runner = runner
        self._screens = screens
        self._checked: ModelSnapshot | None = None

    def prepare_for(self, seqs: Iterable[Sequence], snapshot: ModelSnapshot) -> None:
        """The check reads the whole head, so it is made once for each snapshot."""
        if snapshot is self._checked or not any(can_screen(seq.request) for seq in seqs):
            return
        if self.fallback_reason(snapshot) is None:
            head = snapshot.model.get_output_embeddings()
            [checksum] = snapshot.checksums_of([head.weight])
            self._runner.screen = self._screens.screen_of(head, checksum)
        else:
            self._runner.screen = None
            self._screens.clear()
        self._checked = snapshot

    def reset(self) -> None:
        self._runner.screen = None
        self._checked = None

    def fallback_reason(self, snapshot: ModelSnapshot) -> str | None:
        if not snapshot.config.screen:
            return "screen=False"
        head = snapshot.model.get_output_embeddings()
        if type(head) is not nn.Linear or not head.weight.is_contiguous() or head.weight.dtype == torch.float64:
            return "the head is no plain linear layer"
        device = device_for(head.weight.device)
        if "screened_head" not in device.kernels.by_op:
            return f"there is no kernel for it on this {device.name} device"
        total_bytes = sum({id(tensor): tensor.nbytes for tensor in snapshot.fingerprint.tensors.values()}.values())
        if head.weight.nbytes < max(MIN_BYTES, _MIN_SHARE * total_bytes):
            return "the head is too small to gain"
        if self._screens.rejection is not None:
            return self._screens.rejection
        model = self._runner.model
        if model.is_tensor_parallel and self._runner.cuda_graphs is not None:
            return "all ranks must record the same steps"
        return None if model.ends_at_hidden_states else "the logits are changed after it"
