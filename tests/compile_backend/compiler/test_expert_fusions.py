"""Each family's router, gate and sum of experts are fused, and give the twin's results."""

import pytest

from accelerate_awq import accelerate_awq, quantize
from support.models import assert_same_generation, prompt, summary, tiny, twin_of

QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}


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
