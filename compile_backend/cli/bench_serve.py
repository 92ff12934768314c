"""`accelerate-awq bench-serve`."""

import json
import random
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import typer

from accelerate_awq.cli.options import numbers

_TIMES = {"first_token_ms": "TTFT", "per_token_ms": "TPOT", "latency_ms": "latency"}


def bench_serve(
    url: Annotated[str, typer.Argument(metavar="URL", help="Of any OpenAI-compatible server.")],
    concurrency: Annotated[str, typer.Option(help="Requests at a time, with commas.")] = "1,4,32",
    requests: Annotated[
        int | None, typer.Option(min=1, help="For each concurrency.", show_default="4 for each client")
    ] = None,
    dataset: Annotated[
        Path | None, typer.Option(help="A file in ShareGPT's format.", show_default="random words")
    ] = None,
    prefill: Annotated[int, typer.Option(min=1, help="Words in a prompt, without a dataset.")] = 64,
    decode: Annotated[int, typer.Option(min=1, help="Tokens in an answer, without a dataset.")] = 128,
    ignore_eos: Annotated[bool, typer.Option(help="Ask for answers of full length. Not every server can.")] = True,
    model: Annotated[str | None, typer.Option(help="Its name at the server.", show_default="the first")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="ACCELERATE_AWQ_API_KEY", help="The server's.")] = None,
    seed: Annotated[int, typer.Option(help="For the prompts. With the same again, a server may have them cached.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure a server: time to first token (TTFT), time per output token (TPOT), latency and throughput."""
    from accelerate_awq.benchmark import workloads
    from accelerate_awq.benchmark.client import Client

    levels, luck = numbers("--concurrency", concurrency), random.Random(seed)
    stored = [] if dataset is None else workloads.sharegpt(dataset)
    luck.shuffle(stored)
    supply, client, rows = cycle(stored), Client(url, api_key, model, ignore_eos), []
    client.measure(workloads.synthetic(1, 4, 2, luck), 1)  # a server that starts lazily does so now
    for level in levels:
        count = requests or 4 * level
        prompts = list(islice(supply, count)) or workloads.synthetic(count, prefill, decode, luck)
        rows.append(row := client.measure(prompts, level))
        for reason, times in row["errors"].items():
            print(f"Warning: {times} requests failed at concurrency {level}: {reason}", file=sys.stderr)
        if row["tokens"] != row["tokens_asked"]:
            counts = f"{row['tokens']} tokens came at concurrency {level}, and {row['tokens_asked']} were asked for"
            print(f"Warning: {counts}. Compare only runs that have the same number.", file=sys.stderr)
        if not as_json:
            _print(row, with_header=len(rows) == 1)
    if as_json:
        print(json.dumps({"model": client.model, "rows": rows}, indent=1))


def _print(row: dict[str, Any], with_header: bool) -> None:
    cells = {"clients": str(row["concurrency"]), "tokens/s": f"{row['tokens_per_s']:.1f}"}
    cells["requests/s"] = f"{row['requests_per_s']:.2f}"
    for key, label in _TIMES.items():
        for name, value in row[key].items():
            cells[f"{label} ms" if name == "mean" else f"{label} {name.upper()}"] = (
                "-" if value is None else f"{value:.1f}"
            )
    if with_header:
        print("  ".join(name.rjust(8) for name in cells))
    print("  ".join(cell.rjust(max(len(name), 8)) for name, cell in cells.items()), flush=True)
