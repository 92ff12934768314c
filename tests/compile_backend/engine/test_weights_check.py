"""A call with nothing to reuse does not wait for the weights' checksum, and still no change of them is missed."""

from unittest import mock

import pytest
import torch

from accelerate_awq import accelerate_awq, quantize
from accelerate_awq.engine import weights_check
from accelerate_awq.engine.snapshot import ModelSnapshot
from support.models import GREEDY, last_request, open_engine, prompt, tiny, twin_of


class Listener:
    """A streamer that calls `act` at the first new token."""

    def __init__(self, act):
        self.act, self.calls = act, 0

    def put(self, tokens):
        self.calls += 1
        if self.calls == 2:
            self.act()

    def end(self):
        pass


@pytest.fixture(scope="module")
def model():
    with mock.patch.object(weights_check, "MIN_BYTES", 0):
        model = accelerate_awq(quantize(tiny("llama"), method="rtn"))
        model.generate(prompt(20), **GREEDY)
    return model


@pytest.fixture
def checks(model):
    model.generate(prompt(20), **GREEDY)  # which has been seen, so the weights are checked as they now are
    with mock.patch.object(ModelSnapshot, "checksums_of", autospec=True, side_effect=ModelSnapshot.checksums_of) as spy:
        yield spy


def negate(model):
    model.model.layers[0].input_layernorm.weight.data.neg_()


def cached_in_a_right_answer(model, text):
    assert torch.equal(model.generate(text, **GREEDY), twin_of(model).generate(text, **GREEDY))
    return last_request(model).cached


def test_a_new_prompt_is_checked_after_its_answer_and_then_reused(model, checks):
    text, before_first_token = prompt(100, seed=1), []
    model.generate(text, streamer=Listener(lambda: before_first_token.append(checks.call_count)), **GREEDY)
    assert (before_first_token, checks.call_count) == ([0], 1)
    assert cached_in_a_right_answer(model, text) == 96


def test_a_short_call_is_checked_only_once_its_opening_comes_again(model, checks):
    text = prompt(20, seed=2)
    for count, cached in [(0, 0), (1, 0), (2, 16)]:
        model.generate(text, max_new_tokens=1)
        assert (checks.call_count, last_request(model).cached) == (count, cached)


@pytest.mark.parametrize("undone", ["after", "during", "beside an open session"])
def test_blocks_of_a_change_that_was_undone_are_not_reused(model, checks, undone):
    text = prompt(100, seed=len(undone))
    negate(model)
    if undone == "after":
        model.generate(text, **GREEDY)
        negate(model)
    elif undone == "during":
        model.generate(prompt(20), **GREEDY)
        model.generate(text, streamer=Listener(lambda: negate(model)), **GREEDY)
    else:
        with open_engine(model):
            model.generate(text, **GREEDY)
            negate(model)
    assert cached_in_a_right_answer(model, text) == 0


def test_a_change_after_a_late_check_is_seen(model, checks):
    text = prompt(100, seed=3)
    model.generate(text, **GREEDY)
    negate(model)
    assert cached_in_a_right_answer(model, text) == 0
    assert cached_in_a_right_answer(model, text) == 96
