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
from accelerate_awq.drafters import rounding, step_time
from accelerate_awq.drafters.draft_model import DraftModel
from accelerate_awq.engine import SamplingParams
from accelerate_awq.engine.spec_decode.drafter import expects_rare_tokens
from support.architectures import tiny_architecture
from support.models import engine_of, last_request, open_engine, prompt, sequence, tiny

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
    monkeypatch.setattr(step_time, "relative_cost", lambda *_: 0.1)


def own_cache(engine):
    return engine._speculator.trained._cache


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
                assert all(
                    each.pool.num_free == each.pool.num_blocks for each in own_cache(engine).coordinator.managers
                )
        return [seq.output_ids for seq in seqs]

    accepted = draft_counts(model)[1]
    assert run(draft=small, cache_tokens=cache_tokens) == run(speculate=False)
    assert draft_counts(model)[1] > accepted


def test_a_drafter_that_is_always_wrong_is_soon_left_alone(monkeypatch):
    model, small = pair()
    wrong = copy.deepcopy(small)
    wrong.lm_head.weight.data.neg_()
    expected = accelerate_awq(model, speculate=False).generate(prompt(9), max_new_tokens=150)
    monkeypatch.setattr(step_time, "relative_cost", lambda *_: 0.25)
    with open_engine(accelerate_awq(model, draft=wrong)) as engine:
        drafting = engine._speculator.trained._runner
        with mock.patch.object(drafting, "draft", wraps=drafting.draft) as steps:
            assert torch.equal(model.generate(prompt(9), max_new_tokens=150), expected)
    assert 0 < steps.call_count < 30


def test_a_second_turn_reuses_the_drafter_s_prefix_too():
    model, small = pair()
    accelerate_awq(model, draft=small).generate(prompt(200, seed=3), max_new_tokens=30)
    with open_engine(model) as engine:
        engine.add([seq := sequence([*prompt(200, seed=3)[0].tolist(), 5, 6], 30)])
        engine.complete([seq], 1)
        assert own_cache(engine).num_unread(seq) == 203 - 192


def passes_of(model, small, text, new_tokens, **request):
    """How often the drafter is run for an answer."""
    with open_engine(accelerate_awq(model, draft=small)) as engine:
        runner = engine._speculator.trained._runner
        with mock.patch.object(runner, "_run", wraps=runner._run) as passes:
            engine.add([seq := sequence(text, new_tokens, prefix_cache=False, **request)])
            engine.complete([seq])
    return passes.call_count, seq.output_ids


def test_a_drafter_that_is_too_large_to_pay_is_never_run(monkeypatch):
    model, small = pair()
    monkeypatch.setattr(step_time, "relative_cost", lambda *_: 0.4)
    assert passes_of(model, copy.deepcopy(small), prompt(9)[0].tolist(), 48)[0] == 0


def test_a_long_prompt_is_read_only_for_an_answer_that_can_repay_it_and_has_no_better_drafts():
    model, small = pair()
    text = prompt(600)[0].tolist()
    passes, answer = passes_of(model, small, text, 80)
    assert passes > 0
    assert passes_of(model, small, text, 6)[0] == 0
    assert passes_of(model, small, text, 80, prediction=tuple(answer))[0] == 0


def test_of_a_large_vocabulary_the_rare_tokens_are_read_only_for_a_text_that_has_many(monkeypatch):
    monkeypatch.setattr(rounding, "NUM_COMMON_TOKENS", 64)
    monkeypatch.setattr(rounding, "_MIN_RARE_TOKENS", 64)
    monkeypatch.setattr("accelerate_awq.engine.spec_decode.drafter.NUM_COMMON_TOKENS", 64)
    model, small = pair()
    network = DraftModel(small, "small").network(model)
    hidden = network.model(prompt(3)).logits[0]
    whole, common = (network.logits(hidden, expects_rare) for expects_rare in (True, False))
    assert torch.cosine_similarity(whole, small.lm_head(hidden)).min() > 0.99
    assert torch.equal(common, whole.where(torch.arange(256) < 64, -torch.inf))
    assert (expects_rare_tokens([*range(64), 200]), expects_rare_tokens([5, 200] * 9)) == (False, True)
    accelerate_awq(model, draft=copy.deepcopy(small)).generate(prompt(20), **LONG)
    assert last_request(model).tokens_per_step > 1.5
    capped = tiny("gemma2", head_dim=32, final_logit_softcapping=1.0)
    assert DraftModel(capped, "capped").network(model).model(prompt(3)).logits.shape[-1] == 256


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


def test_one_that_cannot_run_is_refused_by_name_but_an_assistant_keeps_transformers_loop():
    model, small = pair()
    hooked = copy.deepcopy(small)
    hooked.model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"The drafter LlamaForCausalLM cannot be used, because .* has a forward hook"):
        accelerate_awq(model, draft=hooked).generate(prompt(9), max_new_tokens=8)
    with pytest.raises(ValueError, match="The drafter LlamaForCausalLM needs a compiled step"):
        accelerate_awq(model, draft=small, mode="eager")
    expected = accelerate_awq(model).generate(prompt(9), max_new_tokens=8)
    with pytest.warns(FallbackWarning, match="LlamaForCausalLM is not used, because .* has a forward hook"):
        assert torch.equal(model.generate(prompt(9), max_new_tokens=8, assistant_model=hooked), expected)
    assert not last_request(model).on_engine


def test_one_that_fails_half_way_ends_no_answer():
    model, small = pair()
    expected = accelerate_awq(model, speculate=False).generate(prompt(9), **LONG)
    with open_engine(accelerate_awq(model, draft=copy.deepcopy(small))) as engine:
        failing = mock.patch.object(engine._speculator.trained._runner, "draft", side_effect=torch.OutOfMemoryError)
        with failing, pytest.warns(FallbackWarning, match="LlamaForCausalLM stopped drafting"):
            assert torch.equal(model.generate(prompt(9), **LONG), expected)


def test_a_step_s_bytes_count_the_chosen_experts_and_not_the_embedding():
    def layer_bytes(model):
        return step_time.step_bytes(quantize(model, method="rtn")) - 2 * step_time._CPU_LAYER_BYTES

    few, many = (layer_bytes(tiny_architecture("mixtral", num_local_experts=count)) for count in (4, 16))
    assert few < many < 1.1 * few
    narrow, wide = (layer_bytes(tiny("llama", vocab_size=size)) for size in (256, 512))
    assert wide - narrow == pytest.approx(0.4 * 256 * 128 * 4)
