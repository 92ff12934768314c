"""The `accelerate-awq` command."""

import sys
import warnings

import typer

from accelerate_awq.cli.bench import bench
from accelerate_awq.cli.doctor import doctor
from accelerate_awq.cli.explain import explain
from accelerate_awq.cli.generate import generate
from accelerate_awq.cli.quantize import quantize

app = typer.Typer(
    help="Fast 4-bit AWQ inference inside transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, quantize, explain, bench, doctor):
    app.command()(command)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="accelerate-awq")
    except (ValueError, OSError, ImportError) as error:  # what bad input raises, here and in transformers
        sys.exit(f"Error: {str(error).strip()}")
