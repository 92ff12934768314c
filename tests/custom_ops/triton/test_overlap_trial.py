"""Kernels overlap only on a card where a chain of them has given the same bits so, in less time."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from accelerate_awq.custom_ops.device_registry import TuningLog
from accelerate_awq.custom_ops.runtime.chips import TARGETS
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.custom_ops.triton import overlap_trial
from accelerate_awq.custom_ops.tuning import timing, tuner


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """What a new process would decide for a card on which overlapping takes a `share` of the time, and is `off_by`."""
    monkeypatch.setenv("ACCELERATE_AWQ_CACHE", str(tmp_path))
    monkeypatch.setattr(tuner, "may_measure", lambda device: True)
    monkeypatch.setattr(overlap_trial, "_WIDTH", 128)

    def decide(target="sm_90", share=0.8, off_by=0):
        def chain(chip, x, *_):
            return x + off_by * chip.overlaps_launches

        with (
            mock.patch.multiple(overlap_trial, chip_of=lambda _: TARGETS[target], _chain=chain),
            mock.patch.object(timing, "seconds", lambda call, _: share if call.args[0].overlaps_launches else 1),
        ):
            chip = overlap_trial.chip_after_trial(torch.device("cpu"), tuning_log := TuningLog(), "1")
        return chip.overlaps_launches, tuning_log.choices.get("overlapping launches")

    return decide


def test_a_gain_turns_it_on_and_is_remembered(trial):
    assert trial() == trial(share=2) == (True, "on")


def test_without_a_clear_gain_it_stays_off(trial):
    assert trial(share=0.99) == (False, "off: they gain nothing on this card")


def test_other_bits_keep_it_off_however_fast(trial):
    with pytest.warns(FallbackWarning, match="they gave other results"):
        assert trial(off_by=0.01)[0] is False


@pytest.mark.parametrize("target", ["sm_89", "gfx942"])
def test_a_chip_that_cannot_has_no_trial(trial, target):
    assert trial(target) == (False, None)


def test_it_is_off_if_switched_off_or_never_timed(trial, monkeypatch):
    monkeypatch.setattr(tuner, "may_measure", lambda device: False)
    assert trial() == (False, "off: nothing is timed")
    monkeypatch.setenv("ACCELERATE_AWQ_OVERLAP", "0")
    assert trial() == (False, "off: ACCELERATE_AWQ_OVERLAP=0")
