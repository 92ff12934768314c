"""A mixture of experts in 4 bits.

transformers fuses a block's experts into two 3-D parameters, and checkpoints hold three layers for each expert.
`SeparateExperts` is the checkpoints' form, in which experts are loaded, quantised and saved. `AwqExperts` runs them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from accelerate_awq.custom_ops import ops, torch_compat
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.layouts import Layout, Packed, layout_named
from accelerate_awq.custom_ops.packing import QuantizedWeight
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.linear import AwqLinear
from accelerate_awq.model_patches.packed import PackedModule
from accelerate_awq.model_patches.stand_ins import shallow_copy

Names = tuple[str, str, str]  # of an expert's gate, up and down layers

_MAX_ROWS_PER_EXPERT = 4  # beyond, a GPU gains more from a matmul for each expert than it loses by waiting for the host


class Expert(nn.Module):
    def __init__(self, names: Names, layers: Iterable[nn.Module], activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.names = names
        vars(self)["activation"] = activation  # shared, so not a child
        for name, layer in zip(names, layers, strict=True):
            self.add_module(name, layer)

    @property
    def layers(self) -> list[Any]:
        return [getattr(self, name) for name in self.names]

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.layers
        result: Tensor = down(vars(self)["activation"](gate(x)) * up(x))
        return result


class SeparateExperts(nn.ModuleList):
    def __init__(self, experts: Iterable[Expert], stock: nn.Module) -> None:
        """`stock` is transformers' module without its weights, which `fused` fills again."""
        super().__init__(experts)
        vars(self)["stock"] = stock
        self.train(stock.training)

    @staticmethod
    def of(fused: Any, names: Names) -> "SeparateExperts":
        """Linear layers that share `fused`'s memory."""

        def linear(weight: Tensor) -> nn.Linear:
            layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            layer.weight = nn.Parameter(weight.detach())
            return layer

        weights = zip(*fused.gate_up_proj.chunk(2, dim=1), fused.down_proj, strict=True)
        return SeparateExperts((Expert(names, map(linear, own), fused.act_fn) for own in weights), _with(fused, {}))

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return _one_by_one(lambda index, rows: self[index](rows), x, chosen, shares)

    def fused(self, dtype: torch.dtype) -> nn.Module:
        weights = [[layer.weight.to(dtype) for layer in _as_expert(expert).layers] for expert in self]
        gate, up, down = map(torch.stack, zip(*weights, strict=True))
        return _with(vars(self)["stock"], {"gate_up_proj": torch.cat((gate, up), dim=1), "down_proj": down})

    def packed(self) -> nn.Module:
        """As `AwqExperts`, if all experts are alike and in memory; otherwise as they are."""
        layers = [layer for expert in self for layer in _as_expert(expert).layers]
        if not all(isinstance(x, AwqLinear) and x.order is None and not hf_compat.dispatch_hook(x) for x in layers):
            return self
        kinds = [(x.group_size, x.scales.dtype, x.stored_as, x.words.device) for x in layers]
        return AwqExperts(self) if len({*kinds[::3], *kinds[1::3]}) == len({*kinds[2::3]}) == 1 else self


class ExpertStack(PackedModule):
    """One layer of every expert. Its owner saves and loads it."""

    def __init__(self, weights: Sequence[QuantizedWeight]) -> None:
        super().__init__(weights[0].in_features, weights[0].out_features, weights[0].group_size)
        layout = device_for(weights[0].words.device).current_layout
        self.keep(_stacked(weights, layout), layout)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        result: Tensor = ops.expert_matmul(x, chosen, self.words, self.scales, self.zeros, *self._sizes())
        return result

    def one(self, index: int, x: Tensor) -> Tensor:
        result: Tensor = ops.awq_matmul(x, *self._packed(index), None, *self._sizes())
        return result

    def unpack(self, index: int) -> QuantizedWeight:
        return layout_named(self.layout).unpack(self._packed(index), self.group_size, self.out_features)

    def _packed(self, index: int) -> Packed:
        return Packed(self.words[index], self.scales[index], self.zeros[index])

    def _sizes(self) -> tuple[str, int, int]:
        return self.op_layout, self.group_size, self.out_features

    def in_layout(self, layout: Layout) -> Packed:
        return _stacked(map(self.unpack, range(len(self.words))), layout)


class AwqExperts(torch_compat.Hooked):
    def __init__(self, separate: SeparateExperts) -> None:
        super().__init__()
        first, stock = _as_expert(separate[0]), vars(separate)["stock"]
        vars(self)["stock"] = stock
        self.names, self.act_fn = first.names, stock.act_fn
        self.stored_as = [layer.stored_as for layer in first.layers]
        self._stack(separate)
        self.train(separate.training)

    @property
    def max_grouped_rows(self) -> int:
        return _MAX_ROWS_PER_EXPERT * len(self.down.words)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if not torch.compiler.is_compiling():
            self.gate_up.bind()
            self.down.bind()
            has_kernel = "expert_matmul" in device_for(x.device).kernels.by_op
            is_few = x.is_cpu or chosen.numel() <= self.max_grouped_rows
            if x.requires_grad or not (has_kernel and is_few):
                return _one_by_one(self._one, x, chosen, shares)
        results = self.down(self._gated(self.gate_up(x[:, None], chosen)), chosen)
        mixed: Tensor = (results.float() * shares[..., None]).sum(1).to(x.dtype)
        return mixed

    def separate(self) -> SeparateExperts:
        def expert(index: int) -> Expert:
            weights = (*_halves(self.gate_up.unpack(index)), self.down.unpack(index))
            layers = (AwqLinear(weight, None, stored) for weight, stored in zip(weights, self.stored_as, strict=True))
            return Expert(self.names, layers, self.act_fn)

        return SeparateExperts(map(expert, range(len(self.down.words))), vars(self)["stock"])

    def _stack(self, separate: SeparateExperts) -> None:
        weights = [[layer.unpack() for layer in _as_expert(expert).layers] for expert in separate]
        self.gate_up = ExpertStack([_joined(gate, up) for gate, up, _ in weights])
        self.down = ExpertStack([down for *_, down in weights])

    def _gated(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        gated: Tensor = self.act_fn(gate) * up
        return gated

    def _one(self, index: int, rows: Tensor) -> Tensor:
        return self.down.one(index, self._gated(self.gate_up.one(index, rows)))

    def saved_state(self) -> dict[str, Tensor]:
        return self.separate().state_dict()

    def load_state(self, given: dict[str, Tensor]) -> tuple[list[str], list[str], list[str]]:
        separate = self.separate()
        missing, unexpected = separate.load_state_dict(given, strict=False)
        if given:
            self._stack(separate)
        return missing, unexpected, []


def pack_experts(model: nn.Module) -> None:
    for path in [path for path, module in model.named_modules() if isinstance(module, SeparateExperts)]:
        separate: Any = model.get_submodule(path)
        model.set_submodule(path, separate.packed())


def _one_by_one(expert: Callable[[int, Tensor], Tensor], x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Waits for the device once, to learn how many rows each expert has."""
    picks, pairs = chosen.flatten().sort(stable=True)
    groups = enumerate((pairs // chosen.shape[1]).split(picks.bincount().tolist()))
    results = torch.cat([expert(index, x[tokens]).to(x.device) for index, tokens in groups if len(tokens)])
    return (results[pairs.argsort()].unflatten(0, chosen.shape).float() * shares[..., None]).sum(1).to(x.dtype)


def _as_expert(module: Any) -> Expert:
    expert: Expert = module
    return expert


def _with(module: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    return shallow_copy(module, {torch_compat.PARAMETERS: {name: nn.Parameter(w) for name, w in weights.items()}})


def _stacked(weights: Iterable[QuantizedWeight], layout: Layout) -> Packed:
    return Packed(*map(torch.stack, zip(*map(layout.pack, weights), strict=True)))


def _joined(first: QuantizedWeight, second: QuantizedWeight) -> QuantizedWeight:
    parts: Any = {name: torch.cat((getattr(first, name), getattr(second, name)), dim=1) for name in Packed._fields}
    return replace(first, **parts)


def _halves(weight: QuantizedWeight) -> list[QuantizedWeight]:
    chunks: Any = {name: getattr(weight, name).chunk(2, dim=1) for name in Packed._fields}
    return [replace(weight, **{name: parts[half] for name, parts in chunks.items()}) for half in range(2)]
