"""Ctrl-C at any moment raises `KeyboardInterrupt` and spoils nothing, and a caller's code may use the model."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import accelerate_awq
from accelerate_awq.custom_ops.runtime import interrupts
from support.models import engine_of, prompt, tiny, twin_of

SHORT = {"do_sample": False, "max_new_tokens": 3}
TEXT = prompt(20)


@pytest.fixture(autouse=True)
def default_handler():
    """A process that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def model():
    return accelerate_awq.accelerate_awq(tiny("llama", num_hidden_layers=1))


def is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("accelerate_awq.")


def profiled(call, on_place):
    """Report each call and return of our functions, and of what they call."""

    def profile(frame, event, _):
        caller = frame if event == "c_return" else frame.f_back
        if event in ("call", "return", "c_return") and caller is not None and (is_ours(frame) or is_ours(caller)):
            on_place((event, frame.f_code, caller.f_code, caller.f_lineno))

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)


CALLS = {
    "generate": (lambda model: model.generate(TEXT, **SHORT).tolist(), 5),
    "beams": (lambda model: model.generate(TEXT, num_beams=2, **SHORT).tolist(), 23),
    "batch": (lambda model: model.generate_batch(TEXT.tolist(), **SHORT)["req_0"].generated_tokens, 23),
}


@pytest.mark.parametrize("name", CALLS)
def test_sigint_at_each_call_and_return_leaves_the_next_call_right(model, name, request):
    call, stride = CALLS[name]
    expected, places, num_sent = call(model), {}, 0
    assert expected in (tokens := twin_of(model).generate(TEXT, **SHORT).tolist(), tokens[0][20:]) or name == "beams"
    profiled(lambda: call(model), places.setdefault)
    engine = engine_of(model)
    chosen = list(places)[:: 1 if request.config.getoption("--every-interrupt") else stride]
    for target in chosen:
        sent = []

        def interrupt(place, target=target, sent=sent):
            if place == target and not sent:
                sent.append(place)
                signal.raise_signal(signal.SIGINT)

        caught = None  # it keeps the interrupted frames alive, as an interactive session does
        try:
            profiled(lambda: call(model), interrupt)
        except KeyboardInterrupt as error:
            caught = error
        torch.set_grad_enabled(True)  # torch's own `no_grad` can be interrupted
        where = Path(target[2].co_filename).name, target
        assert (caught is not None) == bool(sent), where
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, where
        assert (model.generate.engines._entries[-1].num_sessions, engine.has_work) == (0, False), where
        assert call(model) == expected, where
        num_sent += len(sent)
    assert num_sent > 0.9 * len(chosen) > 30


def test_a_deferred_sigint_comes_at_the_end_or_where_it_is_allowed():
    reached = []

    def block(then):
        with interrupts.deferred():
            with interrupts.deferred():
                signal.raise_signal(signal.SIGINT)
            reached.append("deferred")
            then(lambda: reached.append("further"))

    for then in (lambda work: work(), interrupts.allowed):
        with pytest.raises(KeyboardInterrupt):
            block(then)
    assert reached == ["deferred", "further", "deferred"]


def test_a_handler_that_the_caller_sets_meanwhile_stays():
    with interrupts.deferred():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN


@pytest.mark.parametrize("kind", ["stopping_criteria", "logits_processor"])
def test_the_callers_code_in_a_batch_may_generate(model, kind):
    def rule(input_ids, scores, **_):
        assert not engine_of(model)._lock._lock.locked()
        with ThreadPoolExecutor(1) as pool:
            inner.append(pool.submit(model.generate, TEXT, **SHORT).result())
        return torch.tensor([input_ids.shape[1] >= 24]) if kind == "stopping_criteria" else scores

    inner, twin, prompts = [], twin_of(model), [TEXT[0].tolist(), TEXT[0, 1:].tolist()]
    results = model.generate_batch(prompts, do_sample=False, max_new_tokens=6, **{kind: [rule]})
    counts = [4, 5] if kind == "stopping_criteria" else [6, 6]
    for ids, count, result in zip(prompts, counts, results.values(), strict=True):
        assert ids + result.generated_tokens == twin.generate(torch.tensor([ids]), max_new_tokens=count)[0].tolist()
    assert len(inner) == sum(counts)
    assert all(torch.equal(output, twin.generate(TEXT, **SHORT)) for output in inner)
