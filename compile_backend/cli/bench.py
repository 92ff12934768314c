"""`accelerate-awq bench`."""

import json
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from accelerate_awq.cli.model_options import ModelOptions, with_model_options
from accelerate_awq.cli.options import numbers

_HEADER = ("batch", "prefill", "decode", "prefill tok/s", "decode tok/s", "peak GB", "bandwidth")


# The answer to a random prompt soon loops, which would flatter speculation.
@with_model_options(speculate=False)
def bench(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="A checkpoint's folder or hub name.")] = None,
    shape: Annotated[str | None, typer.Option(help="Random weights instead, in a shape such as qwen2.5-0.5b.")] = None,
    batch: Annotated[str, typer.Option(help="Batch sizes, with commas.")] = "1",
    prefill: Annotated[str, typer.Option(help="Prompt lengths, with commas.")] = "32,128,512",
    decode: Annotated[int, typer.Option(min=1, help="Tokens to decode after each prompt.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="Runs of which the median counts.")] = 3,
    baseline: Annotated[bool, typer.Option(help="Also measure the model unquantised, where it fits.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw a chart, as .png, .svg or .pdf.")] = None,
    *,
    loading: ModelOptions,
) -> None:
    """Measure prefill and decode rates, peak memory and start-up time."""
    from accelerate_awq.benchmark.shapes import shape_config, write_checkpoint
    from accelerate_awq.benchmark.table import measure
    from accelerate_awq.custom_ops.runtime.notices import long_step

    if (model is None) == (shape is None):
        raise ValueError("Name either a MODEL or a --shape.")
    cases = [(rows, length, decode) for rows in numbers("--batch", batch) for length in numbers("--prefill", prefill)]
    if plot is not None:
        _check_plot(plot)
    with tempfile.TemporaryDirectory() as folder:
        if shape is not None:
            with long_step("Writing random weights"):
                write_checkpoint(shape_config(shape), Path(folder))
        opening = partial(loading.load, model or folder)
        report = {"model": model or shape} | measure(opening, cases, rounds, baseline)
    print(json.dumps(report, indent=1) if as_json else _as_text(report))
    if plot is not None:
        from accelerate_awq.benchmark.chart import draw_table

        draw_table(report, plot)


def _check_plot(file: Path) -> None:
    if file.suffix not in (".png", ".svg", ".pdf") or not file.parent.is_dir():
        raise ValueError(f"--plot is {file}. Name a .png, .svg or .pdf file in a folder that exists.")
    if find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib. Install it, or this package's `bench` extra.")


def _as_text(report: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        peak = "?" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e9:.2f}"
        return [f"{row['prefill_tokens_per_s']:.1f}", f"{row['decode_tokens_per_s']:.1f}", peak]

    has_baseline = "unquantised" in report["rows"][0]
    table = [[*_HEADER, *("unquantised: prefill", "decode", "peak GB") * has_baseline]]
    for row in report["rows"]:
        sizes = [str(row[name]) for name in ("batch", "prefill_length", "decode_length")]
        stock = cells(row["unquantised"]) if has_baseline else []
        table.append([*sizes, *cells(row), f"{row['bandwidth_share']:.0%}", *stock])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        [
            f"model        {report['model']}, {report['dtype']}",
            f"device       {report['device']}; reads {report['bandwidth_gb_per_s']:.0f} GB/s",
            f"kernels      {report['kernels']}",
            f"start-up     {report['load_s']:.1f} s to load, {report['first_answer_s']:.1f} s to the first answer",
            f"unquantised  {report['unquantised']}\n",
            *("  ".join(map(str.rjust, row, widths)) for row in table),
        ]
    )
