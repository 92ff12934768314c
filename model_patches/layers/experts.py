"""A mixture of experts in 4 bits.

transformers fuses a block's experts into 3-D parameters, and checkpoints hold separate layers for each expert.
`SeparateExperts` is the checkpoints' form, in which experts are loaded, quantised and saved. `AwqExperts` runs them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from accelerate_awq.custom_ops import ops, torch_compat
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.weights.layouts import Layout, Packed, layout_named
from accelerate_awq.custom_ops.weights.packing import QuantizedWeight
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.layers.linear import AwqLinear
from accelerate_awq.model_patches.layers.packed import PackedModule
from accelerate_awq.model_patches.layers.stock_experts import StockExperts

Layer = tuple[QuantizedWeight, Tensor | None]  # with its bias


class Expert(nn.Module):
    def __init__(self, stock: StockExperts, layers: Iterable[nn.Linear]) -> None:
        super().__init__()
        self.stock = stock
        for name, layer in zip(stock.names, layers, strict=True):
            self.add_module(name, layer)

    @property
    def layers(self) -> list[nn.Linear]:
        return [getattr(self, name) for name in self.stock.names]

    def forward(self, x: Tensor) -> Tensor:
        *firsts, down = self.layers
        return down(self.stock.activate(self.stock.join([layer(x) for layer in firsts], -1)))


class SeparateExperts(nn.ModuleList):
    def __init__(self, stock: StockExperts, experts: Iterable[Iterable[nn.Linear]]) -> None:
        super().__init__(Expert(stock, layers) for layers in experts)
        self.stock = stock
        self.train(stock.shell.training)

    @property
    def layers(self) -> list[list[nn.Linear]]:
        return [cast(Expert, expert).layers for expert in self]

    def forward(self, x: Tensor, *routing: Tensor) -> Tensor:
        return _routed(self._each, len(self), self.stock.top_k, x, *routing)

    def _each(self, x: Tensor, chosen: Tensor) -> Tensor:
        return _one_by_one(lambda index, rows: self[index](rows), x, chosen)

    def fused(self, dtype: torch.dtype) -> nn.Module:
        return self.stock.filled(self.layers, dtype).train(self.training)

    def packed(self) -> nn.Module:
        """As `AwqExperts`, if all experts are alike and in memory; otherwise as they are."""
        layers = [layer for own in self.layers for layer in own]
        if not all(isinstance(layer, AwqLinear) and not hf_compat.dispatch_hook(layer) for layer in layers):
            return self
        return AwqExperts(self) if len({tuple(map(_kind, own)) for own in _packed_layers(self)}) == 1 else self


class ExpertStack(PackedModule):
    """One layer of every expert. Its owner saves and loads it."""

    bias: Tensor | None
    order: Tensor | None

    def __init__(self, layers: Sequence[Layer]) -> None:
        weights, first = [weight for weight, _ in layers], layers[0][0]
        super().__init__(first.num_inputs, first.out_features, first.group_size)
        layout = device_for(first.qweight.device).current_layout
        self.keep(_stacked(weights, layout), layout)
        natural = torch.arange(first.in_features, dtype=torch.int32, device=first.qweight.device)
        self.register_buffer("order", _stacked_or_none([weight.order for weight in weights], natural))
        self.register_buffer("bias", _stacked_or_none([bias for _, bias in layers], first.scales[0] * 0))

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        if self.order is not None:
            x = x.expand(*chosen.shape, -1).gather(-1, self.order[chosen].long())
        result: Tensor = ops.expert_matmul(x, chosen, self.words, self.scales, self.zeros, *self._sizes())
        return result if self.bias is None else (result + self.bias[chosen]).to(result.dtype)

    def one(self, index: int, x: Tensor) -> Tensor:
        x = x if self.order is None else x.index_select(-1, self.order[index])
        bias = None if self.bias is None else self.bias[index]
        result: Tensor = ops.awq_matmul(x, *self._packed(index), bias, *self._sizes())
        return result

    def unpack(self, index: int) -> Layer:
        weight = layout_named(self.layout).unpack(self._packed(index), self.group_size, self.out_features)
        order, bias = (None if stack is None else stack[index].clone() for stack in (self.order, self.bias))
        return replace(weight, order=order, inputs=self.in_features), bias

    def _packed(self, index: int) -> Packed:
        return Packed(self.words[index], self.scales[index], self.zeros[index])

    def _sizes(self) -> tuple[str, int, int]:
        return self.op_layout, self.group_size, self.out_features

    def in_layout(self, layout: Layout) -> Packed:
        return _stacked((self.unpack(index)[0] for index in range(len(self.words))), layout)


class AwqExperts(torch_compat.Hooked):
    """Gate and up are one stack, `gate_up`, unless they differ in kind or in the order of their inputs."""

    def __init__(self, separate: SeparateExperts) -> None:
        super().__init__()
        self.stock = separate.stock
        self.stored_as = [layer.stored_as for layer in _packed_layers(separate)[0]]
        self._stack(separate)
        self.train(separate.training)

    def forward(self, x: Tensor, *routing: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return _routed(self._each, len(self.down.words), self.stock.top_k, x, *routing)

    def separate(self) -> SeparateExperts:
        def expert(index: int) -> list[AwqLinear]:
            firsts = [stack.unpack(index) for stack in self._firsts()]
            layers = [*(self._halves(firsts[0]) if len(firsts) == 1 else firsts), self.down.unpack(index)]
            return [AwqLinear(*layer, stored) for layer, stored in zip(layers, self.stored_as, strict=True)]

        return SeparateExperts(self.stock, map(expert, range(len(self.down.words)))).train(self.training)

    def _firsts(self) -> list[ExpertStack]:
        return [self.gate_up] if self.up is None else [self.gate_up, self.up]

    def _each(self, x: Tensor, chosen: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            for stack in (*self._firsts(), self.down):
                stack.bind()
            if x.requires_grad or not has_expert_kernel(x.device):
                return _one_by_one(self._one, x, chosen)
        return self.down(self._activated([stack(x, chosen) for stack in self._firsts()]), chosen)

    def _one(self, index: int, rows: Tensor) -> Tensor:
        return self.down.one(index, self._activated([stack.one(index, rows) for stack in self._firsts()]))

    def _activated(self, parts: list[Tensor]) -> Tensor:
        return self.stock.activate(parts[0] if len(parts) == 1 else self.stock.join(parts, -1))

    def _stack(self, separate: SeparateExperts) -> None:
        experts = _packed_layers(separate)
        layers = [[(layer.unpack(), layer.bias) for layer in own] for own in experts]
        if all(_can_join(own[0], own[-2]) for own in experts):
            self.gate_up, self.up = ExpertStack([self._joined(own[:-1]) for own in layers]), None
        else:
            self.gate_up, self.up = ExpertStack([own[0] for own in layers]), ExpertStack([own[1] for own in layers])
        self.down = ExpertStack([own[-1] for own in layers])

    def _joined(self, layers: Sequence[Layer]) -> Layer:
        weights, biases = zip(*layers, strict=True)
        qweight, scales, zeros = (self.stock.join([getattr(w, name) for w in weights], 1) for name in Packed._fields)
        bias = None if biases[0] is None else self.stock.join(biases, 0)
        return replace(weights[0], qweight=qweight, scales=scales, zeros=zeros), bias

    def _halves(self, layer: Layer) -> list[Layer]:
        weight, bias = layer
        parts = zip(*(self.stock.split(getattr(weight, name), 1) for name in Packed._fields), strict=True)
        return [
            (
                replace(weight, qweight=w, scales=s, zeros=z),
                None if bias is None else self.stock.split(bias, 0)[i].clone(),
            )
            for i, (w, s, z) in enumerate(parts)
        ]

    def saved_state(self) -> dict[str, Tensor]:
        return self.separate().state_dict()

    def load_state(self, given: dict[str, Tensor]) -> tuple[list[str], list[str], list[str]]:
        separate = self.separate()
        missing, unexpected = separate.load_state_dict(given, strict=False)
        if given:
            self._stack(separate)
        return missing, unexpected, []


def has_expert_kernel(device: torch.device) -> bool:
    return "expert_matmul" in device_for(device).kernels.by_op


def separate_experts(model: nn.Module, blocks: dict[str, StockExperts]) -> None:
    for path, stock in blocks.items():
        model.set_submodule(path, SeparateExperts(stock, stock.layers(model.get_submodule(path))))


def pack_experts(model: nn.Module) -> None:
    for path in [path for path, module in model.named_modules() if isinstance(module, SeparateExperts)]:
        model.set_submodule(path, cast(SeparateExperts, model.get_submodule(path)).packed())


def _routed(
    each: Callable[[Tensor, Tensor], Tensor], experts: int, top_k: int | None, x: Tensor, *routing: Tensor
) -> Tensor:
    """What the stock block returns. `each` takes `[T, 1 or k, K]` and the chosen experts, and gives `[T, k, N]`."""
    if top_k is None:
        chosen, shares = routing
        return (each(x[:, None], chosen).float() * shares[..., None]).sum(1).to(x.dtype)
    # Every expert gets every token times its share. That is zero where it was not chosen, and so is its result.
    rows = x.unflatten(0, (experts, -1)).transpose(0, 1)
    chosen = rows.abs().amax(-1).topk(top_k).indices
    places = chosen[..., None].expand(-1, -1, x.shape[-1])
    return torch.zeros_like(rows).scatter(1, places, each(rows.gather(1, places), chosen)).transpose(0, 1).flatten(0, 1)


def _one_by_one(expert: Callable[[int, Tensor], Tensor], x: Tensor, chosen: Tensor) -> Tensor:
    """Waits for the device once, to learn how many rows each expert has."""
    picks, pairs = chosen.flatten().sort(stable=True)
    rows, own_rows = x.flatten(0, 1), pairs // (chosen.shape[1] // x.shape[1])
    groups = enumerate(own_rows.split(picks.bincount().tolist()))
    results = torch.cat([expert(index, rows[own]).to(x.device) for index, own in groups if len(own)])
    return results[pairs.argsort()].unflatten(0, chosen.shape)


def _packed_layers(separate: SeparateExperts) -> list[list[AwqLinear]]:
    return cast(list[list[AwqLinear]], separate.layers)


def _kind(layer: AwqLinear) -> tuple[object, ...]:
    return layer.geometry, layer.scales.dtype, layer.stored_as, layer.words.device


def _can_join(gate: AwqLinear, up: AwqLinear) -> bool:
    if _kind(gate) != _kind(up) or (gate.bias is None) != (up.bias is None):
        return False
    return gate.order is up.order if gate.order is None or up.order is None else torch.equal(gate.order, up.order)


def _stacked(weights: Iterable[QuantizedWeight], layout: Layout) -> Packed:
    return Packed(*map(torch.stack, zip(*map(layout.pack, weights), strict=True)))


def _stacked_or_none(tensors: Sequence[Tensor | None], neutral: Tensor) -> Tensor | None:
    if all(tensor is None for tensor in tensors):
        return None
    return torch.stack([neutral if tensor is None else tensor for tensor in tensors])
