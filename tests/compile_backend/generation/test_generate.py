"""`generate` on an accelerated model gives what its dequantised stock twin gives."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoConfig, AutoModel, CompileConfig, GenerationConfig, TextIteratorStreamer

from accelerate_awq import accelerate_awq, explain
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from support.models import (
    GREEDY,
    STEP_GRAPHS,
    assert_same_generation,
    compilations,
    last_request,
    number_tokenizer,
    prompt,
    tally,
    tiny,
    twin_of,
    warns_once,
)


def test_it_is_the_same_model_and_a_second_call_is_harmless(qwen):
    model, generate = qwen.model, qwen.model.generate
    assert accelerate_awq(model) is model
    assert type(model) is type(qwen.twin)
    assert model.generate is generate
    assert inspect.signature(model.generate) == inspect.signature(qwen.twin.generate)
    assert qwen.continues(model)
    assert model.config._attn_implementation == "sdpa"


def test_new_lengths_compile_nothing(qwen):
    qwen.model.generate(prompt(3), **GREEDY)
    before = compilations(qwen.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in range(1, 600, 12):
            assert_same_generation(qwen.model, qwen.twin, prompt(length), max_new_tokens=3, eos_token_id=None)
            assert tally(qwen.model) == (2, {})
    assert compilations(qwen.model) == before


def test_the_cache_grows_in_mid_answer_between_short_requests(qwen):
    model = qwen.load()
    for length in (5, 250, 5):
        assert_same_generation(model, qwen.twin, prompt(length), eos_token_id=None)
        assert tally(model) == (15, {})
    assert compilations(model) == STEP_GRAPHS


def test_padded_batches_share_one_more_graph(qwen):
    qwen.model.generate(prompt(3, batch=2), **GREEDY)
    before = compilations(qwen.model)
    for batch in (3, 2, 5):
        mask = (torch.arange(12) >= 2 * torch.arange(batch)[:, None]).long()
        output = assert_same_generation(qwen.model, qwen.twin, prompt(12, batch) * mask, attention_mask=mask)
        assert tally(qwen.model) == (15, {})
        alone = qwen.model.generate(prompt(12, batch)[1:2, 2:], **GREEDY)
        assert torch.equal(output.sequences[1, 2:], alone[0])
    assert compilations(qwen.model) - before <= 1  # batch 1, if no earlier test has compiled it


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "temperature": 0.7, "repetition_penalty": 1.1},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3},
        {"prefill_chunk_size": 100},
        {"use_cache": True},
    ],
    ids=str,
)
def test_options_that_stay_compiled(qwen, options):
    assert_same_generation(qwen.model, qwen.twin, prompt(9), **options)
    assert tally(qwen.model) == (15, {})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_cache": False}, "use_cache is False"),
        ({"output_hidden_states": True}, "the compiled step does not take output_hidden_states"),
        ({"disable_compile": True}, "disable_compile is set"),
        ({"cache_implementation": "static"}, "cache_implementation is 'static'"),
    ],
    ids=str,
)
def test_options_that_run_eagerly_say_so(qwen, options, reason):
    is_asked_for = options.keys() & {"use_cache", "disable_compile"}
    with nullcontext() if is_asked_for else warns_once(qwen.model, reason):
        assert_same_generation(qwen.model, qwen.twin, prompt(9), **options)
    assert tally(qwen.model) == (0, {reason: 15})
    assert f"15 steps were eager, because {reason}" in explain(qwen.model)
    assert qwen.continues(qwen.model)
    assert tally(qwen.model) == (15, {})


def test_transformers_own_compiling_for_a_static_cache_is_done_once(qwen, fresh_dynamo):
    graphs, model = [], qwen.load()
    compiling = CompileConfig(backend=lambda graph, _, **__: graphs.append(graph) or graph, fullgraph=True)
    compiling._compile_all_devices = True
    with warns_once(model, "static"):
        for _ in range(2):
            output = model.generate(qwen.input_ids, cache_implementation="static", compile_config=compiling, **GREEDY)
            assert torch.equal(output[:, -16:], qwen.greedy)
    assert len(graphs) == 1
    assert "15 steps were eager, because cache_implementation is 'static', for which transformers" in explain(model)


def test_embeddings_as_input(qwen):
    embeddings = qwen.twin.get_input_embeddings()(prompt(9)).detach()
    assert_same_generation(qwen.model, qwen.twin, None, inputs_embeds=embeddings)
    assert tally(qwen.model) == (15, {})
    assert (last_request(qwen.model).on_engine, last_request(qwen.model).eager_prompt) == (True, None)


@pytest.mark.parametrize(
    ("has_ids", "penalty", "on_engine"), [(False, 1.0, True), (True, 1.3, True), (False, 1.3, False)]
)
def test_embeddings_are_prefilled_in_chunks_and_never_share_a_prefix(qwen, has_ids, penalty, on_engine):
    ids = prompt(300)
    inputs = {"input_ids": ids} if has_ids else {}
    for seed in (1, 2):
        embeddings = qwen.twin.get_input_embeddings()(prompt(300, seed=seed)).detach()
        options = GREEDY | inputs | {"inputs_embeds": embeddings, "repetition_penalty": penalty}
        assert torch.equal(qwen.model.generate(**options), qwen.twin.generate(**options))
        assert (last_request(qwen.model).on_engine, last_request(qwen.model).cached) == (on_engine, 0)


def test_padded_rows_of_embeddings(qwen):
    embeddings = qwen.twin.get_input_embeddings()(prompt(9, batch=3)).detach()
    mask = (torch.arange(9) >= torch.tensor([[0], [8], [3]])).long()
    assert_same_generation(qwen.model, qwen.twin, None, inputs_embeds=embeddings, attention_mask=mask)
    assert last_request(qwen.model).on_engine


def test_the_sizes_of_a_batch_and_of_the_cache_are_options(qwen):
    model = qwen.load(cache_tokens=64, max_batch=2, max_prefill_tokens=5)
    assert qwen.continues(model)
    with pytest.raises(torch.OutOfMemoryError, match="The KV cache holds 64 tokens"):
        model.generate(prompt(65), **GREEDY)
    assert accelerate_awq(model).generate(prompt(65), **GREEDY).shape[1] == 81
    with pytest.raises(ValueError, match=r"max_batch is 0. Give a whole number of 1 or more"):
        accelerate_awq(model, max_batch=0)
    with pytest.raises(TypeError, match=r"There is no option 'speculative'. Choose from mode, "):
        accelerate_awq(model, speculative=True)


def test_a_checkpoint_s_own_use_cache_false_does_not_slow_it(qwen, monkeypatch):
    monkeypatch.setattr(qwen.model, "generation_config", GenerationConfig(use_cache=False, pad_token_id=0))
    assert qwen.continues(qwen.model)
    assert tally(qwen.model) == (15, {})


def test_stop_strings_a_streamer_and_a_custom_processor_stay_compiled(qwen):
    tokenizer, expected = number_tokenizer(512), qwen.greedy[0].tolist()
    tokenizer.add_tokens("abcdef")  # transformers spells each token after this one
    streamer, seen = TextIteratorStreamer(tokenizer, skip_prompt=True), []
    options = {"tokenizer": tokenizer, "stop_strings": [str(expected[5])], **GREEDY}
    watch = [lambda ids, scores: seen.append(ids.shape[1]) or scores]
    output = qwen.model.generate(qwen.input_ids, streamer=streamer, logits_processor=watch, **options)
    assert torch.equal(output, qwen.twin.generate(qwen.input_ids, **options))
    assert list(map(int, "".join(streamer).split())) == expected[: len(seen)]
    assert 1 < len(seen) <= 6
    assert tally(qwen.model) == (len(seen) - 1, {})


def test_all_that_a_request_returns_equals_the_twin_s_and_survives_the_next(qwen):
    model = qwen.load(attn_implementation="eager")
    options = {"return_dict_in_generate": True, "output_scores": True, "repetition_penalty": 1.2, **GREEDY}
    for extras in ({}, {"output_hidden_states": True, "output_attentions": True}):
        with warns_once(model, "does not take output_") if extras else nullcontext():
            actual, expected = (each.generate(prompt(9), **options, **extras) for each in (model, twin_of(model)))
            model.generate(prompt(20, seed=1), **options, **extras)
        for output in (actual, expected):
            output[CACHE_ARGUMENT] = [(layer.keys, layer.values) for layer in output[CACHE_ARGUMENT].layers]
        torch.testing.assert_close(dict(actual), dict(expected), atol=2e-3, rtol=0)


@pytest.mark.parametrize("batch", [1, 5])
def test_log_probabilities_equal_those_of_one_teacher_forced_pass(qwen, batch):
    options = {"do_sample": True, "max_new_tokens": 20, "eos_token_id": None, "output_logits": True}
    output = qwen.model.generate(prompt(6, batch), return_dict_in_generate=True, **options)
    assert tally(qwen.model) == (19, {})
    forced = qwen.model(output.sequences[:, :-1]).logits[:, 5:].detach()
    torch.testing.assert_close(torch.stack(output.logits, 1).log_softmax(-1), forced.log_softmax(-1), atol=1e-3, rtol=0)


def test_a_plain_forward_takes_labels_and_any_mask(qwen):
    ids, padding = prompt(8, 2), torch.arange(8) >= torch.tensor([[0], [3]])
    square = torch.ones(8, 8, dtype=torch.bool).tril() & padding[:, None, None]
    labels = ids.where(torch.arange(8) > 3, -100)
    for mask in (None, padding.long(), square):
        actual, expected = (each(ids, attention_mask=mask, labels=labels).loss for each in (qwen.model, qwen.twin))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, RuntimeError])
def test_no_state_leaks_from_one_request_to_the_next(qwen, error):
    def disturb(input_ids, scores):
        if error and input_ids.shape[1] == 44:
            raise error
        return scores

    options = {"output_logits": True, "return_dict_in_generate": True, **GREEDY}
    first = qwen.model.generate(prompt(9), **options)
    mask = (torch.arange(40) > 5).long()[None]
    try:
        qwen.model.generate(prompt(40, seed=1), attention_mask=mask, logits_processor=[disturb], **GREEDY)
        assert error is None
    except (KeyboardInterrupt, RuntimeError) as raised:
        assert type(raised) is error  # noqa: PT017
    assert all(map(torch.equal, qwen.model.generate(prompt(9), **options).logits, first.logits))


def test_threads_at_once(qwen):
    prompts = [prompt(5 + index, seed=index) for index in range(4)]
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda tokens: qwen.model.generate(tokens, **GREEDY), prompts))
    assert all(
        torch.equal(out, qwen.twin.generate(tokens, **GREEDY)) for out, tokens in zip(outputs, prompts, strict=True)
    )


def test_inference_mode_may_come_and_go(qwen):
    model = qwen.load()
    with torch.inference_mode():
        assert qwen.continues(model)
    assert qwen.continues(model)
    assert compilations(model) == STEP_GRAPHS


def test_autocast(qwen):
    with torch.autocast("cpu", torch.float16), warns_once(qwen.model, "autocast is on"):
        assert qwen.error(qwen.model) < 0.05
        assert qwen.continues(qwen.model)
    assert tally(qwen.model) == (0, {"autocast is on": 15})


def test_changes_to_the_model_reach_the_graph():
    model = accelerate_awq(tiny("llama"))
    model.generate(prompt(4), **GREEDY)
    layer = model.model.layers[1]
    layer.mlp.up_proj.weight = torch.nn.Parameter(layer.mlp.up_proj.weight.flip(0))
    layer.input_layernorm.variance_epsilon = 0.5
    assert_same_generation(model, twin_of(model), prompt(4))
    model.to(torch.float64)
    assert_same_generation(model, twin_of(model), prompt(4))
    assert tally(model) == (15, {})

    calls = []
    layer.register_forward_hook(lambda *_: calls.append(1))
    with warns_once(model, "has a forward hook"):
        model.generate(prompt(4), **GREEDY)
    assert len(calls) == 16
    assert tally(model) == (0, {"model.layers.1 has a forward hook": 15})


def test_a_step_that_cannot_be_traced_warns_once_and_is_still_right():
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum().item() > 0 else -x

    model = tiny("llama")
    model.model.layers[0].mlp.act_fn = Branching()
    twin = twin_of(model)
    with pytest.warns(FallbackWarning, match="could not be compiled"):
        assert_same_generation(accelerate_awq(model), twin, prompt(4))
    assert_same_generation(model, twin, prompt(4))
    assert "the decode step is eager, because the step could not be compiled" in explain(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_and_independent(qwen, duplicate):
    model = qwen.load()
    assert qwen.continues(model)
    other = duplicate(model)
    assert other.generate.model is other
    assert qwen.continues(other)
    assert tally(other) == (15, {})


def test_a_deleted_model_is_freed(qwen):
    model = qwen.load()
    assert qwen.continues(model)
    references = [weakref.ref(item) for item in (model, model.lm_head.weight, model.model.layers[0].mlp.up_proj.words)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_explain_disturbs_nothing(qwen):
    assert qwen.continues(qwen.model)
    state = torch.get_rng_state()
    assert tally(qwen.model) == (15, {})
    assert f"last request {last_request(qwen.model).compiled} compiled steps, 0 eager" in explain(qwen.model)
    assert torch.equal(torch.get_rng_state(), state)
    assert "has not been called" in explain(qwen.twin)


def test_bad_arguments_leave_the_model_as_it_was(qwen):
    model = tiny("llama")
    with pytest.raises(ValueError, match=r"'fastest' is unknown\. Choose from default"):
        accelerate_awq(model, mode="fastest")
    assert "generate" not in vars(model)
    with pytest.raises(TypeError, match=r"load\(name\)"):
        accelerate_awq("Qwen/Qwen2.5-0.5B-Instruct-AWQ")
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        accelerate_awq(AutoModel.from_config(AutoConfig.for_model("t5", d_model=8, num_layers=1, vocab_size=8)))
