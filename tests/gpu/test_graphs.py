"""Recording and replay, on a CPU that imitates CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

from accelerate_awq import accelerate_awq, explain, release_graphs
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.devices import Device
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from support.graphs import simulated_graphs
from support.models import (
    GREEDY,
    STEP_GRAPHS,
    Sample,
    assert_same_generation,
    compilations,
    engine_of,
    prompt,
    tally,
    tiny,
    twin_of,
)


@pytest.fixture(scope="module")
def shared():
    with simulated_graphs() as graphs:
        sample = Sample("qwen2-gemm")
        assert sample.continues(sample.model)
        yield sample, graphs


class TestOneModel:
    def test_each_token_is_one_replay(self, shared):
        sample, graphs = shared
        for _ in range(3):
            sample.continues(sample.model)
        before = graphs.recorded, graphs.replayed
        assert sample.continues(sample.model)
        assert (graphs.recorded, graphs.replayed) == (before[0], before[1] + 16)  # the prompt, and 15 steps
        assert f"compiled, {graphs.recorded} recorded" in explain(sample.model)
        assert explain(sample.model).endswith("fallbacks    none")

    def test_prompts_of_any_length_are_replayed_from_a_few_recordings(self, shared):
        sample, graphs = shared
        for seed in range(3):
            recorded, replayed = graphs.recorded, graphs.replayed
            for length in range(2, 128, 5):
                assert_same_generation(sample.model, sample.twin, prompt(length, seed=seed), max_new_tokens=1)
        assert graphs.recorded == recorded <= 2 * 7 + 1  # of prompts, with the sampler and without, and of decoding
        assert graphs.replayed - replayed == 2 * 26

    def test_twelve_buckets_compile_nothing_and_are_recorded_once(self, shared):
        sample, graphs = shared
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
            recorded = graphs.recorded
            run_all()
        assert graphs.recorded == recorded >= 12
        assert compilations(sample.model) <= 2

    def test_short_prompts_share_one_replay_and_no_prompt_goes_to_torch_s_attention(self, shared, monkeypatch):
        """For each new length, that would have cuDNN make a plan."""
        sample, graphs = shared
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
        sample.model.generate(prompt(1100), max_new_tokens=1)
        for seed in range(3):
            prompts = [prompt(length, seed=seed)[0].tolist() for length in range(2, 14)]
            with graphs.counting() as counts:
                results = sample.model.generate_batch(prompts, max_new_tokens=1, do_sample=False)
        assert counts["replays"] == 1
        assert [len(result.generated_tokens) for result in results.values()] == [1] * 12

    def test_no_number_of_moves_in_memory_uses_up_the_recordings(self, shared):
        sample, graphs = shared
        norm, first = sample.model.model.norm, graphs.recorded
        while graphs.recorded - first < 100:
            norm.weight.data = norm.weight.data.clone()
            sample.model.generate(prompt(1), max_new_tokens=1, do_sample=False)
        assert len(engine_of(sample.model)._runner.cuda_graphs) == 1
        replayed = graphs.replayed
        assert sample.continues(sample.model)
        assert graphs.replayed - replayed >= 12

    def test_released_graphs_are_recorded_again(self, shared):
        sample, graphs = shared
        assert sample.continues(sample.model)
        release_graphs()
        assert len(engine_of(sample.model)._runner.cuda_graphs) == 0
        recorded = graphs.recorded
        assert sample.continues(sample.model)
        assert graphs.recorded > recorded

    def test_torch_s_graph_trees_are_left_to_the_user_s_own_models(self, shared):
        _, graphs = shared
        assert graphs.options
        assert not any(options["triton.cudagraphs"] for options in graphs.options)

    def test_beams_reorder_a_padded_batch(self, shared):
        sample, _ = shared
        assert_same_generation(sample.model, sample.twin, prompt(9), num_beams=5)
        assert tally(sample.model) == (15, {})

    def test_threads_share_the_recordings(self, shared):
        sample, _ = shared
        with ThreadPoolExecutor(2) as pool:
            assert all(pool.map(lambda _: sample.continues(sample.model), range(4)))

    def test_an_interrupted_request_keeps_the_recordings_valid(self, shared):
        def interrupt(input_ids, scores):
            if input_ids.shape[1] == 12:
                raise KeyboardInterrupt
            return scores

        sample, graphs = shared
        for _ in range(4):
            sample.continues(sample.model)
        with pytest.raises(KeyboardInterrupt):
            sample.model.generate(prompt(9), logits_processor=[interrupt], **GREEDY)
        recorded = graphs.recorded
        assert sample.continues(sample.model)
        assert graphs.recorded == recorded


def test_ten_models_all_stay_compiled():
    models = [accelerate_awq(tiny("llama", num_hidden_layers=1, intermediate_size=64 + 8 * n)) for n in range(10)]
    for model in models * 2:
        model.generate(prompt(4), **GREEDY)
        assert tally(model) == (15, {})
    assert [compilations(model) for model in models] == [STEP_GRAPHS] * 10


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=["tokens and slots", "lengths"])
def test_a_replay_that_misses_an_input_is_caught(qwen, dtype):
    def freeze(op, args):
        is_read = not op._schema.is_mutable or op.namespace != "aten"
        return [x.clone() if is_read and getattr(x, "dtype", None) == dtype and x.ndim == 1 else x for x in args]

    with simulated_graphs(freeze):
        model = qwen.load()
        with pytest.warns(FallbackWarning, match="not replayed, because a replay") as warnings:
            assert qwen.continues(model)
        assert len(warnings) == 1
        assert qwen.continues(model)
        assert tally(model) == (15, {})
        assert "steps are called directly and not replayed" in explain(model)


@pytest.mark.parametrize("good", [0, 1])
def test_any_recording_that_fails_is_survived(qwen, good):
    def refuse(op, args):
        if graphs.recorded == good:
            raise RuntimeError("operation not permitted when stream is capturing")
        return args

    with simulated_graphs(refuse) as graphs, pytest.warns(FallbackWarning, match="not permitted"):
        assert qwen.continues(qwen.load())


def test_where_inductor_refuses_bfloat16_the_step_is_still_fused_and_replayed(qwen):
    refusal = mock.Mock(side_effect=RuntimeError("Tesla T4 does not support bfloat16 compilation natively"))
    with simulated_graphs() as graphs, mock.patch.object(torch_compat, "compile_with_inductor", refusal):
        model = qwen.load(dtype=torch.bfloat16)
        with pytest.warns(FallbackWarning, match="Inductor failed with .*T4"):
            assert qwen.continues(model)
        assert "norm_gated x2" in explain(model)
    assert (tally(model), graphs.replayed >= 12) == ((15, {}), True)


def test_a_recording_that_runs_out_of_memory_leaves_the_others(qwen):
    def refuse_once(op, args):
        if errors:
            raise errors.pop()
        return args

    errors = [torch.OutOfMemoryError()]
    with simulated_graphs(refuse_once) as graphs, pytest.warns(FallbackWarning, match="ran out of memory"):
        assert qwen.continues(qwen.load())
    assert graphs.replayed >= 12


def test_a_fused_graph_that_is_wrong_by_itself_gives_way_to_eager_steps():
    from accelerate_awq.custom_ops.devices import Kernel, Kernels
    from accelerate_awq.custom_ops.ops import OPS

    kernels = Kernels("wrong", {"norm_gated": Kernel(lambda *args: -OPS["norm_gated"].reference(*args))})
    with simulated_graphs(device=Device("wrong", bool, load_kernels=lambda: kernels)):
        model = tiny("llama")
        twin = twin_of(model)
        with pytest.warns(FallbackWarning, match="in its self-check it gave logits"):
            assert_same_generation(accelerate_awq(model), twin, prompt(4))
        assert tally(model)[0] == 0


def test_a_model_generates_greedy_through_the_triton_kernels(tmp_path, monkeypatch):
    """The same passes, graphs, tuner and kernels as on a GPU. Nothing is first met inside a recording."""
    pytest.importorskip("triton")
    from accelerate_awq.custom_ops.devices import device_for
    from accelerate_awq.custom_ops.devices.gpu import CUDA
    from accelerate_awq.custom_ops.triton import projection_tuning
    from accelerate_awq.custom_ops.triton.tilings import tilings
    from support.devices import TRITON_DEVICE, checking_bounds

    if TRITON_DEVICE != "cpu":
        pytest.skip("test_on_a_card.py does this without the interpreter")
    monkeypatch.setenv("ACCELERATE_AWQ_CACHE", str(tmp_path))
    # The interpreter's time goes by the number of blocks, so each takes more outputs here.
    monkeypatch.setattr(projection_tuning, "tilings", lambda *job: [replace(tilings(*job)[0], outputs=512)])
    sample = Sample("qwen3-compressed-asym")
    with simulated_graphs(device=replace(CUDA)) as graphs, checking_bounds():
        model = sample.load(dtype=torch.float16)
        assert sample.continues(model)
        report = explain(model)
        checked = {call.split()[0] for call in device_for(model.device).kernels.tuning_log.choices}
    assert graphs.replayed >= 12
    assert {"feed", "sample_into"} <= checked
    assert "kernels      Triton" in report
    assert all(f"tuned        {op} (" in report for op in ("norm_linears", "paged_attention", "linear_residual"))
    assert report.endswith("fallbacks    none")
