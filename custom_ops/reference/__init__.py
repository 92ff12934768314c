"""Each op in plain PyTorch: its specification, and what runs where a device has no kernel.

A function's signature is its op's schema. Nothing here reads a value on the host, so all of it can be captured in a
CUDA graph. Fused ops call the simple *ops*, so a device's kernels for those are used inside them.
"""

from accelerate_awq.custom_ops.reference.attention import paged_attention
from accelerate_awq.custom_ops.reference.checksum import checksum
from accelerate_awq.custom_ops.reference.projections import (
    ACTIVATIONS,
    add_lora,
    expert_gated,
    expert_matmul,
    linear_residual,
    norm_gated,
    norm_linears,
    screened_head,
    top_experts,
)
from accelerate_awq.custom_ops.reference.recurrent import causal_conv, gated_delta_rule
from accelerate_awq.custom_ops.reference.sampling import feed, penalize, sample, sample_into
from accelerate_awq.custom_ops.reference.simple import awq_matmul, rms_norm, rotary

__all__ = [
    "ACTIVATIONS",
    "add_lora",
    "awq_matmul",
    "causal_conv",
    "checksum",
    "expert_gated",
    "expert_matmul",
    "feed",
    "gated_delta_rule",
    "linear_residual",
    "norm_gated",
    "norm_linears",
    "paged_attention",
    "penalize",
    "rms_norm",
    "rotary",
    "sample",
    "sample_into",
    "screened_head",
    "top_experts",
]
