"""The `accelerate-awq` command."""

import sys
import warnings

import torch
import typer

from accelerate_awq.cli.bench import bench
from accelerate_awq.cli.bench_serve import bench_serve
from accelerate_awq.cli.chat import chat
from accelerate_awq.cli.convert import convert
from accelerate_awq.cli.doctor import doctor
from accelerate_awq.cli.evaluate import evaluate
from accelerate_awq.cli.explain import explain
from accelerate_awq.cli.generate import generate
from accelerate_awq.cli.quantize import quantize
from accelerate_awq.cli.serve import serve

app = typer.Typer(
    help="Fast 4-bit AWQ inference inside transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, serve, quantize, evaluate, convert, explain, bench, bench_serve, doctor):
    app.command()(command)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="accelerate-awq")
    except (ValueError, OSError, ImportError, torch.OutOfMemoryError) as error:  # what bad input raises
        sys.exit(f"Error: {str(error).strip()}")
