"""What can be proved about the GPU path with no GPU, by compiling for one."""

import json

import pytest

from accelerate_awq.custom_ops.runtime.chips import TARGETS, chip_named
from support.kernel_names import kernel_names
from support.processes import TESTS, run_command, run_python

pytest.importorskip("triton")

FAMILIES = ["llama", "qwen2", "qwen3", "mistral"]
LATENT = "glm-4.7-flash-4-layers"


@pytest.fixture(scope="module")
def steps():
    return json.loads(run_python("-m", "support.fake_cuda", *FAMILIES, "qwen3.5-0.8b", LATENT).stdout.splitlines()[-1])


@pytest.mark.parametrize("name", [*FAMILIES, "prompts"])
def test_one_cuda_graph_that_writes_the_cache_in_place(steps, name):
    step = steps[name]
    assert step["graphs"] == 1
    assert step["on_the_host"] == []  # so it can be recorded
    assert step["cache_sized_buffers"] == []
    assert step["calls"].count("inductor") <= 3
    assert step["calls"].count("norm_gated") == 2
    assert step["calls"].count("paged_attention") == 2


@pytest.mark.parametrize(
    "name", [*FAMILIES, "prompts", "qwen3.5-0.8b", LATENT, "experts", "experts' prompt", "adapters"]
)
def test_no_size_that_varies_becomes_a_constant(steps, name):
    assert steps[name]["fixed_sizes"] == []


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("batch", "most"), [(1, 8), (4, 12)])
def test_launches_in_a_layer_whatever_tuning_selects(steps, family, batch, most):
    launches = steps[family][f"layer at batch {batch}"]
    assert len(launches) <= most
    assert f"{most} at batch {batch}" in " ".join((TESTS.parent / "docs" / "gpu.md").read_text().split())
    assert (launches.count("project_kernel"), launches.count("attend_kernel")) == (4, 1)
    assert steps[family]["masks"] == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_greedy_token_has_ten_launches_outside_the_layers(steps, family):
    calls = steps[family]["calls"]
    first, second = (index for index, call in enumerate(calls) if call == "paged_attention")
    assert len(calls) - 2 * (second - first) <= 10 - 4 - 3  # four around the graph, and a screened head's three


@pytest.mark.parametrize(("backend", "op", "count"), [("inductor", "awq_matmul", 7), ("awq", "norm_gated", 1)])
def test_a_user_s_own_compiled_forward_is_one_cuda_graph(steps, backend, op, count):
    found = steps[backend]
    assert (found["graphs"], found["cuda graphs"], found["on_the_host"]) == (1, 1, [])
    assert found["calls"].count(op) == count


def test_a_delta_net_is_in_the_one_graph_and_writes_its_states_in_place(steps):
    step = steps["qwen3.5-0.8b"]
    assert (step["graphs"], step["on_the_host"], step["cache_sized_buffers"]) == (1, [], [])
    ours = [call for call in step["calls"] if call in ("causal_conv", "gated_delta_rule", "paged_attention")]
    assert ours == ["causal_conv", "gated_delta_rule", "paged_attention"]


def test_latent_attention_is_in_the_one_graph_and_writes_its_cache_in_place(steps):
    step = steps[LATENT]
    assert (step["graphs"], step["on_the_host"], step["cache_sized_buffers"]) == (1, [], [])
    assert step["calls"].count("latent_attention") == 2


def test_a_layer_of_experts_has_ten_launches_whatever_tuning_selects(steps):
    assert len(steps["experts"]["layer at batch 1"]) <= 10


def test_a_long_prompt_for_experts_is_one_graph_that_never_waits(steps):
    step = steps["experts' prompt"]
    assert (step["graphs"], step["on_the_host"]) == (1, [])
    assert [step["calls"].count(op) for op in ("top_experts", "expert_gated", "expert_matmul")] == [2] * 3


def test_prompts_launch_what_decoding_does(steps):
    assert steps["prompts"]["calls"] == steps["llama"]["calls"]


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])  # .ci/targets has all of them
def test_the_kernels_compile_well(target):
    report = json.loads(run_python("-m", "accelerate_awq", "doctor", "--target", target, "--json").stdout)
    binaries = [check["figures"] for check in report["checks"]]
    assert report["passed"]
    assert {binary["kernel"] for binary in binaries} == kernel_names()
    assert any(binary["has_matrix_instructions"] for binary in binaries if binary["kernel"] == "project_kernel")
    rounding = [check["figures"] for check in report["checks"] if ": int8 " in check["name"]]
    products = [figures for figures in rounding if figures["kernel"] == "project_kernel"]
    assert len(products) == 2
    assert all(figures["integer_matrix_instruction"] and figures["trips"] <= 1 for figures in products)
    lone = [check["figures"] for check in report["checks"] if "rows to 1," in check["name"]]
    loops = [figures for figures in lone if figures["kernel"] == "project_kernel"]
    assert len(loops) >= 6
    assert all(loop["trips"] <= 2 and loop["loads_in_flight"] >= 4 for loop in loops)
    assert all(1 < loop["instructions_per_weight"] <= 5 for loop in loops)


def test_the_inspection_rejects_a_bad_kernel(tmp_path):
    (tmp_path / "bad.py").write_text("""
import torch, triton, triton.language as tl
from accelerate_awq.custom_ops.runtime.chips import chip_named
from accelerate_awq.custom_ops.triton import offline
from accelerate_awq.custom_ops.triton.launching import launch

@triton.jit
def bad(words, out):
    narrow = tl.load(words + tl.arange(0, 32768) * 3).to(tl.float32)
    tl.atomic_add(out + tl.arange(0, 32768), narrow / tl.sum(narrow))

for target in ("sm_80", "gfx1100"):
    with offline.compiling_for(chip_named(target)) as kernels:
        launch(bad, (1,), torch.empty(1, dtype=torch.int32), torch.empty(1), num_warps=4)
    found = offline.inspect(kernels[0])
    print(found.spilled_bytes > 0, found.weight_load_bits < 128, found.has_atomics, found.has_matrix_instructions)
""")
    assert run_python(tmp_path / "bad.py").stdout.splitlines() == ["True True True False"] * 2


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({}, None),
        ({"spilled_bytes": 8}, "spills 8 bytes"),
        ({"shared_bytes": 100_000}, "shared memory"),
        ({"weight_load_bits": 64}, "64 bits"),
        ({"has_matrix_instructions": False}, "no matrix instructions"),
        ({"has_atomics": True}, "atomics"),
        ({"leaves_products_running": True}, "may still read"),
    ],
    ids=str,
)
def test_each_limit_is_enforced(change, problem):
    from dataclasses import replace

    import torch

    from accelerate_awq.custom_ops.triton.offline import Binary
    from accelerate_awq.custom_ops.triton.projection import Tiling
    from accelerate_awq.doctor.target import problem_with

    binary = replace(Binary("project_kernel", 90, 0, 16_000, 128, True, False), **change)
    found = problem_with(binary, chip_named("gfx942"), Tiling("dot", 16, 64, 128), torch.float16)
    assert found is None if problem is None else problem in found


def test_an_unknown_target_lists_the_known_ones():
    message = run_command("doctor", "--target", "sm_42")
    assert all(target in message for target in TARGETS)


def test_adapters_by_row_are_in_the_one_graph_and_add_two_launches_to_each_projection(steps):
    step = steps["adapters"]
    assert (step["graphs"], step["on_the_host"], step["cache_sized_buffers"]) == (1, [], [])
    launches = step["layer at batch 4"]
    assert [launches.count(name) for name in ("project_kernel", "shrink_kernel", "expand_kernel")] == [4, 4, 4]
