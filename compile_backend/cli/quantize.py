"""`accelerate-awq quantize`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from accelerate_awq.cli import options


def quantize(
    source: Annotated[str, typer.Argument(metavar="SRC", help="An unquantised model's folder, or its hub name.")],
    destination: options.Destination,
    method: Annotated[str, typer.Option(help="awq calibrates on text; rtn only rounds, in seconds.")] = "awq",
    group_size: Annotated[
        int | None, typer.Option(help="Inputs per scale.", show_default="the largest that fits")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="A text or JSON Lines file.", show_default="the text in this package")
    ] = None,
    evaluate: Annotated[bool, typer.Option(help="Judge the result on held-out text, which can take minutes.")] = True,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteFlag = False,
    revision: options.RevisionOption = None,
    trust_remote_code: options.TrustRemoteCodeFlag = False,
) -> None:
    """Write a 4-bit checkpoint in AWQ's standard gemm format. After an interruption, the same command goes on."""
    from accelerate_awq.cli.folders import refuse_overlap, whole_or_nothing
    from accelerate_awq.model_patches.loading.files import model_files
    from accelerate_awq.model_patches.loading.plan import listed
    from accelerate_awq.model_patches.loading.pretrained import load_pretrained, usable_device
    from accelerate_awq.model_patches.loading.sentence_config import copy_sentence_config
    from accelerate_awq.model_patches.loading.tokenizer import copy_processor, find_tokenizer
    from accelerate_awq.model_patches.quantize import Settings, quantize_model
    from accelerate_awq.model_patches.quantize.corpus import read_documents
    from accelerate_awq.model_patches.quantize.progress import Progress

    documents = None if calibration is None else read_documents(calibration)
    settings = Settings(method, group_size, documents, usable_device(device), evaluate)
    hub = options.hub(revision, trust_remote_code)
    refuse_overlap(source, destination)
    with Progress() as progress, whole_or_nothing(destination, overwrite) as folder:
        model = load_pretrained(source, device_map="cpu", **hub)
        tokenizer = options.need_tokenizer(source, hub) if method == "awq" else find_tokenizer(source, **hub)
        quality = quantize_model(model, tokenizer, settings, progress)
        model.save_pretrained(folder)
        copy_processor(source, folder, revision)
        copy_sentence_config(source, folder, revision)
        if tokenizer is None:
            print(f"Warning: {source} has no tokenizer that loads, so none was copied.", file=sys.stderr)
        else:
            tokenizer.save_pretrained(folder)

    written = model.config.quantization_config
    megabytes = sum(file.stat().st_size for file in model_files(destination)) / 1e6
    resumed = f"; {progress.resumed} blocks came from an interrupted run" * bool(progress.resumed)
    print(f"Wrote {destination}: {method} at group size {written.group_size}, {megabytes:.0f} MB{resumed}")
    if written.modules_to_not_convert:
        print(f"Left unquantised: {listed(written.modules_to_not_convert)}")
    if quality is not None:
        print(f"On held-out text: {quality}")
