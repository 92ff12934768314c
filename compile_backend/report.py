"""What runs where, and why."""

from collections import Counter
from typing import Any

from transformers import PreTrainedModel

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.weights.screen import BITS
from accelerate_awq.engine.runner import Runner
from accelerate_awq.engine.session import Session
from accelerate_awq.generation.generate import Generate, warm_up
from accelerate_awq.generation.request import Tally
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.layers.experts import AwqExperts, SeparateExperts
from accelerate_awq.model_patches.layers.linear import awq_layers, dense_layers
from accelerate_awq.model_patches.loading.plan import listed
from accelerate_awq.model_patches.loading.quantizer import Quantizer
from accelerate_awq.model_patches.loading.stored import StoredLinear
from accelerate_awq.model_patches.paged.kv_cache import BLOCK_SIZE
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
    tuning_log = device.kernels.tuning_log
    fallbacks = (
        [] if device.kernels.by_op or tuning_log.fallbacks else [f"every op runs as {device.kernels.description}"]
    )
    if (generate := Generate.of(model)) is None:
        rows.append(("decode step", "eager: accelerate_awq(model) has not been called"))
    else:
        rows += _generation(generate, fallbacks)
    rows += [("tuned", f"{call}: {choice}") for call, choice in tuning_log.choices.items() if choice != "default"]
    rows += [("fallback", reason) for reason in (*tuning_log.fallbacks, *fallbacks)] or [("fallbacks", "none")]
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
    if not is_split(model):
        return []
    shards = model.shards
    split = f"rank {shards.rank} of {shards.world}; {len(shards.inputs)} blocks are split, each with one all-reduce"
    whole = [("replicated", f"{listed(paths)}, because {why}") for why, paths in shards.replicated.items()]
    return [("parallel", split), *whole]


def _generation(generate: Generate, fallbacks: list[str]) -> list[tuple[str, str]]:
    options, obstacle = generate.engines.options, warm_up(generate.model)
    rows = [("mode", options.mode)]
    fallbacks += filter(None, [generate.foreign_layers, generate.last_batch, *hf_compat.moved.values()])
    if options.int8 and device_for(generate.model.device).kernels.int8_layout:
        rows.append(("activations", "8 bits in 4-bit layers, from 8 rows on"))
    elif options.int8:
        fallbacks.append('activations="int8" has no effect, because these kernels have no such mode')
    if obstacle is None:
        with generate.engines.session() as session:
            rows += _step(session.engine.runner, fallbacks)
            rows += [("output head", _head(session)), ("prefix cache", _prefix_cache(session))]
            rows.append(("speculation", _speculation(session, generate.last_request)))
    else:
        rows.append(("decode step", "eager"))
        fallbacks.append(f"the decode step is eager, because {obstacle}")
    if (last := generate.last_request) is not None:
        steps = f"{last.compiled} compiled steps, {last.eager.total()} eager, {last.screened} screened"
        loop = "" if last.on_engine else ", in transformers' loop"
        rows.append(("last request", f"{steps}{loop}; {last.cached} prompt tokens were cached"))
        fallbacks += [f"{n} steps were eager, because {why}" for why, n in last.eager.items() if why != obstacle]
        if last.eager_prompt not in (None, obstacle, *last.eager):
            fallbacks.append(f"the prompt was eager, because {last.eager_prompt}")
    return rows


def _step(runner: Runner, fallbacks: list[str]) -> list[tuple[str, str]]:
    summary = runner.summary
    assert summary is not None
    calls = f"{summary.traced_calls} traced calls fused into {summary.fused_calls}"
    graphs = f"{runner.num_compiled} compiled"
    graphs += f", {runner.num_loaded} of them by an earlier process" * bool(runner.num_loaded)
    rows = [
        ("decode step", f"one graph, {summary.runner}; {calls}"),
        ("prompts", "in the same graph" if runner.own_attention is None else "in a graph of their own"),
        ("fusions", _counts(summary.ops) or "none"),
        ("graphs", graphs if runner.replays is None else f"{graphs}, {len(runner.replays)} recorded"),
    ]
    if summary.left_to_torch:
        rows.append(("torch.matmul", f"for the unquantised layers in {_counts(summary.left_to_torch)}"))
    fallbacks += runner.fallbacks
    if runner.own_attention:
        fallbacks.append(f"attention is the model's own and reads the whole cache, because {runner.own_attention}")
    if summary.without_kernel:
        fallbacks.append(f"no kernel here takes {_counts(summary.without_kernel)}: they run as their references")
    return rows


def _head(session: Session) -> str:
    if obstacle := session.screen_obstacle:
        return f"read whole, because {obstacle}"
    megabytes = session.model.get_output_embeddings().weight.numel() * BITS / 8e6
    return f"screened by a {BITS}-bit copy of {megabytes:.0f} MB in greedy and top-k requests; screen=False saves that"


def _speculation(session: Session, last: Tally | None) -> str:
    if obstacle := session.speculation_obstacle:
        return f"off, because {obstacle}"
    gain = f", {last.tokens_per_step:.2f} tokens a step in the last request" if last and last.on_engine else ""
    return f"drafts from a request's own text{gain}; speculate=False turns it off"


def _prefix_cache(session: Session) -> str:
    if obstacle := session.prefix_obstacle:
        return f"off, because {obstacle}"
    blocks, limits = session.engine.blocks, session.engine.limits
    now, most = (f"{count * blocks.cache.block_bytes / 1e6:.0f} MB" for count in (blocks.num_blocks, limits.max_idle()))
    held = f"{blocks.num_cached * BLOCK_SIZE} tokens in a cache of {now}"
    return f"{held}, which keeps at most {most} between calls; prefix_cache=False turns it off"


def _counts(counter: Counter[str]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in counter.items())
