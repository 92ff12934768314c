"""What every module with 4-bit buffers does: it keeps them in the layout of the device that they are on."""

import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.torch_compat import Hooked
from accelerate_awq.custom_ops.weights.layouts import Layout, Packed

_repacking = threading.Lock()


class PackedModule(Hooked):
    words: Tensor
    scales: Tensor
    zeros: Tensor
    layout: str
    op_layout: str  # the name under which ops get the layout

    def __init__(self, in_features: int, out_features: int, group_size: int) -> None:
        nn.Module.__init__(self)  # not that of `nn.Linear`, which a subclass may also be
        self.in_features, self.out_features, self.group_size = in_features, out_features, group_size
        self.int8 = False  # whether kernels may round the inputs to 8 bits

    def bind(self) -> None:
        """Load the kernels of the device that the buffers are on, and repack if they want another layout."""
        device = device_for(self.words.device)
        if (device.kernels.layout or device.layout).name != self.layout:
            self._repack()
        if (wanted := (self.int8 and device.kernels.int8_layout) or self.layout) != self.op_layout:
            self.op_layout = wanted

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, group_size={self.group_size}"
        return f"{sizes}, layout={self.layout}"

    def in_layout(self, layout: Layout) -> Packed:
        raise NotImplementedError

    def keep(self, packed: Packed, layout: Layout) -> None:
        self.register_buffer("words", packed.qweight)
        self.register_buffer("scales", packed.scales)
        self.register_buffer("zeros", packed.zeros)
        self.op_layout = self.layout = layout.name

    def _repack(self) -> None:
        with _repacking, torch.inference_mode(False):
            if (layout := device_for(self.words.device).current_layout).name != self.layout:
                self.keep(self.in_layout(layout), layout)

    def convert(self, change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """The buffers move, and keep their precision."""
        moved = change(tensor)
        return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

    def after_convert(self) -> None:
        self._repack()


def packed_modules(model: nn.Module) -> Iterator[PackedModule]:
    return (module for module in model.modules() if isinstance(module, PackedModule))
