"""A draft model changes how many steps an answer takes, and nothing else."""

import copy
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.custom_ops.device_registry import RowCost
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.drafters import draft_model, step_time
from accelerate_awq.engine import SamplingParams
from support.architectures import tiny_architecture
from support.graphs import simulated_graphs
from support.models import engine_of, last_request, open_engine, prompt, sequence, tiny, twin_of

LONG = {"max_new_tokens": 48, "eos_token_id": None}


def rounded_and_original(original):
    """The original's drafts are right but for its head, which the drafter rounds too."""
    model = accelerate_awq(quantize(copy.deepcopy(original), method="rtn"))
    explain(model)
    engine_of(model)._speculator._row_cost = RowCost(0.05, 0.05)  # on any CPU
    return model, original


@cache
def pair(name="llama"):
    return rounded_and_original(tiny(name) if name == "llama" else tiny_architecture(name))


@pytest.fixture(autouse=True)
def cheap_drafter(monkeypatch):
    """As if the drafter were a tenth of the model."""
    monkeypatch.setattr(draft_model, "step_bytes", lambda model: 1 if "generate" not in vars(model) else 10)


def draft_counts(model):
    counts = engine_of(model).stats().acceptance.get("LlamaForCausalLM")
    return (0, 0) if counts is None else (counts.num_drafted, counts.num_accepted)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.3, "repetition_penalty": 1.2}], ids=str)
def test_it_saves_steps_where_the_text_does_not_repeat_and_changes_no_token(name, sampling):
    model, small = pair(name)
    before = copy.deepcopy(small.state_dict())

    def run(**options):
        torch.manual_seed(0)
        return accelerate_awq(model, **options).generate(prompt(20), **LONG, **sampling)

    expected = run(speculate=False)
    assert torch.equal(run(draft=small), expected)
    assert last_request(model).tokens_per_step > 1.5
    assert f" and {type(small).__name__} (" in explain(model)
    assert not getattr(small, "is_quantized", False)
    torch.testing.assert_close(small.state_dict(), before, rtol=0, atol=0)


def test_transformers_own_argument_takes_the_engine_for_that_call_alone():
    model, small = pair()
    expected = accelerate_awq(model, speculate=False).generate(prompt(9), **LONG)
    assert torch.equal(model.generate(prompt(9), assistant_model=small, **LONG), expected)
    assert (last_request(model).on_engine, last_request(model).tokens_per_step > 1.5) == (True, True)
    model.generate(prompt(9), **LONG)
    assert last_request(model).accepted == 0


@settings(max_examples=10, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 99), st.integers(2, 6), st.sampled_from([96, 1024]), st.sampled_from([0.0, 0.4]))
def test_batches_and_pre_emption_change_no_token_and_leave_no_block(seed, rows, cache_tokens, temperature):
    model, small = pair()

    def run(**options):
        texts = [prompt(5 + 7 * row, seed=seed + row)[0].tolist() for row in range(rows)]
        seqs = [sequence(text, 30, SamplingParams(temperature), seed) for text in texts]
        with open_engine(accelerate_awq(model, **options)) as engine:
            engine.add(seqs)
            engine.complete(seqs)
            if "draft" in options:
                assert engine._speculator.trained._engine.stats().held_tokens == 0
        return [seq.output_ids for seq in seqs]

    accepted = draft_counts(model)[1]
    assert run(draft=small, cache_tokens=cache_tokens) == run(speculate=False)
    assert draft_counts(model)[1] > accepted


def test_a_drafter_that_is_always_wrong_is_soon_left_alone(monkeypatch):
    model, small = pair()
    wrong = copy.deepcopy(small)
    wrong.lm_head.weight.data.neg_()
    expected = accelerate_awq(model, speculate=False).generate(prompt(9), max_new_tokens=150)
    monkeypatch.setattr(draft_model, "step_bytes", lambda model: 3 if "generate" not in vars(model) else 10)
    with open_engine(accelerate_awq(model, draft=wrong)) as engine:
        drafting = engine._speculator.trained._engine
        with mock.patch.object(drafting, "step", wraps=drafting.step) as steps:
            assert torch.equal(model.generate(prompt(9), max_new_tokens=150), expected)
    assert 0 < steps.call_count < 60


def test_a_second_turn_reuses_the_drafter_s_prefix_too():
    model, small = pair()
    accelerate_awq(model, draft=small).generate(prompt(200, seed=3), max_new_tokens=8)
    with open_engine(model) as engine:
        engine.add([seq := sequence([*prompt(200, seed=3)[0].tolist(), 5, 6], 30)])
        engine.complete([seq], 3)
        assert engine._speculator.trained._texts[seq].base.stats.num_cached == 192


def test_with_graphs_and_overlap_the_tokens_are_the_twin_s():
    with simulated_graphs() as graphs:
        model, small = rounded_and_original(tiny("llama", num_hidden_layers=1))
        engine_of(model)._speculator._wait_cost = 0.05  # as beside a large model's step
        for seed in range(2):
            output = accelerate_awq(model, draft=small).generate(prompt(9, seed=seed), **LONG)
            assert torch.equal(output, twin_of(model).generate(prompt(9, seed=seed), **LONG))
    assert (draft_counts(model)[1] > 10, graphs.replayed > 20) == (True, True)


def test_a_drafter_is_loaded_by_its_path(qwen):
    model = qwen.load(draft=qwen.path)
    assert qwen.continues(model)
    assert f"and {qwen.path}" in explain(model)


def test_one_that_does_not_fit_is_refused_by_name_and_the_model_stays_as_it_was(qwen):
    model, _ = pair()
    accelerate_awq(model)
    with pytest.raises(ValueError, match=r"qwen2-gemm has 512 tokens, and the model 256\. Give one with the same"):
        accelerate_awq(model, draft=qwen.path)
    with pytest.raises(ValueError, match="draft is a int"):
        accelerate_awq(model, draft=3)
    assert model.generate.engines.config.draft is None


def test_one_that_would_run_eagerly_is_left_out_with_a_warning():
    model, small = pair()
    hooked = copy.deepcopy(small)
    hooked.model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.warns(FallbackWarning, match="the draft model is not used, because .* has a forward hook"):
        assert "the draft model is not used" in explain(accelerate_awq(model, draft=hooked))
    accelerate_awq(model)


def test_a_step_s_bytes_count_the_chosen_experts_and_not_the_embedding():
    def layer_bytes(model):
        return step_time.step_bytes(quantize(model, method="rtn")) - 2 * step_time._CPU_LAYER_BYTES

    few, many = (layer_bytes(tiny_architecture("mixtral", num_local_experts=count)) for count in (4, 16))
    assert few < many < 1.1 * few
    narrow, wide = (layer_bytes(tiny("llama", vocab_size=size)) for size in (256, 512))
    assert wide - narrow == pytest.approx(0.4 * 256 * 128 * 4)
