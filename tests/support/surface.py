"""What programs can rely on, as data. As a program it prints that as JSON, to be kept when a release is made."""

import inspect
import json
from importlib import import_module, metadata

import torch
import typer

import accelerate_awq
from accelerate_awq.cli import app
from accelerate_awq.custom_ops import ops
from support.models import tiny

CALLABLES = {
    "accelerate_awq": accelerate_awq.__all__,
    "accelerate_awq.backend": ["backend"],
    "accelerate_awq.custom_ops.devices": [
        *("Device", "Kernel", "Kernels", "device_for", "register_device", "unregister_device")
    ],
    "accelerate_awq.custom_ops.layouts": ["Layout.pack", "Layout.unpack", "Packed"],
    "accelerate_awq.custom_ops.packing": ["QuantizedWeight"],
    "accelerate_awq.custom_ops.reference": [function.__name__ for function in ops.REFERENCES.values()],
}


def plain(value):
    value = getattr(value, "value", value)
    return repr(value) if isinstance(value, bool | int | float | str | None) else "an object"


def parameters(function):
    return [
        f"{item.name} ({item.kind.description})" + ("" if item.default is item.empty else f" = {plain(item.default)}")
        for item in inspect.signature(function).parameters.values()
    ]


def callables():
    found = {"model.generate_batch": parameters(accelerate_awq.accelerate_awq(tiny("llama")).generate_batch)}
    for module, names in CALLABLES.items():
        for name in names:
            item = import_module(module)
            for part in name.split("."):
                item = getattr(item, part)
            found[f"{module}.{name}"] = parameters(item)
    return found


def commands():
    def describe(item):
        spelling = "/".join(item.opts + item.secondary_opts) + (f" (${item.envvar})" if item.envvar else "")
        return spelling + ("" if item.required else f" = {plain(item.default)}")

    return {name: list(map(describe, command.params)) for name, command in typer.main.get_command(app).commands.items()}


def server():
    from accelerate_awq.serving.app import create_app
    from accelerate_awq.serving.protocol import Chat, Completion

    routes = create_app(None, None, None).routes
    return {
        "routes": [f"{method} {route.path}" for route in routes for method in route.methods],
        **{kind.__name__: list(kind.model_fields) for kind in (Chat, Completion)},
    }


def surface():
    entries = metadata.distribution("accelerate-awq").entry_points
    names = (function.__name__ for function in ops.REFERENCES.values())
    return {
        "callables": callables(),
        "commands": commands(),
        "server": server(),
        "ops": {name: [str(getattr(torch.ops.accelerate_awq, name).default._schema)] for name in names},
        "entry points": {"all": sorted(f"{entry.group}: {entry.name}" for entry in entries)},
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
