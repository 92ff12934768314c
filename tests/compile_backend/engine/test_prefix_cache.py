"""A text that begins like an earlier one is not computed again, and its answer is the same to the bit."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import pipeline

from accelerate_awq import accelerate_awq, explain
from accelerate_awq.custom_ops.cpu.build import supported_isas
from accelerate_awq.custom_ops.devices.cpu import CPU, INT8_ISAS, native_kernels
from accelerate_awq.engine.kv_cache import sizing
from support.devices import registered
from support.models import GREEDY, engine_of, last_request, number_tokenizer, prompt, summary, tiny, twin_of

LOGITS = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False, "max_new_tokens": 4}


def cached(model):
    return last_request(model).cached


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_lone_call_gets_the_same_bits_whatever_was_cached_and_however(qwen, dtype):
    model, text = qwen.load(dtype=dtype, prefix_cache=False), prompt(330)
    expected = model.generate(text, **LOGITS)
    tokens = model.generate(text, **GREEDY)
    accelerate_awq(model)
    assert summary(model).is_batch_invariant
    model.generate_batch([text[0, :length].tolist() for length in (40, 77, 200)], max_new_tokens=3)
    model.generate(text[:, :290], **GREEDY)
    for known in (288, 320):
        actual = model.generate(text, **LOGITS)
        assert cached(model) == known
        assert all(map(torch.equal, actual.logits, expected.logits))
    assert torch.equal(model.generate(text, **GREEDY), tokens)
    assert (cached(model), last_request(model).on_engine) == (320, True)


def test_where_rows_round_by_their_company_a_repeated_call_still_gets_the_same_bits(qwen):
    int8_isas = [isa for isa in supported_isas() if isa in INT8_ISAS]
    if not int8_isas:
        pytest.skip("this CPU has no kernels for 8-bit activations")
    with registered(replace(CPU, load_kernels=lambda: native_kernels(int8_isas[0]))):
        model, text = qwen.load(dtype=torch.float16, activations="int8"), prompt(323)
        model.generate(text[:, :150], **GREEDY)
        assert not summary(model).is_batch_invariant
        first = model.generate(text, **LOGITS)
        assert cached(model) == 144
        again = model.generate(text, **LOGITS)
        assert cached(model) == 320
        assert all(map(torch.equal, again.logits, first.logits))
        for _ in range(2):  # a short prompt is not worth the step that this takes
            model.generate(text[:, :100], **GREEDY)
            assert cached(model) == 0


def test_the_second_turn_of_a_pipeline_reuses_the_first_and_its_answer():
    model = accelerate_awq(tiny("llama"))
    ours, stock = (pipeline("text-generation", model=m, tokenizer=number_tokenizer()) for m in (model, twin_of(model)))
    messages = [{"role": "user", "content": " ".join(map(str, prompt(300)[0].tolist()))}]
    messages = [*ours(messages, **GREEDY)[0]["generated_text"], {"role": "user", "content": "7 8 9"}]
    assert cached(model) == 0
    assert ours(messages, **GREEDY) == stock(messages, **GREEDY)
    assert cached(model) == 304
    assert "between calls; prefix_cache=False turns it off" in explain(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].self_attn.k_proj.weight.data[5, 7].add_(1),
        lambda model: model.model.embed_tokens.weight.data.copy_(model.model.embed_tokens.weight.roll(1, 0)),
        lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
        lambda model: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 0.5),
        lambda model: model.load_state_dict({name: -x for name, x in model.state_dict().items()}, assign=True),
    ],
    ids=["one value", "moved rows", "a buffer", "a setting", "new tensors"],
)
def test_a_change_of_the_model_is_never_missed(change):
    model = accelerate_awq(tiny("llama"))
    for _ in range(2):
        model.generate(prompt(200), **GREEDY)
    assert cached(model) >= 128
    change(model)
    assert torch.equal(model.generate(prompt(200), **GREEDY), twin_of(model).generate(prompt(200), **GREEDY))
    assert cached(model) == 0


def test_code_whose_state_cannot_be_seen_gets_no_reuse():
    class Steered(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.silu(x) * strength[0]

    model, strength = tiny("llama"), [1]
    model.model.layers[0].mlp.act_fn = Steered()
    twin = copy.deepcopy(model)
    accelerate_awq(model)
    for strength[0] in (1, 3, 1):
        assert torch.equal(model.generate(prompt(200), **GREEDY), twin.generate(prompt(200), **GREEDY))
        assert cached(model) == 0
    assert "computes could go unnoticed" in explain(model)


def test_it_can_be_turned_off(qwen):
    model = qwen.load(prefix_cache=False)
    for _ in range(2):
        model.generate(prompt(200), **GREEDY)
    assert (cached(model), engine_of(model).stats().cached_tokens) == (0, 0)
    assert "prefix cache off, because prefix_cache=False" in explain(model)


def test_between_calls_the_cache_shrinks_to_its_bound_and_keeps_the_latest_text(qwen, monkeypatch):
    monkeypatch.setattr(sizing, "_INITIAL_TOKENS", 320)
    model = qwen.load()
    model.generate(prompt(2), **GREEDY)
    monkeypatch.setattr(sizing, "_IDLE_SHARE", 1e-9)
    expected = model.generate(prompt(500), **GREEDY)
    assert engine_of(model).stats().cache_tokens == 320
    assert torch.equal(model.generate(prompt(500), **GREEDY), expected)
    assert cached(model) == 320
