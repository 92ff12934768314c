"""When kernels are built and tuned on an H100, by Triton's own keys, and how the server shares out a card's memory."""

import json

import pytest
import torch

from accelerate_awq.engine import memory
from accelerate_awq.serving import startup
from support.graphs import simulated_graphs
from support.processes import run_python

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def life(tmp_path_factory):
    return json.loads(run_python("-m", "support.builds", ACCELERATE_AWQ_CACHE=tmp_path_factory.mktemp("cache")).stdout)


def test_a_7b_model_s_first_answer_builds_few_kernels_and_a_later_process_none(life):
    assert 20 < len(life["first request"]["built"]) <= 40 - 3  # test_compiled_only.py finds three of Inductor's
    assert life["later process"] == {"built": [], "timed": 0}


def test_no_size_of_prompt_or_batch_builds_or_times_a_kernel_once_the_server_is_warm(life):
    assert life["warm-up"]["timed"] > 0
    assert life["serving"] == {"built": [], "timed": 0}


def test_the_server_s_cache_leaves_room_for_its_largest_step(qwen, monkeypatch):
    monkeypatch.setattr(memory.CacheLimits, "available_bytes", lambda self: 16 << 20)
    monkeypatch.setattr(startup, "_warm_up", lambda *_: None)
    monkeypatch.setattr(startup, "peak_bytes", lambda device, work: work() or 7 << 20)
    with simulated_graphs(), qwen.load().generate.engines.session() as session:
        limits, block_bytes = session.engine.limits, session.engine.runner.cache.block_bytes
        room = (16 - 2 * 7) << 20
        with pytest.raises(torch.OutOfMemoryError, match="Ask for fewer tokens, or a smaller batch"):
            startup.prepare([session], 8, (room // block_bytes + 1) * 16, None)
        startup.prepare([session], 8, None, None)
        assert room - block_bytes < limits.fixed * block_bytes <= room


def test_the_server_records_its_largest_sampled_step_first_and_keeps_it(qwen):
    with simulated_graphs(), qwen.load().generate.engines.session() as session:
        startup.prepare([session], 8, None, None)
        budget = session.engine.scheduler.token_budget
        (first, sampler, _), *later = session.engine.runner.replays._recordings
    assert (first.tokens, sampler.rows) == (budget, 8)
    assert sampler.cuts
    assert sampler.history
    assert [shape.tokens for shape, sampler, _ in later if not sampler.cuts] == [8, 6, 4, 3, 2, 1]
