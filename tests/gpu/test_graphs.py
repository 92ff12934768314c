"""Recording and replay, on a CPU that imitates CUDA graph trees."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from accelerate_awq import accelerate_awq, explain
from accelerate_awq.custom_ops.devices import Device
from accelerate_awq.custom_ops.notices import FallbackWarning
from accelerate_awq.decoding import graph
from accelerate_awq.decoding.engine import Engine
from support.graphs import simulated_graphs
from support.models import GREEDY, Sample, assert_same_generation, compilations, prompt, tally, tiny, twin_of


@pytest.fixture(scope="module")
def shared():
    with simulated_graphs() as trees:
        sample = Sample("qwen2-gemm")
        assert sample.continues(sample.model)
        yield sample, trees


def bucket(model):
    return Engine.of(model).last_request.prompt_bucket


class TestOneModel:
    def test_each_token_is_one_marked_replay(self, shared):
        sample, trees = shared
        for _ in range(3):
            sample.continues(sample.model)
        before = trees.recorded, trees.replayed
        assert sample.continues(sample.model)
        assert (trees.recorded, trees.replayed) == (before[0], before[1] + 16)  # the prompt, and 15 steps
        assert trees.unmarked == 0
        assert "replayed as a simulated graph" in explain(sample.model)
        assert explain(sample.model).endswith("fallbacks    none")

    def test_short_prompts_are_padded_to_a_bucket_and_long_ones_are_eager(self, shared):
        sample, _ = shared
        for length, padded in ((1, 16), (16, 16), (17, 32), (100, 128), (256, 256), (257, None), (5, 16)):
            for seed in range(4):
                assert_same_generation(sample.model, sample.twin, prompt(length, seed=seed), max_new_tokens=2)
            assert bucket(sample.model) == padded
        assert Engine.of(sample.model).prompt_step.compilations == 1

    def test_twelve_buckets_compile_nothing_and_are_recorded_once(self, shared):
        sample, trees = shared
        shapes = [(batch, length) for batch in (9, 5, 4, 3, 2, 1) for length in (250, 10)]

        def run_all():
            for batch, length in shapes:
                mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long()
                options = {"attention_mask": mask, "max_new_tokens": 9, "eos_token_id": None}
                assert_same_generation(sample.model, sample.twin, prompt(length, batch) * mask, **options)
                assert tally(sample.model) == (8, {})

        sample.model.generate(prompt(9, batch=2), **GREEDY)  # transformers 5.17 makes batch 1 a graph of its own
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(4):
                run_all()
            recorded = trees.recorded
            run_all()
        assert trees.recorded == recorded >= 12
        assert compilations(sample.model) <= 2

    def test_beams_reorder_a_padded_batch(self, shared):
        sample, _ = shared
        assert_same_generation(sample.model, sample.twin, prompt(9), num_beams=5)
        assert tally(sample.model) == (15, {})

    def test_every_caller_s_graphs_run_on_one_thread(self, shared):
        sample, trees = shared
        with ThreadPoolExecutor(2) as pool:
            assert all(pool.map(lambda _: sample.continues(sample.model), range(4)))
        assert len(trees.threads) == 1
        assert threading.current_thread() not in trees.threads

    def test_an_interrupted_request_keeps_the_recordings_valid(self, shared):
        def interrupt(input_ids, scores):
            if input_ids.shape[1] == 12:
                raise KeyboardInterrupt
            return scores

        sample, trees = shared
        for _ in range(4):
            sample.continues(sample.model)
        with pytest.raises(KeyboardInterrupt):
            sample.model.generate(prompt(9), logits_processor=[interrupt], **GREEDY)
        recorded = trees.recorded
        assert sample.continues(sample.model)
        assert trees.recorded == recorded

    def test_beyond_the_bound_new_shapes_are_called_directly(self, shared, monkeypatch):
        sample, trees = shared
        monkeypatch.setattr(graph, "MAX_RECORDINGS", 1)
        recorded = trees.recorded
        assert_same_generation(sample.model, sample.twin, prompt(9, batch=20))
        assert trees.recorded == recorded
        assert "further shapes are called directly" in explain(sample.model)


def test_ten_models_all_stay_compiled():
    models = [accelerate_awq(tiny("llama", num_hidden_layers=1, intermediate_size=64 + 8 * n)) for n in range(10)]
    for model in models * 2:
        model.generate(prompt(4), **GREEDY)
        assert tally(model) == (15, {})
    assert [compilations(model) for model in models] == [1] * 10


@pytest.mark.parametrize("frozen", ["position", "position_ids", "input_ids"])
def test_the_self_check_catches_a_frozen_input(qwen, frozen):
    def freeze(module, args):
        # For one token, the cache's slots and the position are one tensor.
        names = [
            node.name.rstrip("_").replace("_slots", "_position") for node in module.graph.find_nodes(op="placeholder")
        ]
        return [x.clone() if name.endswith(f"_{frozen}") else x for name, x in zip(names, args, strict=True)]

    with simulated_graphs(freeze):
        model = qwen.load()
        with pytest.warns(FallbackWarning, match="in its self-check") as warnings:
            assert qwen.continues(model)
        assert sum("the decode step" in str(warning.message) for warning in warnings) == 1
        assert qwen.continues(model)
        assert tally(model) == (15, {})
        assert "the decode step is called directly, because in its self-check" in explain(model)


def test_a_recording_that_fails_is_survived(qwen):
    def refuse(module, args):
        raise RuntimeError("operation not permitted when stream is capturing")

    with simulated_graphs(refuse), pytest.warns(FallbackWarning, match="not permitted"):
        assert qwen.continues(qwen.load())


def test_a_fused_graph_that_is_wrong_by_itself_gives_way_to_eager_steps():
    from accelerate_awq.custom_ops.devices import Kernel, Kernels
    from accelerate_awq.custom_ops.reference import norm_gated

    kernels = Kernels("wrong", {"norm_gated": Kernel(lambda *args: -norm_gated(*args))})
    with simulated_graphs(device=Device("wrong", bool, load_kernels=lambda: kernels)):
        model = tiny("llama")
        twin = twin_of(model)
        with pytest.warns(FallbackWarning, match="in its self-check it gave logits"):
            assert_same_generation(accelerate_awq(model), twin, prompt(4))
        assert tally(model)[0] == 0


def test_a_model_generates_greedy_through_the_triton_kernels(tmp_path, monkeypatch):
    """The same passes, graphs, tuner and kernels as on a GPU. Nothing is first met inside a recording."""
    pytest.importorskip("triton")
    from accelerate_awq.custom_ops.devices.gpu import CUDA
    from accelerate_awq.custom_ops.triton import families
    from accelerate_awq.custom_ops.triton.tilings import tilings
    from support.devices import TRITON_DEVICE, checking_bounds

    if TRITON_DEVICE != "cpu":
        pytest.skip("test_on_a_card.py does this without the interpreter")
    monkeypatch.setenv("ACCELERATE_AWQ_CACHE", str(tmp_path))
    # The interpreter's time goes by the number of blocks, so each takes more outputs here.
    monkeypatch.setattr(families, "tilings", lambda *job: [replace(tilings(*job)[0], outputs=512)])
    sample = Sample("qwen3-compressed-asym")
    with simulated_graphs(device=replace(CUDA)) as trees, checking_bounds():
        model = sample.load(dtype=torch.float16)
        assert sample.continues(model)
        report = explain(model)
    assert trees.replayed >= 12
    assert "kernels      Triton" in report
    assert all(f"tuned        {op} (" in report for op in ("norm_linears", "rotary_attention", "linear_residual"))
    assert report.endswith("fallbacks    none")
