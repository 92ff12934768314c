"""What a recorded step computes beyond its own tokens, and what a draft is taken to cost."""

import pytest
import torch

from accelerate_awq.custom_ops.devices import gpu
from accelerate_awq.engine.execution.shapes import BatchShape
from support.graphs import simulated_graphs
from support.models import STEP_GRAPHS, engine_of, open_engine, prompt, sequence

MAX_SEQS, BUDGET = 256, 2048  # an accelerator's


def near_edges(most):
    """Every small count, and those around each multiple of 16, where the larger buckets end."""
    return [count for count in range(1, most + 1) if count <= 64 or count % 16 in (0, 1, 2, 3)]


def steps(unfinished=(0, 1, 2)):
    """Recorded shapes of answers and prompts, some of them unfinished, and those of drafts."""
    for tokens in near_edges(BUDGET + MAX_SEQS):
        for seqs in near_edges(min(tokens, MAX_SEQS)):
            if not BatchShape(tokens, seqs, seqs, 2).is_worth_capturing:
                break
            # Only the prompt that has used up the budget can be cut to one token.
            counts = {seqs - count for count in unfinished if count <= min(seqs, tokens - seqs + 1)}
            for logits in counts | ({tokens} if tokens <= 16 else set()):
                yield BatchShape(tokens, seqs, logits, 2)


def test_from_32_tokens_on_padding_adds_at_most_half_to_tokens_and_to_logits():
    for real in steps(unfinished=(0, 1, 2, 3, 40)):
        padded = real.padded(reads_whole_table=False)
        assert all(room >= needed for room, needed in zip(padded, real, strict=True)), real
        assert (padded.tokens == padded.seqs) == (real.tokens == real.seqs), real
        assert real.tokens == real.seqs or padded.seqs > real.seqs, real
        if real.tokens >= 32:
            assert padded.tokens <= 1.5 * real.tokens, real
            assert padded.logits <= 1.5 * max(real.logits, 1), real


def test_a_server_has_fewer_than_200_shapes_for_a_width_of_table():
    assert len({real.padded(reads_whole_table=False) for real in steps()}) < 200


def test_a_prompt_that_joins_64_answers_makes_96_tokens_and_96_logits():
    padded = BatchShape(64 + 20, 65, 65, 2).padded(reads_whole_table=False)
    assert (padded.tokens, padded.logits) == (96, 96)


def test_drafts_of_up_to_8_rows_share_one_step_of_8_tokens():
    shapes = {BatchShape(rows, seqs, rows, 2).padded(False) for rows in range(2, 9) for seqs in range(1, rows)}
    assert [(shape.tokens, shape.logits) for shape in shapes] == [(8, 8)]


def test_the_first_row_of_a_draft_is_the_dear_one():
    costs = [gpu._ROW_COST.of(rows, weight=1) for rows in range(1, 9)]
    assert costs[0] == 1
    assert costs[1] - costs[0] > costs[7] - costs[1] > 0


@pytest.mark.parametrize("answers", [1, 33])
def test_answers_and_the_prompts_that_join_them_get_their_own_tokens(qwen, answers):
    texts = [prompt(length, seed=seed)[0].tolist() for seed, length in enumerate([3] * answers + [2, 9, 30, 300])]
    expected = [qwen.twin.generate(torch.tensor([x]), max_new_tokens=8, do_sample=False)[0].tolist() for x in texts]
    with simulated_graphs(), open_engine(qwen.load(max_batch=64)) as engine:
        for _ in range(3):  # recorded, checked, replayed
            seqs = [sequence(text, 8) for text in texts]
            engine.add(seqs[:answers])
            for seq in seqs[answers:]:
                engine.step()
                engine.add([seq])
            engine.complete(seqs)
            assert [seq.token_ids.tolist() for seq in seqs] == expected
        assert engine._model.num_compiled <= STEP_GRAPHS + (answers > 16)  # a CPU's head differs beyond


def test_on_an_accelerator_a_long_prompt_is_replayed_in_chunks_of_2048(qwen):
    with simulated_graphs():
        model = qwen.load(max_prefill_tokens=BUDGET)
        model.generate(prompt(2048 + 1100), max_new_tokens=1, do_sample=False)
        sizes = [shape.tokens for shape, *_ in engine_of(model)._runner.cuda_graphs._graphs]
    assert sizes == [2048, 1280, 16]  # the last, after its full blocks, is the step that a repeated call takes
