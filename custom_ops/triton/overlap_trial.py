"""Whether a card's kernels overlap. They do only once a chain of them has given the same bits so, in less time."""

import os
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from accelerate_awq.custom_ops.device_registry import TuningLog
from accelerate_awq.custom_ops.ops.samples import Arguments, Samples
from accelerate_awq.custom_ops.runtime.chips import Chip, chip_of
from accelerate_awq.custom_ops.runtime.disk_cache import read_entry, write_entry
from accelerate_awq.custom_ops.runtime.notices import first_line, long_step
from accelerate_awq.custom_ops.triton.launching import building_together
from accelerate_awq.custom_ops.triton.projection import Projection, project
from accelerate_awq.custom_ops.triton.tilings import tilings
from accelerate_awq.custom_ops.tuning import timing, tuner
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.custom_ops.weights.layouts import ROWS

SWITCH = "ACCELERATE_AWQ_OVERLAP"

_LABEL = "overlapping launches"
_WIDTH, _LINKS = 2048, 16


def chip_after_trial(device: torch.device, tuning_log: TuningLog, version: str) -> Chip:
    chip = chip_of(device)
    if not chip.can_overlap_launches:
        return chip
    try:
        objection = _objection(device, chip, version)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise_if_broken(device, _LABEL, f"{SWITCH}=0")
        objection = tuning_log.fell_back(f"launches do not overlap, because the trial failed with {first_line(error)}")
    tuning_log.choices[_LABEL] = f"off: {objection}" if objection else "on"
    return replace(chip, overlaps_launches=objection is None)


def _objection(device: torch.device, chip: Chip, version: str) -> str | None:
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH}=0"
    if not tuner.may_measure(device):
        return "nothing is timed"
    entry = tuner.entry_for(version, chip, _LABEL)
    if (verdict := read_entry(entry)) not in (b"faster", b"slower"):
        with long_step(f"Trying {_LABEL}"):
            verdict = b"faster" if _is_faster(device, chip) else b"slower"
        write_entry(entry, verdict)
    return None if verdict == b"faster" else "they gain nothing on this card"


def _is_faster(device: torch.device, chip: Chip) -> bool:
    args = Samples(device, torch.float16, ROWS.name).norm_linears(1, _WIDTH, [_WIDTH], 128)
    plain, overlapped = (partial(_chain, replace(chip, overlaps_launches=is_on)) for is_on in (False, True))
    with building_together():
        plain(*args)
        overlapped(*args)
    # Only in a replay does a kernel follow another closely enough to read its input too soon.
    expected, result = plain(*args), overlapped(*args)
    replay = timing.captured(lambda: result.copy_(overlapped(*args)), device)
    result.zero_()
    replay()
    if not torch.equal(result, expected):
        raise ArithmeticError("they gave other results")
    return timing.seconds(overlapped, args) < timing.seconds(plain, args) * tuner.CLEAR_WIN


def _chain(chip: Chip, *args: Arguments) -> Tensor:
    """Each link reads what the one before has written, and writes where the one before has read."""
    call = Projection.of("norm_linears", args)
    tiling = tilings(call, chip)[0]
    for _ in range(_LINKS):
        call = call._replace(x=project(call, tiling, chip)[0])
    return call.x
