"""What a recorded step computes beyond its own tokens, and what a draft is taken to cost."""

import pytest
import torch

from accelerate_awq.custom_ops.devices import gpu
from accelerate_awq.engine import engine
from accelerate_awq.engine.batch import BatchShape
from accelerate_awq.engine.sequence import Sequence, StopRules
from support.graphs import simulated_graphs
from support.models import STEP_GRAPHS, engine_of, prompt

MAX_SEQS, BUDGET, _ = engine._ACCELERATOR_SIZES


def near_edges(most):
    """Every small count, and those around each multiple of 16, where the larger buckets end."""
    return [count for count in range(1, most + 1) if count <= 64 or count % 16 in (0, 1, 2, 3)]


def steps(unfinished=(0, 1, 2)):
    """Recorded shapes of answers and prompts, some of them unfinished, and those of drafts."""
    for tokens in near_edges(BUDGET + MAX_SEQS):
        for seqs in near_edges(min(tokens, MAX_SEQS)):
            if not BatchShape(tokens, seqs, seqs, 2).is_worth_recording:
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
    with simulated_graphs(), qwen.load().generate.engines.session() as session:
        session.engine.scheduler.max_num_seqs = 64
        for _ in range(3):  # recorded, checked, replayed
            seqs = [Sequence(text, stop=StopRules(8)) for text in texts]
            session.add(seqs[:answers])
            for seq in seqs[answers:]:
                session.engine.step()
                session.add([seq])
            session.engine.complete(seqs)
            assert [seq.token_ids.tolist() for seq in seqs] == expected
        assert session.engine.runner.num_compiled <= STEP_GRAPHS + (answers > 16)  # a CPU's head differs beyond


def test_on_an_accelerator_a_long_prompt_is_replayed_in_chunks_of_2048(qwen, monkeypatch):
    monkeypatch.setattr(engine, "_CPU_SIZES", engine._ACCELERATOR_SIZES)
    with simulated_graphs():
        model = qwen.load()
        model.generate(prompt(2048 + 1100), max_new_tokens=1, do_sample=False)
        assert [shape.tokens for shape, *_ in engine_of(model).runner.replays._recordings] == [2048, 1280]
