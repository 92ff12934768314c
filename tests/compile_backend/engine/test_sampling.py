"""Our choice of a token against transformers' processors and `multinomial`."""

import pytest
import torch
import transformers as hf

from accelerate_awq.engine import FOREVER, Bias, SamplingParams
from accelerate_awq.engine.execution.inputs import InputBuffers
from accelerate_awq.engine.execution.sampler import Sampler
from accelerate_awq.engine.execution.shapes import BatchShape
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.generation.rules import sampling_params
from support.models import sequence

CPU = torch.device("cpu")
VOCABULARY = 8192
SEEN = torch.arange(0, 40, 3)[None]
SETTINGS = {
    "Qwen's": (
        [
            hf.RepetitionPenaltyLogitsProcessor(1.1),
            hf.TemperatureLogitsWarper(0.7),
            hf.TopKLogitsWarper(20),
            hf.TopPLogitsWarper(0.8),
        ],
        20,
    ),
    "a minimum length": ([hf.MinNewTokensLengthLogitsProcessor(10, 9, [0, 1]), hf.TopKLogitsWarper(5)], 5),
    "min-p and typical": ([hf.TopKLogitsWarper(50), hf.MinPLogitsWarper(0.1), hf.TypicalLogitsWarper(0.7)], None),
    "top-p alone": ([hf.TemperatureLogitsWarper(0.8), hf.TopPLogitsWarper(0.9)], None),
    "a wide nucleus": ([hf.TemperatureLogitsWarper(1.6), hf.TopPLogitsWarper(0.9)], None),
    "temperature alone": ([hf.TemperatureLogitsWarper(0.9)], None),
    "a reward": ([hf.RepetitionPenaltyLogitsProcessor(0.8), hf.TopKLogitsWarper(9)], None),
    "a custom processor": ([lambda ids, scores: scores.roll(1, 1), hf.TopKLogitsWarper(9)], None),
}


def logits():
    scores = torch.randn(1, VOCABULARY, generator=torch.Generator().manual_seed(0)) - 6
    scores[0, :40] = torch.linspace(6, 1, 40)
    return scores


def params(processors, do_sample=True):
    return sampling_params(processors, do_sample, SEEN.shape[1], [0], VOCABULARY)


def choose(seqs, scores, in_place=False):
    batch = [Scheduled(seq, len(seq.token_ids) - 1, len(seq.token_ids), 1) for seq in seqs]
    inputs = InputBuffers(BatchShape.of(batch), [], CPU)
    inputs.fill(batch)
    step = Sampler(CPU, False).prepare(batch, inputs, is_captured=False)
    step.sample(scores if in_place else scores.expand(len(seqs), -1).clone())
    return torch.tensor([token.id for token in step.fetch()()])


def draws(processors, scores, count):
    seqs = [sequence(SEEN[0].tolist(), sampling=params(processors), seed=seed) for seed in range(count)]
    return torch.cat([choose(seqs[start : start + 500], scores) for start in range(0, count, 500)])


def surprise(tokens, shares):
    """Chi-squared over its degrees of freedom, with rare tokens in one bin: about 1 if `shares` is the distribution."""
    counts, expected = torch.bincount(tokens, minlength=VOCABULARY).double(), shares.double() * len(tokens)
    assert counts[shares == 0].sum() == 0
    rare = expected < 10
    counts, expected = (torch.cat((n[~rare], n[rare].sum()[None] + 1e-9)) for n in (counts, expected))
    return float(((counts - expected) ** 2 / expected).sum() / (len(counts) - 1))


@pytest.mark.parametrize("name", SETTINGS)
def test_the_distribution_is_transformers(name):
    processors, ranks = SETTINGS[name]
    shares = hf.LogitsProcessorList(processors)(SEEN, logits()).softmax(-1)[0]
    assert surprise(draws(processors, logits(), 4000), shares) < 2.5
    assert params(processors).num_deciding_logits == (ranks or FOREVER)


def test_the_statistic_notices_a_temperature_that_is_a_little_off():
    shares = hf.TopKLogitsWarper(20)(SEEN, logits() / 0.7).softmax(-1)[0]
    assert surprise(draws([hf.TemperatureLogitsWarper(0.85), hf.TopKLogitsWarper(20)], logits(), 4000), shares) > 2.5


@pytest.mark.parametrize("ties", [3, 30])
def test_all_that_tie_with_the_kth_stay_in(ties):
    scores = logits() - 20
    scores[0, 100], scores[0, 200 : 200 + 100 * ties : 100] = 1.0, 0.5
    assert len(draws([hf.TopKLogitsWarper(2)], scores, 1000).unique()) == 1 + ties


def test_greedy_takes_the_first_of_equals():
    scores = logits().repeat(2, 1)
    scores[0, [7000, 300, 310]] = scores[1, [8191]] = 9.0
    assert choose([sequence([1]), sequence([1])], scores).tolist() == [300, 8191]


@pytest.mark.parametrize("settings", [(1.3,), (0.7,), (1.3, 2)], ids=str)
def test_a_penalty_gives_transformers_scores_to_the_bit(settings):
    processor, scores = hf.RepetitionPenaltyLogitsProcessor(*settings), logits().repeat(2, 1) - 3
    scores[0, :3] = torch.tensor([-torch.inf, torch.finfo().min, 0])
    ids = torch.stack((torch.arange(12) % 5, torch.arange(12) * 7))
    expected = processor(ids, scores.clone())
    choose([sequence(row, sampling=params([processor])) for row in ids.tolist()], scores, in_place=True)
    assert torch.equal(scores, expected)


def test_each_row_samples_from_its_own_distribution():
    scores, rows = torch.tensor([2.0, 1.0, 0.0, -1.0]), 3000
    openai = SamplingParams(1.0, biases=(Bias(3, 3.0),), frequency_penalty=0.5, presence_penalty=1.0)
    expected = {
        SamplingParams(2.0): (scores / 2).softmax(0),
        SamplingParams(1.0, top_k=2): scores.where(scores > 0, -torch.inf).softmax(0),
        openai: torch.tensor([0.0, 1.0, 0.0, 2.0]).softmax(0),
    }
    seqs = [sequence([1], sampling=sampling, seed=seed) for seed in range(rows) for sampling in expected]
    for seq in seqs:
        seq.token_ids.extend([0, 0])
    for own, shares in zip(choose(seqs, scores).view(rows, -1).T, expected.values(), strict=True):
        torch.testing.assert_close(own.bincount(minlength=4) / rows, shares, atol=0.03, rtol=0)
