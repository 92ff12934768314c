"""`accelerate-awq doctor`."""

from typing import Annotated

import typer

from accelerate_awq.cli.options import DeviceOption


def doctor(
    target: Annotated[
        str | None, typer.Option(help="Only compile, for a chip such as sm_75 or gfx942. Needs no GPU.")
    ] = None,
    device: DeviceOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Check the kernels and graphs on this machine and time the matmul. Exits with 1 if a check fails."""
    from accelerate_awq.cli.checkup import for_device, for_target
    from accelerate_awq.custom_ops.runtime.chips import chip_named
    from accelerate_awq.model_patches.loading.pretrained import usable_device

    if target is not None and device is not None:
        raise ValueError("--target compiles for a chip and --device runs on one. Give only one of them.")
    if target is not None:
        for_target(chip_named(target), as_json)
    else:
        for_device(usable_device(device), as_json)
