"""The `accelerate-awq` command. Its modules import torch and transformers only inside functions, to keep help quick."""

import sys
import warnings
from importlib import metadata
from typing import Annotated

import typer

from accelerate_awq.cli.bench import bench
from accelerate_awq.cli.bench_serve import bench_serve
from accelerate_awq.cli.chat import chat
from accelerate_awq.cli.convert import convert
from accelerate_awq.cli.doctor import doctor
from accelerate_awq.cli.evaluate import evaluate
from accelerate_awq.cli.explain import explain
from accelerate_awq.cli.generate import generate
from accelerate_awq.cli.launch import launch
from accelerate_awq.cli.quantize import quantize
from accelerate_awq.cli.serve import serve

app = typer.Typer(
    help="Fast 4-bit AWQ inference inside transformers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # its tables cut long options short
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, serve, quantize, evaluate, convert, explain, bench, bench_serve, doctor):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(launch)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"accelerate-awq {metadata.version('accelerate-awq')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="accelerate-awq")
    except (ValueError, OSError, ImportError) as error:  # what bad input raises
        message = str(error).strip().replace("the argument `trust_remote_code=True`", "--trust-remote-code")
        sys.exit(f"Error: {message}")
    except RuntimeError as error:
        from torch import OutOfMemoryError

        if not isinstance(error, OutOfMemoryError):
            raise
        sys.exit(f"Error: {str(error).strip()}")
