"""Graph passes, shared by every device. They match what a graph computes, and leave alone what they do not know."""

from torch.fx import Graph

from accelerate_awq.compiler.passes.angles import broadcast_outer_products
from accelerate_awq.compiler.passes.attention import fuse_attention
from accelerate_awq.compiler.passes.experts import fuse_expert_gates, fuse_expert_sums, fuse_routers
from accelerate_awq.compiler.passes.lora import (
    add_residuals_before_lora,
    fuse_lora,
    fuse_lora_gates,
    fuse_lora_norms,
    fuse_lora_shared_inputs,
)
from accelerate_awq.compiler.passes.norm import fuse_norm_residuals, fuse_norms, fuse_unweighted_norms
from accelerate_awq.compiler.passes.projections import fuse_gates, fuse_residuals, fuse_shared_inputs
from accelerate_awq.compiler.passes.rewriting import read_sizes_from_inputs
from accelerate_awq.compiler.passes.rotary import fuse_rotary
from accelerate_awq.compiler.passes.selection import select_before_norm

# The simple ops come first: the later passes are written in terms of them.
PASSES = (
    read_sizes_from_inputs,
    broadcast_outer_products,
    fuse_norms,
    fuse_unweighted_norms,
    fuse_rotary,
    fuse_attention,
    select_before_norm,
    fuse_lora,
    fuse_lora_norms,
    fuse_lora_gates,
    add_residuals_before_lora,
    fuse_routers,
    fuse_expert_gates,
    fuse_expert_sums,
    fuse_gates,
    fuse_residuals,
    fuse_shared_inputs,
    fuse_lora_shared_inputs,
    fuse_norm_residuals,
)


def run_passes(graph: Graph) -> None:
    for rewrite in PASSES:
        rewrite(graph)
    graph.lint()
