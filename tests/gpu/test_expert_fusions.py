"""On a device that has their kernels, each family's router and gate are fused, and give the twin's results."""

from dataclasses import replace

import pytest

from accelerate_awq import accelerate_awq, quantize
from accelerate_awq.custom_ops.device_registry import Kernel
from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.custom_ops.ops import OPS
from support.devices import registered
from support.models import assert_same_generation, engine_of, prompt, tiny, twin_of

QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    ("family", "config", "router", "gates"),
    [
        ("qwen3_moe", QWEN | {"norm_topk_prob": True}, (3, True, True), 1),
        ("qwen3_moe", QWEN | {"norm_topk_prob": False}, (3, True, False), 1),
        ("mixtral", {"num_local_experts": 4}, (2, True, True), 1),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32}, (2, False, False), 0),
    ],
)
def test_routers_and_gates(family, config, router, gates):
    routers = set()

    def top_experts(scores, *settings):
        routers.add(settings)
        return OPS["top_experts"].reference(scores, *settings)

    by_op = CPU.kernels.by_op | {
        "top_experts": Kernel(top_experts),
        "expert_gated": Kernel(OPS["expert_gated"].reference),
    }
    with registered(replace(CPU, load_kernels=lambda: replace(CPU.kernels, by_op=by_op))):
        model = quantize(tiny(family, num_hidden_layers=1, **config), method="rtn")
        twin = twin_of(model)
        assert_same_generation(accelerate_awq(model), twin, prompt(5, 2))
        fused = engine_of(model)._model.summary.ops
    assert (fused["top_experts"], fused["expert_gated"], routers) == (1, gates, {router})
