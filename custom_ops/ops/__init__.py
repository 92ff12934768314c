"""The `torch.library` ops, one to a module.

Each runs its device's kernel where one accepts the call, and its reference otherwise.
"""

from accelerate_awq.custom_ops.ops.add_lora import add_lora
from accelerate_awq.custom_ops.ops.awq_matmul import awq_matmul
from accelerate_awq.custom_ops.ops.causal_conv import causal_conv
from accelerate_awq.custom_ops.ops.checksum import checksum
from accelerate_awq.custom_ops.ops.expert_gated import expert_gated
from accelerate_awq.custom_ops.ops.expert_matmul import expert_matmul
from accelerate_awq.custom_ops.ops.feed import feed
from accelerate_awq.custom_ops.ops.gated_delta_rule import gated_delta_rule
from accelerate_awq.custom_ops.ops.latent_attention import latent_attention
from accelerate_awq.custom_ops.ops.linear_residual import linear_residual
from accelerate_awq.custom_ops.ops.mix_experts import mix_experts
from accelerate_awq.custom_ops.ops.norm_gated import norm_gated
from accelerate_awq.custom_ops.ops.norm_linears import norm_linears
from accelerate_awq.custom_ops.ops.ordered_sum import ordered_sum
from accelerate_awq.custom_ops.ops.paged_attention import paged_attention
from accelerate_awq.custom_ops.ops.penalize import penalize
from accelerate_awq.custom_ops.ops.pointwise import pointwise
from accelerate_awq.custom_ops.ops.registry import BY_TARGET, OPS, dispatch
from accelerate_awq.custom_ops.ops.rms_norm import rms_norm
from accelerate_awq.custom_ops.ops.rotary import rotary
from accelerate_awq.custom_ops.ops.rotary_angles import rotary_angles
from accelerate_awq.custom_ops.ops.sample import sample
from accelerate_awq.custom_ops.ops.sample_into import sample_into
from accelerate_awq.custom_ops.ops.screened_head import screened_head
from accelerate_awq.custom_ops.ops.top_experts import top_experts
