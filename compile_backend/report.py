"""What runs where, and why."""

from collections import Counter
from typing import Any

from transformers import PreTrainedModel

from accelerate_awq.custom_ops.cpu.thread_count import describe_threads
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.weights.screen import BITS
from accelerate_awq.engine import EngineReport, EngineStats, FusedForward, Session, describe_thread_pool
from accelerate_awq.generation.generate import Generate, warm_up
from accelerate_awq.generation.stats import CallStats
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.heads import is_for_forward_only
from accelerate_awq.model_patches.images.float32 import is_emulated
from accelerate_awq.model_patches.layers.experts import AwqExperts, SeparateExperts
from accelerate_awq.model_patches.layers.linear import awq_layers, dense_layers
from accelerate_awq.model_patches.loading.mtp_tensors import MtpTensors
from accelerate_awq.model_patches.loading.plan import listed
from accelerate_awq.model_patches.loading.quantizer import Quantizer
from accelerate_awq.model_patches.loading.stored import StoredLinear
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE
from accelerate_awq.model_patches.parallel.ranks import is_tensor_parallel


def describe(model: PreTrainedModel) -> str:
    device = device_for(model.device)
    rows = [
        ("model", f"{type(model).__name__}, {str(model.dtype).removeprefix('torch.')}"),
        ("device", f"{model.device} ({device.name})"),
        *_weights(model),
        *_shards(model),
        ("kernels", device.kernels.description),
    ]
    tuning_log = device.kernels.tuning_log
    fallbacks = fallback_log.reasons(tuning_log, hf_compat)
    if not device.kernels.by_op and not fallback_log.reasons(tuning_log):
        fallbacks.append(f"every op runs as {device.kernels.description}")
    generate = Generate.of(model)
    if is_for_forward_only(model):
        rows.append(("forward", _forward(FusedForward.of(model))))
        fallbacks += fallback_log.reasons(model.base_model)
    elif generate is None:
        rows.append(("decode step", "eager: accelerate_awq(model) has not been called"))
    else:
        rows += _generation(generate, fallbacks)
    if model.device.type == "cpu":
        rows.append(("threads", describe_threads()))
    rows += [("tuned", f"{call}: {choice}") for call, choice in tuning_log.choices.items() if choice != "default"]
    rows += [("fallback", reason) for reason in fallbacks] or [("fallbacks", "none")]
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
    if wide := [path for path, layer in awq_layers(model).items() if layer.geometry.bits == 8]:
        rows.append(("8 bits", f"{listed(wide)}, each as two halves of 4 bits"))
    rows += quantizer.notes if isinstance(quantizer, Quantizer) else ()
    return [("weights", packed), *rows, ("unquantised", listed(list(dense_layers(model))) or "no linear layer")]


def _shards(model: Any) -> list[tuple[str, str]]:
    if not is_tensor_parallel(model):
        return []
    shards = model.shards
    split = f"rank {shards.rank} of {shards.world}; {len(shards.inputs)} blocks are split, each with one all-reduce"
    whole = [("replicated", f"{listed(paths)}, because {why}") for why, paths in shards.replicated.items()]
    return [("parallel", split), *whole]


def _forward(fused: FusedForward | None) -> str:
    if fused is None or fused.config.mode == "eager":
        return "eager"
    return f"one fused graph where gradients are off; {fused.num_graphs} compiled so far"


def _generation(generate: Generate, fallbacks: list[str]) -> list[tuple[str, str]]:
    config = generate.engines.config
    eager_reason = warm_up(generate.model)
    last = generate.last_request
    rows = [("mode", config.mode)]
    if generate.foreign_layers is not None:
        fallbacks.append(generate.foreign_layers)
    fallbacks += fallback_log.reasons(generate, MtpTensors.of(generate.model))
    kernels = device_for(generate.model.device).kernels
    if config.int8_activations and kernels.int8_layout:
        rows.append(("activations", f"8 bits in 4-bit layers, {kernels.where_int8()}"))
    elif config.int8_activations:
        fallbacks.append('activations="int8" has no effect, because these kernels have no such mode')
    if eager_reason is None:
        with generate.engines.session() as session:
            report = session.engine.report()
            rows += _step(report, fallbacks)
            rows += _thread_pool(report, generate.model)
            rows += _adapters(session)
            rows.append(("output head", _head(report, generate.model)))
            rows += _kv_cache(report)
            rows.append(("prefix cache", _prefix_cache(report, session.engine.stats())))
            rows += _images(report, generate.model)
            rows.append(("speculation", _speculation(report, session.engine.stats(), last)))
    else:
        rows.append(("decode step", "eager"))
        fallbacks.append(f"the decode step is eager, because {eager_reason}")
        if config.kv_cache_dtype is not None:
            fallbacks.append(
                f'kv_cache_dtype="{config.kv_cache_dtype}" has no effect where transformers keeps the cache'
            )
    if last is not None:
        steps = f"{last.compiled} compiled steps, {last.eager.total()} eager, {last.screened} screened"
        loop = "" if last.on_engine else ", in transformers' loop"
        if last.drafts:
            loop += f", where {last.drafts} checked its drafts"
        rows.append(("last request", f"{steps}{loop}; {last.cached} prompt tokens were cached"))
        fallbacks += [f"{n} steps were eager, because {why}" for why, n in last.eager.items() if why != eager_reason]
        if last.eager_prompt not in (None, eager_reason, *last.eager):
            fallbacks.append(f"the prompt was eager, because {last.eager_prompt}")
    return rows


def _step(report: EngineReport, fallbacks: list[str]) -> list[tuple[str, str]]:
    summary = report.summary
    assert summary is not None
    calls = f"{summary.traced_calls} traced calls fused into {summary.fused_calls}"
    graphs = f"{report.num_compiled} compiled"
    if report.num_loaded:
        graphs += f", {report.num_loaded} of them by an earlier process"
    if report.num_captured is not None:
        graphs += f", {report.num_captured} recorded"
    rows = [
        ("decode step", f"one graph, {summary.runner}; {calls}"),
        ("prompts", "in the same graph" if report.own_attention_reason is None else "in a graph of their own"),
        ("fusions", _counts(summary.ops) or "none"),
        ("graphs", graphs),
    ]
    if summary.left_to_torch:
        rows.append(("torch.matmul", f"for the unquantised layers in {_counts(summary.left_to_torch)}"))
    fallbacks += report.fallbacks
    if report.own_attention_reason is not None:
        problem = "attention is the model's own and reads the whole cache"
        fallbacks.append(f"{problem}, because {report.own_attention_reason}")
    if summary.without_kernel:
        fallbacks.append(f"no kernel here takes {_counts(summary.without_kernel)}: they run as their references")
    return rows


def _adapters(session: Session) -> list[tuple[str, str]]:
    if session.traced_adapters_reason is not None:
        return [("adapters", f"part of the graph, because {session.traced_adapters_reason}")]
    if session.adapters is None:
        return []
    shapes = session.adapters.shapes.values()
    limits = f"{len(shapes)} layers, up to rank {max(shape.rank for shape in shapes)}"
    return [("adapters", f"{listed(session.adapters.names)}: chosen for each row, on {limits}")]


def _thread_pool(report: EngineReport, model: PreTrainedModel) -> list[tuple[str, str]]:
    if model.device.type != "cpu" or report.summary is None:
        return []
    return [("thread pool", describe_thread_pool(device_for(model.device).kernels, report.summary))]


def _head(report: EngineReport, model: PreTrainedModel) -> str:
    if report.no_screen_reason is not None:
        return f"read whole, because {report.no_screen_reason}"
    megabytes = model.get_output_embeddings().weight.numel() * BITS / 8e6
    return f"screened by a {BITS}-bit copy of {megabytes:.0f} MB in greedy and top-k requests; screen=False saves that"


def _speculation(report: EngineReport, stats: EngineStats, last: CallStats | None) -> str:
    if report.no_speculation_reason is not None:
        return f"off, because {report.no_speculation_reason}"
    gain = f", {last.tokens_per_step:.2f} tokens a step in the last request" if last and last.on_engine else ""
    sources = []
    for name in dict.fromkeys([*report.proposers, *stats.acceptance]):
        counts = stats.acceptance.get(name)
        sources.append(name if counts is None else f"{name} ({counts.num_accepted} of {counts.num_drafted} accepted)")
    return f"drafts from {' and '.join(sources)}{gain}; speculate=False turns it off"


def _kv_cache(report: EngineReport) -> list[tuple[str, str]]:
    specs = report.attention_specs
    if not any(spec.bits for spec in specs):
        return []
    own, unrounded = sum(spec.block_bytes for spec in specs), sum(spec.unrounded().block_bytes for spec in specs)
    return [("KV cache", f"int{specs[0].bits}, {own // BLOCK_SIZE} bytes a token, {own / unrounded:.0%} of unrounded")]


def _prefix_cache(report: EngineReport, stats: EngineStats) -> str:
    if report.no_prefix_cache_reason is not None:
        return f"off, because {report.no_prefix_cache_reason}"
    held = f"{stats.cached_tokens} tokens in a cache of {report.cache_bytes / 1e6:.0f} MB"
    bound = f"which keeps at most {report.max_idle_bytes / 1e6:.0f} MB between calls"
    return f"{held}, {bound}; prefix_cache=False turns it off"


def _images(report: EngineReport, model: PreTrainedModel) -> list[tuple[str, str]]:
    images = report.images
    if not images.num_encoded:
        return []
    products = " with products in float32" if is_emulated(model.device, model.dtype) else ""
    cache = f"{images.cache_bytes / 1e6:.0f} MB of at most {images.max_cache_bytes / 1e6:.0f}"
    tower = f"{images.num_encoded} calls of the tower{products}, of which {images.num_cached} are cached in {cache}"
    return [("images", f"in a graph of their own; {tower}")]


def _counts(counter: Counter[str]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in counter.items())
