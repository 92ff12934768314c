"""Fused graphs that are called directly, kept on disk as Python source so that a later process traces nothing."""

import hashlib
import json
import pkgutil
from collections import Counter
from typing import Any

from torch import fx

from accelerate_awq.compiler.backend import Compiled, Summary
from accelerate_awq.compiler.graph import Graph
from accelerate_awq.compiler.passes.head import HeadSpec
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.runtime.disk_cache import read_entry, write_entry

Json = dict[str, Any]

_MAX_GRAPHS = 4  # under one key, for different sizes


def save_graph(key: str, graph: Graph, whole: fx.Graph) -> None:
    """Does nothing if the graph's source refers to something that another process could not find."""
    code, known = whole.python_code("self"), torch_compat.graph_globals()
    names = {name: _importable(item) for name, item in code.globals.items() if known.get(name) is not item}
    if None in names.values() or any(node.op in ("get_attr", "call_module") for node in whole.nodes):
        return
    entry: Json = {"source": code.src, "names": names, "summary": vars(graph.compiled.summary)}
    entry |= {"inputs": graph.inputs, "arguments": graph.compiled.arguments, "head": graph.compiled.head}
    entry |= {"varying": graph.varying, "guards": graph.guards}
    write_entries(
        key, [entry, *(other for other in read_entries(key) if other["guards"] != graph.guards)][:_MAX_GRAPHS]
    )


def load_graphs(key: str) -> list[Graph]:
    def graph(entry: Json) -> Graph:
        scope = torch_compat.graph_globals() | {name: pkgutil.resolve_name(to) for name, to in entry["names"].items()}
        exec(entry["source"], scope)
        run = scope.pop("forward").__get__(key)
        fields: Json = {name: Counter(x) if isinstance(x, dict) else x for name, x in entry["summary"].items()}
        head = None if entry["head"] is None else HeadSpec(*entry["head"])
        compiled = Compiled(run, run, Summary(**fields), head, arguments=entry["arguments"])
        return Graph(compiled, entry["inputs"], entry["varying"], entry["guards"])

    return list(map(graph, read_entries(key)))


def _importable(item: object) -> str | None:
    name = f"{getattr(item, '__module__', None)}:{getattr(item, '__qualname__', None)}"
    try:
        return name if pkgutil.resolve_name(name) is item else None
    except (ImportError, AttributeError, ValueError):
        return None


def read_entries(key: str) -> list[Json]:
    content = read_entry(f"graphs/{key}") or b""
    return json.loads(content[32:]) if hashlib.sha256(content[32:]).digest() == content[:32] else []


def write_entries(key: str, entries: list[Json]) -> None:
    content = json.dumps(entries).encode()
    write_entry(f"graphs/{key}", hashlib.sha256(content).digest() + content)
