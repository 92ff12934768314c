"""Texts that pass the length at which a "longrope" rotary changes its frequencies."""

from functools import cache

import pytest
import torch

from accelerate_awq import accelerate_awq, quantize
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from support.families import FACTORS, rope
from support.graphs import simulated_graphs
from support.models import (
    batch_fallback,
    last_request,
    number_tokenizer,
    open_engine,
    prompt,
    sequence,
    summary,
    tiny,
    twin_of,
)
from support.servers import serving

LIMIT, CONTEXT = 40, 160
ROPE = rope("longrope", original_max_position_embeddings=LIMIT, **FACTORS) | {"max_position_embeddings": CONTEXT}


def accelerated(family):
    own = {"original_max_position_embeddings": LIMIT} if family == "phi3" else {}
    return accelerate_awq(quantize(tiny(family, **ROPE, **own), method="rtn"))


@pytest.fixture(scope="module", params=["phi3", "llama"])
def pair(request):
    """Phi-3 computes a text again when it grows long. Llama keeps the keys that it has."""
    model = accelerated(request.param)
    return model, stock_answers(model)


def stock_answers(model):
    twin = twin_of(model)
    # Older transformers drops Phi-3's cache and then reads only the newest token. Without a cache it is right.
    use_cache = model.config.model_type != "phi3" or CACHE_ARGUMENT == "cache"

    @cache
    def answer(tokens, count):
        options = {"do_sample": False, "max_new_tokens": count, "attention_mask": torch.ones(1, len(tokens))}
        return twin.generate(torch.tensor([tokens]), use_cache=use_cache, **options)[0, len(tokens) :].tolist()

    return answer


def ids(length):
    """All begin alike, so that a block with the wrong frequencies would be found."""
    return tuple(prompt(CONTEXT)[0, :length].tolist())


def test_short_crossing_and_long_texts_share_a_batch(pair):
    model, stock = pair
    prompts = [ids(length) for length in (3, 33, LIMIT - 1, LIMIT, LIMIT + 1, 70)]
    results = model.generate_batch(prompts, max_new_tokens=16, do_sample=False)
    assert [result.generated_tokens for result in results.values()] == [stock(tokens, 16) for tokens in prompts]
    assert batch_fallback(model) is None
    assert summary(model).ops["paged_attention"] == 2


def test_a_prefix_is_reused_only_with_its_own_frequencies(pair):
    model, stock = pair
    found = []
    with open_engine(model) as engine:
        for length in (35, 70, 33, 60):
            seq = sequence(ids(length), 3, cache_scope="prefixes")
            engine.add([seq])
            engine.complete([seq])
            assert seq.output_ids == stock(ids(length), 3)
            found.append(seq.stats.num_cached)
    assert found == [0, 0, 32, 48]


def test_a_draft_does_not_carry_a_text_over_the_change(pair):
    model, stock = pair
    for length in (33, 34):
        expected = stock(ids(length), 16)
        with open_engine(model) as engine:
            seq = sequence(ids(length), 16, prediction=tuple(expected))
            engine.add([seq])
            engine.complete([seq])
        assert seq.output_ids == expected
        assert seq.stats.num_steps < 12


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_text_that_is_pre_empted_after_the_change(pair, prefix_cache):
    model, stock = pair
    prompts = [ids(70)[30:], ids(39)]
    with open_engine(model, cache_tokens=112, max_prefill_tokens=24) as engine:
        before = engine.stats().num_preemptions
        seqs = [sequence(tokens, 30, prefix_cache=prefix_cache) for tokens in prompts]
        engine.add(seqs)
        engine.complete(seqs)
        assert engine.stats().num_preemptions > before
    assert [seq.output_ids for seq in seqs] == [stock(tokens, 30) for tokens in prompts]


@pytest.mark.parametrize(
    "rotary", [ROPE, rope("dynamic") | {"max_position_embeddings": LIMIT}], ids=["longrope", "dynamic"]
)
def test_in_generate_the_longest_row_decides_also_if_the_prompts_take_several_steps(rotary):
    model = accelerate_awq(quantize(tiny("llama", **rotary), method="rtn"), max_prefill_tokens=16)
    input_ids = prompt(60).repeat(2, 1)
    mask = torch.ones_like(input_ids)
    mask[0, :30] = 0
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = twin_of(model).generate(input_ids, attention_mask=mask, **options)
    actual = model.generate(input_ids, attention_mask=mask, **options)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-3, rtol=0)
    assert not last_request(model).eager


def test_steps_that_overlap_and_are_replayed():
    with simulated_graphs():
        model = accelerated("phi3")
        prompts = [ids(length) for length in (3, 33, 50)]
        results = model.generate_batch(prompts, max_new_tokens=16, do_sample=False)
        with open_engine(model) as engine:
            assert engine.overlaps
            assert engine.report().num_captured
    stock = stock_answers(model)
    assert [result.generated_tokens for result in results.values()] == [stock(tokens, 16) for tokens in prompts]


def test_the_server_has_the_declared_context(tmp_path):
    model = accelerated("phi3")
    model.save_pretrained(tmp_path)
    number_tokenizer().save_pretrained(tmp_path)
    with serving(tmp_path, "--max-batch", 2) as server:
        assert [card.max_model_len for card in server.client.models.list()] == [CONTEXT]
        answer = server.client.completions.create(model="tiny", prompt=list(ids(33)), max_tokens=16, temperature=0)
    assert list(map(int, answer.choices[0].text.split())) == stock_answers(model)(ids(33), 16)


@pytest.mark.parametrize(
    ("wanted", "cure"),
    [
        (64, "set max_position_embeddings to 64"),
        (65, "set the rotary's factor to 3, and max_position_embeddings to 96"),
    ],
)
def test_with_yarn_a_refusal_names_the_setting(wanted, cure):
    settings = rope("yarn", original_max_position_embeddings=32) | {"max_position_embeddings": 32}
    model = accelerate_awq(tiny("llama", **settings), mode="eager")
    with open_engine(model) as engine, pytest.raises(ValueError, match=cure):
        engine.warm_up_for_serving(wanted)
