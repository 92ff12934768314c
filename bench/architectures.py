"""Round a tiny random model of every causal-LM architecture in transformers, and compare it with its twin.

usage: python bench/architectures.py RESULTS.jsonl [NAME ...]

Without names it goes on where RESULTS.jsonl ends. It fails if any architecture crashed or was wrong.

  compiled  generate and generate_batch took the compiled step, and the server takes the model
  served    generate_batch and the server take it on the engine, but some steps were eager
  eager     it runs on our kernels, in transformers' own loop
  no twin   stock transformers could not build or run the tiny model
"""

import argparse
import gc
import json
import sys
from collections import Counter
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import torch
    from transformers.utils import logging

    from support.architectures import ARCHITECTURES, judge

    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"transformers has no causal LM called {min(unknown)}")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    kinds = {}
    with options.results.open("a+") as results:

        def note(name: str, kind: str, why: str) -> None:
            kinds[name] = kind
            print(json.dumps({"name": name, "kind": kind, "why": why}), file=results, flush=True)

        results.seek(0)
        kinds |= {row["name"]: row["kind"] for row in map(json.loads, results)}
        for name in options.names or [name for name in ARCHITECTURES if name not in kinds]:
            note(name, "crashed", "the process ended")  # the last line for a name counts
            note(name, *(verdict := judge(name)))
            print(f"{name:<28}{verdict.kind:<10}{verdict.why}", flush=True)
            torch.compiler.reset()
            gc.collect()
    print(", ".join(f"{count} {kind}" for kind, count in Counter(kinds.values()).most_common()))
    return int(not {"wrong", "crashed"}.isdisjoint(kinds.values()))


if __name__ == "__main__":
    sys.exit(main())
