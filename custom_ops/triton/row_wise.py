"""What the tuner needs to know of a simple kernel, in which a block holds whole rows."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from accelerate_awq.custom_ops.ops.samples import Arguments
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.runtime.tensor_trees import tensors_in
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, all_floats, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel

WIDEST_ROW = 16384


class Rowwise(TunableKernel):
    """A kernel with one configuration, which is only checked. `sizes` gives what its binary depends on."""

    def __init__(self, kernel: Callable[..., Any], wording: str, sizes: Callable[..., tuple[int, ...]]) -> None:
        super().__init__(kernel.__name__)
        self._kernel, self._wording, self._sizes = kernel, wording, sizes

    def accepts(self, args: Arguments) -> bool:
        return all_floats(*tensors_in(args)) and bool(args[0].shape[-1] <= WIDEST_ROW)

    def shape(self, args: Arguments) -> Shape:
        return Shape(self._wording, self._sizes(*args), dtypes_of(*(a for a in args if isinstance(a, Tensor))))

    def probe(self, args: Arguments) -> Arguments:
        noise = Noise(args[0].device)
        return tuple(noise.like(item) if isinstance(item, Tensor) else item for item in args)

    def run(self, config: Any, chip: Chip, args: Arguments) -> Any:
        return self._kernel(*args, chip)
