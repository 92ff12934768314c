"""Each family's router, gate and sum of experts are fused, and give the twin's results."""

from dataclasses import replace

import pytest

from accelerate_awq import accelerate_awq, quantize
from accelerate_awq.custom_ops.devices.cpu import CPU
from support.devices import registered
from support.models import assert_same_generation, prompt, summary, tiny, twin_of

QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
SHARED = {"shared_expert_intermediate_size": 128}


@pytest.mark.parametrize(
    ("family", "config", "gates"),
    [
        ("qwen3_moe", QWEN | {"norm_topk_prob": True}, 1),
        ("qwen3_moe", QWEN | {"norm_topk_prob": False}, 1),
        ("mixtral", {"num_local_experts": 4}, 1),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32}, 0),
    ],
)
def test_routers_gates_and_sums(family, config, gates):
    model = quantize(tiny(family, num_hidden_layers=1, **config), method="rtn")
    twin = twin_of(model)
    assert_same_generation(accelerate_awq(model), twin, prompt(5, 2))
    found = summary(model)
    assert (found.ops["top_experts"], found.ops["expert_gated"], found.ops["mix_experts"]) == (1, gates, gates)
    assert found.is_batch_invariant
    assert not found.without_kernel


@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen3_moe", QWEN), ("qwen2_moe", QWEN | SHARED)],
)
def test_the_last_layers_experts_get_only_the_tokens_that_need_logits(family, config):
    kernel, rows = CPU.kernels.by_op["expert_matmul"], []

    def counted(x, *rest):
        rows.append(len(x))
        return kernel.run(x, *rest)

    by_op = CPU.kernels.by_op | {"expert_matmul": replace(kernel, run=counted)}
    with registered(replace(CPU, load_kernels=lambda: replace(CPU.kernels, by_op=by_op))):
        model = quantize(tiny(family, num_hidden_layers=2, **config), method="rtn")
        twin = twin_of(model)
        assert_same_generation(accelerate_awq(model), twin, prompt(5, 2))
        model.generate(prompt(11, 3), max_new_tokens=1)
    assert rows[-2:] == [33, 3]
