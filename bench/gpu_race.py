"""One race of on_gpu.py: ours beside transformers, or with a setting beside without, in alternating runs.

The weights are random, in a model's shape.

usage: python gpu_race.py RACE ROWS_FILE SCRATCH_FOLDER [--rehearse]
"""

import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PEERS = {"compiled": "16-bit, compiled", "tinygemm": "tinygemm int4, compiled"}
SETTINGS = {
    "ours-int8": 'activations="int8"',
    "ours-kv-int4": 'kv_cache_dtype="int4"',
    "ours-kv-int8": 'kv_cache_dtype="int8"',
}
SHAPES = {"0.5b": "qwen2.5-0.5b", "7b": "qwen2.5-7b", "experts": "qwen3-30b-a3b"}
EXPERT_LAYERS = 8  # of the 48, so that the 16-bit peer fits in 24 GB
ROUNDS = 5
WARM_UPS = 3  # in which graphs are compiled, recorded and checked
REHEARSED_SIZES = {"batch": 20, "prompt": 64, "new": 16}  # at most
SPARE_BYTES = 4 << 30  # for a process's context, cache and activations

Scenario = dict[str, Any]


@dataclass(frozen=True)
class Heat:
    """Cases for which a peer compiles one graph."""

    peer: str  # of `PEERS` or `SETTINGS`
    cases: dict[str, Scenario]


def decoding(batch: int) -> dict[str, Scenario]:
    greedy = {"batch": batch, "prompt": 4, "new": 128}
    return {f"batch {batch}": greedy, f"batch {batch}, sampled": greedy | {"sampled": True}}


def prompts(*lengths: int) -> dict[str, Scenario]:
    return {f"{length} tokens": {"batch": 1, "prompt": length, "new": 1} for length in lengths}


def heats_of(race: str) -> list[Heat]:
    if race == "experts":
        return [Heat("compiled", cases) for cases in (decoding(1), decoding(64), prompts(2048))]
    if race.endswith("-int8"):
        batches = {f"batch {batch}": {"batch": batch, "prompt": 4, "new": 128} for batch in (64, 256)}
        return [Heat("ours-int8", prompts(512, 4096) | batches)]
    if race.endswith("-kv"):
        long_texts = {
            "after 16384 tokens": {"batch": 1, "prompt": 16384, "new": 128},
            "16 after 2048 tokens": {"batch": 16, "prompt": 2048, "new": 128},
        }
        return [Heat(setting, long_texts) for setting in ("ours-kv-int4", "ours-kv-int8")]
    if race.endswith("-more"):
        long_text = {"after 8192 tokens": {"batch": 1, "prompt": 8192, "new": 128}}
        return [Heat("compiled", cases) for cases in (decoding(64), long_text, prompts(128, 512, 4096))]
    return [Heat(peer, decoding(1)) for peer in PEERS]


def shortened(heat: Heat) -> Heat:
    def cut(scenario: Scenario) -> Scenario:
        return scenario | {name: min(scenario[name], most) for name, most in REHEARSED_SIZES.items()}

    return Heat(heat.peer, {case: cut(scenario) for case, scenario in heat.cases.items()})


def config_of(size: str, rehearses: bool) -> Any:
    from accelerate_awq.benchmark.shapes import shape_config

    config = shape_config(SHAPES[size])
    if size == "experts":
        config.num_hidden_layers = EXPERT_LAYERS
    if rehearses:
        tiny = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
        config.update(tiny | {"vocab_size": 1024, "num_hidden_layers": 1, "layer_types": ["full_attention"]})
    return config


def checkpoint_of(size: str, scratch: Path, rehearses: bool) -> Path:
    """Written once for all races. Its config comes last."""
    from accelerate_awq.benchmark.shapes import write_checkpoint

    if not ((folder := scratch / size) / "config.json").exists():
        folder.mkdir(exist_ok=True)
        write_checkpoint(config_of(size, rehearses), folder)
    return folder


def peers_at_once(config: Any) -> int:
    """As many as the card has room for beside ours, and the host has cores for."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        peer_bytes = 2 * AutoModelForCausalLM.from_config(config).num_parameters() + SPARE_BYTES
    room = torch.cuda.get_device_properties().total_memory - peer_bytes // 2
    return max(1, min(room // peer_bytes, (os.cpu_count() or 1) // 2))


def warm_up(contender: Any, heats: list[Heat]) -> None:
    for scenario in (scenario for heat in heats for scenario in heat.cases.values()):
        for _ in range(WARM_UPS):
            contender.rate(scenario)


def measure(ours: Any | None, peer: Any | None, scenario: Scenario) -> dict[str, Any]:
    """None is a side that has stopped."""
    rates: dict[str, list[float]] = {"ours": [], "theirs": []}
    for _ in range(ROUNDS):
        rates["ours"] += [] if ours is None else [ours.rate(scenario)]
        rates["theirs"] += [] if peer is None else [peer.rate(scenario)]
    return rates | {"our run": None if ours is None else ours.notes, "their run": None if peer is None else peer.notes}


def names_of(row: dict[str, Any]) -> tuple[str, str]:
    """Of its two sides. A setting is on "our" side, and the default on "theirs"."""
    if row["peer"] in SETTINGS:
        return f"accelerate_awq, {SETTINGS[row['peer']]}", "accelerate_awq"
    return "accelerate_awq", PEERS[row["peer"]]


def describe(row: dict[str, Any]) -> str:
    def side(rates: list[float], notes: dict[str, Any]) -> str:
        return f"{statistics.median(rates):.0f} tokens/s {'with' if notes['replays'] else 'without'} graphs"

    line = f"  {row['case']:<22}"
    if not row["ours"]:
        return f"{line}{SETTINGS[row['peer']]}: stopped"
    if row["peer"] in SETTINGS:
        line += f"{SETTINGS[row['peer']]}: {side(row['ours'], row['our run'])}; the default: "
    else:
        line += f"{side(row['ours'], row['our run'])}; {PEERS[row['peer']]}: "
    if ratios := sorted(ours / theirs for ours, theirs in zip(row["ours"], row["theirs"], strict=False)):
        ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        line += f"{side(row['theirs'], row['their run'])}; ratio {ratio}"
    else:
        line += "stopped"
    if row["our run"].get("activations"):
        line += f"\n    activations: {row['our run']['activations']}"
    return line + "".join(f"\n    fallback: {reason}" for reason in row["our run"]["fallbacks"])


def main(race: str, rows: Path, scratch: Path, rehearses: bool) -> int:
    """Ours stays loaded. Peers that fit beside it compile while it does, and none compiles while any is timed."""
    from peers import Transformers

    size, device = race.partition("-")[0], "cpu" if rehearses else "cuda"
    config = config_of(size, rehearses)
    heats = [shortened(heats_of(race)[0])] if rehearses else heats_of(race)
    (shape_only := scratch / f"{size}-shape").mkdir(exist_ok=True)
    marked = config.to_dict() | {"quantization_config": {"quant_method": "awq"}}
    (shape_only / "config.json").write_text(json.dumps(marked))

    ours, at_once, has_failed = None, 1 if rehearses else peers_at_once(config), False
    for first in range(0, len(heats), at_once):
        wave = heats[first : first + at_once]
        folders = [checkpoint_of(size, scratch, rehearses) if heat.peer in SETTINGS else shape_only for heat in wave]
        peers = [Transformers(heat.peer, folder, device=device) for heat, folder in zip(wave, folders, strict=True)]
        with ThreadPoolExecutor(len(wave)) as pool:
            warming = [pool.submit(warm_up, peer, [heat]) for peer, heat in zip(peers, wave, strict=True)]
            ours = ours or Transformers("ours", checkpoint_of(size, scratch, rehearses), device=device)
            warm_up(ours, wave)
        for heat, peer, warmed in zip(wave, peers, warming, strict=True):
            has_stopped = warmed.exception() is not None  # as when it does not fit; the log says why
            has_failed |= has_stopped
            for case, scenario in heat.cases.items():
                phase = "prefill" if scenario["new"] == 1 else "decode"
                row = {"shape": size, "phase": phase, "case": case, "peer": heat.peer}
                other = None if has_stopped else peer
                row |= measure(other, ours, scenario) if heat.peer in SETTINGS else measure(ours, other, scenario)
                with rows.open("a") as file:
                    print(json.dumps(row), file=file)
            peer.close()
    ours.close()
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), "--rehearse" in sys.argv))
