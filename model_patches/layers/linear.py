"""The modules that stand in a quantised model."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.torch_compat import PARAMETERS
from accelerate_awq.custom_ops.weights.layouts import Layout, Packed, layout_named
from accelerate_awq.custom_ops.weights.packing import QuantizedWeight
from accelerate_awq.model_patches.formats import GEMM, Format, Geometry
from accelerate_awq.model_patches.layers.frozen import FrozenWeight
from accelerate_awq.model_patches.layers.packed import PackedModule
from accelerate_awq.model_patches.proxies import shallow_copy


class AwqLinear(PackedModule, nn.Linear):
    """A frozen 4-bit linear layer. It is an `nn.Linear` because PEFT picks its wrappers by class.

    Its buffers are in the layout of the device they are on. `state_dict` and `load_state_dict` speak the checkpoint
    format `stored_as` instead, so what is saved on one device loads on any other.
    """

    bias: Tensor | None  # type: ignore[assignment]
    order: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, stored_as: Format = GEMM) -> None:
        super().__init__(weight.num_inputs, weight.out_features, weight.group_size)
        self.stored_as = stored_as
        self._pack(weight)
        self.register_buffer("bias", bias)

    @property
    def geometry(self) -> Geometry:
        rows = self.in_features if self.order is None else len(self.order)
        return Geometry.of(self.in_features, self.out_features, self.group_size, rows)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape = self.out_features, self.in_features
        return FrozenWeight.of(shape, self.words.device, lambda: self.unpack().dequantize())

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self.bind()
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if self.order is not None:
            x = x.index_select(-1, self.order)
        result: Tensor = ops.awq_matmul(
            x, self.words, self.scales, self.zeros, self.bias, self.op_layout, self.group_size, self.out_features
        )
        return result

    def unpack(self) -> QuantizedWeight:
        packed = Packed(self.words, self.scales, self.zeros)
        weight = layout_named(self.layout).unpack(packed, self.group_size, self.out_features)
        return replace(weight, order=self.order, inputs=self.in_features)

    def dequantized(self, dtype: torch.dtype) -> nn.Linear:
        dense = nn.Linear(self.in_features, self.out_features, self.bias is not None, device="meta")
        dense.weight = nn.Parameter(self.unpack().dequantize().to(dtype).contiguous())
        if self.bias is not None:
            dense.bias = nn.Parameter(self.bias.to(dtype))
        return dense.train(self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"

    def in_layout(self, layout: Layout) -> Packed:
        return layout.pack(self.unpack())

    def _pack(self, weight: QuantizedWeight) -> None:
        layout = device_for(weight.qweight.device).current_layout
        self.keep(layout.pack(weight), layout)
        self.register_buffer("order", weight.order)

    def saved_state(self) -> dict[str, Tensor]:
        def stored(tensor: Tensor) -> Tensor:
            as_half = self.stored_as is GEMM and tensor.is_floating_point() and is_exact_in_half(tensor)
            return (tensor.half() if as_half else tensor).contiguous()

        tensors = self.stored_as.write(self.unpack()) | ({} if self.bias is None else {"bias": self.bias})
        return {name: stored(tensor) for name, tensor in tensors.items()}

    def load_state(self, given: dict[str, Tensor]) -> tuple[list[str], list[str], list[str]]:
        expected = self.stored_as.expected(self.geometry)
        shapes = {name: part.shape for name, part in expected.items() if name in given or not part.is_optional}
        if self.bias is not None:
            shapes["bias"] = (self.out_features,)
        missing = [name for name in shapes if name not in given]
        wrong = [name for name, shape in shapes.items() if name in given and given[name].shape != shape]
        if not missing and not wrong:
            tensors = {name: given[name].to(self.words.device, copy=True) for name in shapes}
            self._pack(self.stored_as.read(tensors, self.geometry))
            self.bias = tensors.get("bias")
        faults = [f"{name} has the shape {given[name].shape}, not {shapes[name]}" for name in wrong]
        return missing, [name for name in given if name not in shapes], faults


class ScaledActivation(nn.Module):
    """`activation(x) / scales`: where an MLP has no gate, AWQ cannot fold its scaling into another layer."""

    scales: Tensor

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        scaled: Tensor = self.activation(x) / self.scales
        return scaled.to(x.dtype)


def is_plain_linear(module: nn.Module) -> bool:
    """Of the subclasses with their own `forward`, Falcon's only multiplies, and Llama 4's router does more."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return isinstance(module, nn.Linear)
    weight, x = torch.arange(160.0, dtype=torch.float32, device="cpu").sin().view(10, 16).split((8, 2))
    try:
        result = type(module).forward(shallow_copy(module, {PARAMETERS: {"weight": weight, "bias": None}}), x)
        return bool(torch.allclose(result, x @ weight.T, atol=0.1))
    except Exception:  # whatever else it does, it does not fit these sizes
        return False


def is_exact_in_half(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float16 or tensor.is_meta or torch.equal(tensor.half().to(tensor.dtype), tensor)


def awq_layers(model: nn.Module) -> dict[str, AwqLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, AwqLinear)}


def dense_layers(model: nn.Module, prefix: str = "") -> dict[str, nn.Linear]:
    """The unquantised linear layers."""
    linears = {name: module for name, module in model.named_modules(prefix=prefix) if isinstance(module, nn.Linear)}
    return {name: linear for name, linear in linears.items() if not isinstance(linear, AwqLinear)}
