"""Drafts change how many steps an answer takes, and nothing else."""

from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import StoppingCriteria

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.engine import OutputKind, SamplingParams
from accelerate_awq.engine.spec_decode.ngram import NgramIndex
from support.architectures import tiny_architecture
from support.models import Tokens, last_request, open_engine, prompt, sequence, stop_tokenizer, tiny, twin_of


@pytest.fixture(scope="module")
def model():
    """Its answers soon repeat themselves, with slips."""
    return accelerate_awq(quantize(tiny("qwen2", initializer_range=0.03).half(), method="rtn"))


def both(model, call):
    return [call(accelerate_awq(model, speculate=speculate)) for speculate in (False, True)]


def answer(model, seq):
    with open_engine(accelerate_awq(model)) as engine:
        engine.add([seq])
        outputs = []
        while seq.finish_reason is None:
            outputs += engine.step()
    return [output.token for output in outputs]


def guesses(text, prompt_len, count=4, prediction=()):
    return [token for token, _ in islice(NgramIndex(prompt_len, prediction).continuation(text), count)]


def test_the_longest_match_is_followed_and_the_latest_wins_a_tie():
    assert guesses([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], 12, 2) == [4, 5]
    assert guesses([2, 3, 4, 9, 2, 3, 7, 8, 2, 3], 10, 2) == [7, 8]
    assert guesses([5, 1, 2, 1, 2], 1) == [1, 2, 1, 2]
    assert guesses([1, 2, 3], 3) == []


def test_a_prediction_is_followed_from_its_start_and_found_again_after_a_change():
    assert guesses([9, 9], 2, 9, prediction=[1, 2, 3]) == [1, 2, 3]
    assert guesses([9, 9, 1, 7, 3], 2, 9, prediction=[1, 2, 3, 4, 5]) == [4, 5]


def test_a_request_whose_guesses_fail_comes_to_doubt_them():
    failing = [token for index in range(40) for token in (1, 2, 100 + index)]
    chances = [next(NgramIndex(known).continuation([*failing, 1, 2]))[1] for known in (len(failing) + 2, 1)]
    assert chances[1] < chances[0] / 3


def test_it_is_on_by_default_and_reported(model):
    ids = prompt(8)
    plain, fast = both(model, lambda m: (m.generate(ids, max_new_tokens=96), last_request(m), explain(m)))
    assert torch.equal(plain[0], fast[0])
    assert (plain[1].compiled, plain[1].accepted) == (95, 0)
    assert fast[1].compiled + fast[1].accepted == 95 > 1.5 * fast[1].compiled
    assert "speculation  off, because speculate=False" in plain[2]
    assert f"{95 / fast[1].compiled:.2f} tokens a step in the last request" in fast[2]


class StopAt(StoppingCriteria):
    def __init__(self, length):
        self.length, self.seen = length, []

    def __call__(self, input_ids, scores, **_):
        self.seen.append(input_ids.shape[1])
        return torch.full((len(input_ids),), input_ids.shape[1] >= self.length)


SAMPLING = st.sampled_from(
    [
        {},
        {"repetition_penalty": 1.02},
        {"do_sample": True, "temperature": 0.05, "top_k": 5, "top_p": 0.9},
        {"do_sample": True, "temperature": 0.04, "top_k": 0, "min_p": 0.1, "repetition_penalty": 1.01},
    ]
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 99), st.integers(1, 3), SAMPLING, st.integers(4, 60), st.sampled_from("mesc"))
def test_an_answer_is_the_same_wherever_it_stops(model, seed, rows, sampling, stop, kind):
    """The prompt holds the answer up to the stop and beyond, so the stop often falls inside a draft."""
    torch.manual_seed(seed)
    ids = model.generate(prompt(6, rows, seed), max_new_tokens=40)
    torch.manual_seed(seed)
    whole = model.generate(ids, max_new_tokens=64, **sampling)[0, ids.shape[1] :].tolist()

    def run(model):
        streamer, criterion = Tokens(), StopAt(ids.shape[1] + stop)
        options = {
            "m": {"max_new_tokens": stop},
            "e": {"eos_token_id": whole[stop], "min_new_tokens": stop},
            "s": {"stop_strings": f"{whole[stop - 1]} {whole[stop]}", "tokenizer": stop_tokenizer()},
            "c": {"stopping_criteria": [criterion]},
        }[kind]
        torch.manual_seed(seed)
        options = {"max_new_tokens": 64, "return_dict_in_generate": rows == 1} | options | sampling
        output = model.generate(ids, streamer=streamer, **options)
        assert last_request(model).on_engine
        keys = output.past_key_values.layers[-1].keys.tolist() if rows == 1 else None
        return (output.sequences if rows == 1 else output).tolist(), streamer.chunks, criterion.seen, keys

    plain, fast = both(model, run)
    assert plain == fast


def test_generate_batch_gives_the_same_answers(model):
    prompts = [prompt(3 + index, seed=index)[0].tolist() for index in range(40)]

    def run(model):
        torch.manual_seed(0)
        outputs = model.generate_batch(prompts, max_new_tokens=40, do_sample=True, temperature=0.05)
        return [output.generated_tokens for output in outputs.values()]

    plain, fast = both(model, run)
    assert plain == fast


def test_a_prediction_saves_steps_and_changes_no_log_probability(model):
    def run(prediction):
        sampling = SamplingParams(1.0, presence_penalty=0.5, frequency_penalty=0.2, top_logprobs=3)
        seq = sequence([5, 6, 7], 60, sampling, seed=3, prediction=tuple(prediction))
        return answer(model, seq), seq.stats.num_steps

    tokens, steps = run([])
    predicted = [token.id for token in tokens]
    predicted[20] += 1
    same, fewer = run(predicted)
    assert same == tokens
    assert fewer < steps / 3


class Pattern:
    """Allows odd tokens at every fifth place, and forces a 2 at the others."""

    def __init__(self):
        self.length = 0

    def allowed(self, place):
        return np.arange(256) == 2 if place % 5 else np.arange(256) % 2 == 1

    def bitmask(self, draft):
        masks = [self.allowed(self.length)]
        while len(masks) <= len(draft) and masks[-1][draft[len(masks) - 1]]:
            masks.append(self.allowed(self.length + len(masks)))
        return np.packbits(masks, axis=1, bitorder="little").view(np.int32)

    def accept(self, token_id):
        assert self.allowed(self.length)[token_id]
        self.length += 1

    def forced(self):
        return [2] * (-self.length % 5)


def test_what_a_grammar_forces_is_drafted(model):
    seq = sequence([5, 6, 7], 40, SamplingParams(1.0), seed=1, grammar=Pattern())
    answer(model, seq)
    assert (seq.finish_reason, seq.request.grammar.length) == ("length", 40)
    assert seq.stats.num_steps <= 12


def test_a_prompt_is_scored_as_by_the_twin(model):
    ids = prompt(150)
    seq = sequence(ids[0].tolist(), 1, SamplingParams(top_logprobs=2), output=OutputKind.PROMPT_LOGPROBS)
    answer(model, seq)
    expected = twin_of(model).float()(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    assert [token.id for token in seq.prompt_logprobs] == ids[0, 1:].tolist()
    torch.testing.assert_close(torch.tensor([x.logprob for x in seq.prompt_logprobs]), expected, atol=0.02, rtol=0)


def test_a_full_batch_and_a_text_without_repeats_get_no_drafts(model):
    def drafts(texts):
        with open_engine(accelerate_awq(model)) as engine:
            seqs = [sequence(text) for text in texts]
            return list(engine._speculator.drafts(seqs).values())

    repeating = list(range(30)) + list(range(20))
    assert drafts([repeating])[0][:2] == (20, 21)
    assert drafts([repeating] * 32) == drafts([list(range(50))]) == []
    assert drafts([repeating, [*range(100, 120), 19]]) == drafts([repeating, [100]])  # nor from another's text


def test_it_is_off_where_more_rows_could_round_differently():
    report = explain(accelerate_awq(tiny("llama", num_hidden_layers=1, hidden_act="mish")))
    assert "speculation  off, because a step with more rows would round differently" in report


def test_gemma_4_has_its_norms_fused_and_drafts():
    model = accelerate_awq(quantize(tiny_architecture("gemma4_text").half(), method="rtn"))
    plain, fast = both(model, lambda m: m.generate(prompt(4).repeat(1, 9), max_new_tokens=40, eos_token_id=None))
    assert torch.equal(plain, fast)
    assert last_request(model).accepted > 0
