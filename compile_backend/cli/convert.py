"""`accelerate-awq convert`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from accelerate_awq.cli import options


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A 4-bit checkpoint's folder, or its name on the hub.")],
    destination: options.Destination,
    overwrite: options.OverwriteFlag = False,
    revision: options.RevisionOption = None,
    trust_remote_code: options.TrustRemoteCodeFlag = False,
) -> None:
    """Rewrite a 4-bit checkpoint in AWQ's standard gemm format, which vLLM and other engines read."""
    from huggingface_hub import snapshot_download

    from accelerate_awq.cli.folders import refuse_overlap, whole_or_nothing
    from accelerate_awq.custom_ops.runtime.notices import long_step
    from accelerate_awq.model_patches.convert import convert_folder
    from accelerate_awq.model_patches.loading.plan import listed
    from accelerate_awq.model_patches.loading.pretrained import check_folder

    refuse_overlap(source, destination)
    folder = Path(source).expanduser()
    check_folder(str(folder) if folder.exists() else source)
    with whole_or_nothing(destination, overwrite) as scratch:
        folder = folder if folder.is_dir() else Path(snapshot_download(source, revision=revision))
        with long_step("Converting"):
            result = convert_folder(folder, scratch, trust_remote_code or None)
    how = "not exactly" if result.rounded else "exactly"
    print(f"Wrote {destination}: {result.layers} layers from {result.origin}, group size {result.group_size}, {how}")
    if result.dropped:
        print(f"Warning: left out {listed(result.dropped)}, which generating does not need.", file=sys.stderr)
    if result.rounded:
        print(
            f"Warning: rounding to 16 bits changed {listed(list(result.rounded))} "
            f"by up to {max(result.rounded.values()):.1e} of their largest value.",
            file=sys.stderr,
        )
