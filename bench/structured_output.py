"""Measure what a JSON schema costs: the server's decoding rate under one, beside its rate without, in turns.

A ratio is the constrained rate over the unconstrained one: the median of the rounds' ratios, with their range.
"""

import argparse
import random
import sys
from contextlib import ExitStack
from pathlib import Path

from race import report
from race_servers import start

from accelerate_awq.benchmark.client import Client
from accelerate_awq.benchmark.workloads import synthetic
from accelerate_awq.custom_ops.runtime.chips import processor_name

FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "role": {"enum": ["author", "editor", "reader"]},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 200}  # so that no answer ends early


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a 4-bit checkpoint")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4, 32])
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--speculate", action="store_true", help="leave speculation on, for both sides")
    args, luck = parser.parse_args(), random.Random(0)
    with ExitStack() as stack:
        serve = (sys.executable, "-m", "accelerate_awq", "serve", args.model, "--device", "cpu")
        url = start(stack, *serve, "--speculate" if args.speculate else "--no-speculate").url
        fields = {"temperature": args.temperature}
        wanted = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}}
        clients = {
            "schema": Client(url, None, None, False, fields | wanted),
            "free": Client(url, None, None, True, fields),
        }
        print(f"{Path(args.model).name} on {processor_name()}")
        for client in clients.values():
            client.measure(synthetic(1, 32, 8, luck), 1)
        for level in args.concurrency:
            rates: dict[str, list[float]] = {name: [] for name in clients}
            for _ in range(args.rounds):
                for name, client in clients.items():
                    found = client.measure(synthetic(level, 32, args.decode, luck), level)
                    if found["errors"] or found["tokens"] != found["tokens_asked"]:
                        raise RuntimeError(f"{name} failed: {found}")
                    rates[name].append(1000 * level / found["per_token_ms"]["mean"])
            report(f"{level} at once", rates, ["schema"])


if __name__ == "__main__":
    main()
