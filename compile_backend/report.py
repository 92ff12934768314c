"""What runs where, and why."""

from collections import Counter
from typing import Any

from transformers import PreTrainedModel

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.screen import BITS
from accelerate_awq.decoding.engine import Engine, warm_up
from accelerate_awq.decoding.programs import DRAFT, PROMPT, PROMPT_BUCKETS
from accelerate_awq.decoding.step import CompiledStep
from accelerate_awq.model_patches.experts import AwqExperts, SeparateExperts
from accelerate_awq.model_patches.linear import awq_layers, dense_layers
from accelerate_awq.model_patches.loading.plan import listed
from accelerate_awq.model_patches.loading.quantizer import Quantizer
from accelerate_awq.model_patches.loading.stored import StoredLinear
from accelerate_awq.model_patches.parallel.ranks import is_split


def describe(model: PreTrainedModel) -> str:
    device = device_for(model.device)
    rows = [
        ("model", f"{type(model).__name__}, {str(model.dtype).removeprefix('torch.')}"),
        ("device", f"{model.device} ({device.name})"),
        *_weights(model),
        *_shards(model),
        ("kernels", device.kernels.description),
    ]
    journal = device.kernels.journal
    fallbacks = [] if device.kernels.by_op or journal.fallbacks else [f"every op runs as {device.kernels.description}"]
    if (engine := Engine.of(model)) is None:
        rows.append(("decode step", "eager: accelerate_awq(model) has not been called"))
    else:
        rows += _decoding(engine, fallbacks)
    rows += [("tuned", f"{call}: {choice}") for call, choice in journal.choices.items() if choice != "default"]
    rows += [("fallback", reason) for reason in (*journal.fallbacks, *fallbacks)] or [("fallbacks", "none")]
    return "\n".join(f"{label:<13}{text}" for label, text in rows)


def _weights(model: PreTrainedModel) -> list[tuple[str, str]]:
    layers = awq_layers(model).values()
    quantizer = getattr(model, "hf_quantizer", None)
    kinds_of = Counter(map(type, model.modules()))
    notes = {
        AwqExperts: ("experts", "{} blocks in 4 bits, of which only the chosen experts are read"),
        SeparateExperts: ("fallback", "{} blocks of experts run one by one, because they differ or have a device_map"),
        StoredLinear: ("fallback", "{} layers in 4 bits are offloaded, and are repacked in every call"),
    }
    rows = [(label, text.format(kinds_of[kind])) for kind, (label, text) in notes.items() if kinds_of[kind]]
    if not layers and rows:
        return rows
    if not layers:
        return [("weights", "unquantised" if quantizer is None else f"loaded by {type(quantizer).__name__}, not by us")]

    def kinds(values: list[object]) -> str:
        return "/".join(map(str, dict.fromkeys(values)))

    origin = f" from {quantizer.origin}" if isinstance(quantizer, Quantizer) else ""
    packed = (
        f"{len(layers)} layers in 4 bits{origin}, group size {kinds([layer.group_size for layer in layers])}, "
        f"layout {kinds([layer.layout for layer in layers])}, saved as {kinds([x.stored_as.name for x in layers])}"
    )
    rows += [("held-out", quantizer.quality)] if isinstance(quantizer, Quantizer) and quantizer.quality else []
    return [("weights", packed), *rows, ("unquantised", listed(list(dense_layers(model))) or "no linear layer")]


def _shards(model: Any) -> list[tuple[str, str]]:
    if not is_split(model):
        return []
    shards = model.shards
    split = f"rank {shards.rank} of {shards.world}; {len(shards.inputs)} blocks are split, each with one all-reduce"
    whole = [("replicated", f"{listed(paths)}, because {why}") for why, paths in shards.replicated.items()]
    return [("parallel", split), *whole]


def _decoding(engine: Engine, fallbacks: list[str]) -> list[tuple[str, str]]:
    last = engine.last_request
    obstacle = warm_up(engine.model)
    rows = [("mode", engine.mode)]
    fallbacks += filter(None, [engine.foreign_layers, engine.last_batch])
    if engine.int8 and device_for(engine.model.device).kernels.int8_layout:
        rows.append(("activations", "8 bits in 4-bit layers, from 8 rows on"))
    elif engine.int8:
        fallbacks.append('activations="int8" has no effect, because these kernels have no such mode')
    if obstacle is None and (summary := engine.step.summary) is not None:
        calls = f"{summary.traced_calls} traced calls fused into {summary.fused_calls}"
        rows += [
            ("decode step", f"one graph, {summary.runner}; {calls}"),
            ("fusions", _counts(summary.ops) or "none"),
            ("graphs", _graphs(engine.step)),
        ]
        rows.append(("output head", _head(engine, summary.has_open_head)))
        if summary.left_to_torch:
            rows.append(("torch.matmul", f"for the unquantised layers in {_counts(summary.left_to_torch)}"))
        if engine.replays_graphs:
            rows.append(("prompts", f"up to {PROMPT_BUCKETS[-1]} tokens in one graph; {_graphs(engine.prompt_step)}"))
        if engine.draft_step.compilations:
            rows.append(("drafts", f"checked in one graph; {_graphs(engine.draft_step)}"))
        if engine.paged_step.compilations:
            rows.append(("batching", f"one graph over paged attention; {_graphs(engine.paged_step)}"))
        for step in (engine.step, engine.draft_step, engine.prompt_step, engine.paged_step):
            fallbacks += step.ledger.fallbacks
        fallbacks += filter(None, map(engine.failure, (DRAFT, PROMPT)))
        if engine.step.program.own_attention:
            fallbacks.append("attention is the model's own and reads the whole cache, because ours cannot stand for it")
        if summary.without_kernel:
            fallbacks.append(f"no kernel here takes {_counts(summary.without_kernel)}: they run as their references")
    else:
        rows.append(("decode step", "eager"))
        fallbacks.append(f"the decode step is eager, because {obstacle}")
    if last is not None:
        rows.append(
            ("last request", f"{last.compiled} compiled steps, {last.eager.total()} eager, {last.screened} screened")
        )
        fallbacks += [f"{n} steps were eager, because {why}" for why, n in last.eager.items() if why != obstacle]
    return rows


def _head(engine: Engine, is_open: bool) -> str:
    if obstacle := engine.screens.obstacle(engine.model) or (not is_open and "the logits are changed after it"):
        return f"read whole, because {obstacle}"
    megabytes = engine.model.get_output_embeddings().weight.numel() * BITS / 8e6
    return f"screened by a {BITS}-bit copy of {megabytes:.0f} MB in greedy and top-k requests; screen=False saves that"


def _graphs(step: CompiledStep) -> str:
    if step.summary is None or not step.summary.captures_graphs:
        return f"{step.compilations} compiled" + f", {step.loaded} of them by an earlier process" * bool(step.loaded)
    return f"{step.compilations} compiled, {step.ledger.recordings} recorded"


def _counts(counter: Counter[str]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in counter.items())
