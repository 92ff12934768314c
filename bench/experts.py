"""A mixture of experts over dense layers with as many active weights, in alternating rounds.

Both have two layers of Qwen3-30B-A3B's width, and a small vocabulary, so that the head hides nothing.
"""

import argparse
import tempfile
from pathlib import Path

from contender import rate
from race import report
from transformers import AutoConfig, PreTrainedConfig

from accelerate_awq import load
from accelerate_awq.benchmark.shapes import shape_config, write_checkpoint

SCENARIOS = {"prefill": {"prompt": 512, "new": 1}, "decode": {"prompt": 17, "new": 128}}
_SHARED = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "dtype", "eos_token_id")


def configs() -> dict[str, PreTrainedConfig]:
    mixture = shape_config("qwen3-30b-a3b")
    small = {"num_hidden_layers": 2, "vocab_size": 1024}
    mixture.update(small)
    active = mixture.num_experts_per_tok * mixture.moe_intermediate_size
    shared = {name: getattr(mixture, name) for name in _SHARED}
    return {"mixture": mixture, "dense": AutoConfig.for_model("qwen3", intermediate_size=active, **shared, **small)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        models = {}
        for name, config in configs().items():
            folder = Path(scratch, name)
            folder.mkdir()
            write_checkpoint(config, folder)
            models[name] = load(folder, speculate=False, prefix_cache=False)
        for label, scenario in SCENARIOS.items():
            _, *rounds = (
                {name: rate(model, {}, batch=1, **scenario) for name, model in models.items()}
                for _ in range(1 + args.rounds)
            )
            report(label, {name: [found[name] for found in rounds] for name in models}, ["mixture"])


if __name__ == "__main__":
    main()
