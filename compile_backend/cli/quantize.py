"""`accelerate-awq quantize`."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from accelerate_awq import api
from accelerate_awq.cli.options import DeviceOption, find_tokenizer
from accelerate_awq.model_patches.linear import awq_layers
from accelerate_awq.model_patches.loading.plan import listed
from accelerate_awq.model_patches.loading.pretrained import load_pretrained, placed_on
from accelerate_awq.model_patches.quantize import check_settings


def quantize(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="An unquantised model's folder, or its name on the hub.")
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="A folder that is new or empty.")],
    method: Annotated[str, typer.Option(help="rtn rounds each weight to the nearest 4-bit value.")],
    group_size: Annotated[
        int | None, typer.Option(help="Inputs per scale.", show_default="the largest that fits")
    ] = None,
    device: DeviceOption = "cpu",
) -> None:
    """Write a 4-bit checkpoint in AWQ's standard gemm format."""
    check_settings(method, group_size)
    with _whole_or_nothing(destination) as folder:
        model = api.quantize(load_pretrained(source, **placed_on(device)), method=method, group_size=group_size)
        model.save_pretrained(folder)
        if (tokenizer := find_tokenizer(source)) is None:
            print(f"Warning: {source} has no tokenizer that loads, so none was copied.", file=sys.stderr)
        else:
            tokenizer.save_pretrained(folder)
    settings = model.config.quantization_config
    megabytes = sum(file.stat().st_size for file in destination.iterdir()) / 1e6
    print(
        f"Wrote {destination}: {len(awq_layers(model))} layers at group size {settings.group_size}, {megabytes:.0f} MB"
    )
    if settings.modules_to_not_convert:
        print(f"Left unquantised: {listed(settings.modules_to_not_convert)}")


@contextmanager
def _whole_or_nothing(destination: Path) -> Iterator[Path]:
    """A scratch folder that becomes `destination` if the block succeeds, and disappears if it does not."""
    destination = destination.resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise ValueError(f"{destination} already exists. Remove it, or choose another name.")
    nearest = next(parent for parent in destination.parents if parent.exists())
    try:
        scratch = tempfile.TemporaryDirectory(prefix=f".{destination.name}.", dir=nearest)
    except OSError as error:
        raise ValueError(f"Cannot write in {nearest} ({error.strerror}). Choose another destination.") from error
    with scratch:
        folder = Path(scratch.name, "model")
        yield folder
        destination.parent.mkdir(parents=True, exist_ok=True)
        folder.replace(destination)
