"""When kernels are built and tuned on an H100, by Triton's own keys, and how the server shares out a card's memory."""

import json

import pytest
import torch

from accelerate_awq.engine import warm_up
from accelerate_awq.engine.kv_cache import sizing
from support.graphs import simulated_graphs
from support.models import open_engine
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
    monkeypatch.setattr(sizing.MemoryLimit, "available_bytes", lambda self: 16 << 20)
    monkeypatch.setattr(warm_up.WarmUp, "_run_every_size", lambda *_: None)
    monkeypatch.setattr(warm_up, "peak_bytes", lambda device, work: work() or 7 << 20)
    room = (16 - 2 * 7) << 20
    with simulated_graphs():
        model = qwen.load(max_batch=8)
        with open_engine(model) as engine:
            block_bytes = engine._model.cache.groups[0].block_bytes
            engine.warm_up_for_serving(None)
            assert room - block_bytes < engine.stats().cache_tokens // 16 * block_bytes <= room
        too_large = open_engine(model, cache_tokens=(room // block_bytes + 1) * 16)
        with too_large as engine, pytest.raises(torch.OutOfMemoryError, match="Ask for fewer tokens, or a smaller"):
            engine.warm_up_for_serving(None)


def test_the_server_records_its_largest_sampled_step_first_and_keeps_it(qwen):
    with simulated_graphs(), open_engine(qwen.load(max_batch=8)) as engine:
        engine.warm_up_for_serving(None)
        (first, sampler, _), *later = engine._runner.cuda_graphs._graphs
    assert (first.tokens, sampler.rows) == (256, 8)
    assert sampler.filters
    assert sampler.history
    assert [shape.tokens for shape, sampler, _ in later if not sampler.filters] == [8, 6, 4, 3, 2, 1]
