"""The calls that the doctor tries: every op, in the shapes of real models."""

from collections.abc import Iterator
from dataclasses import replace

from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.samples import Arguments, Heads, LayerShape, Samples

Case = tuple[str, Arguments]

QWEN_7B = LayerShape(3584, 18944, Heads(28, 4, 128, 128), 128)
SMOL_360M = LayerShape(960, 2560, Heads(15, 5, 64, 64), 64, head_norm=0.0, cache_bits=8, latent_dim=256)
UNUSUAL = LayerShape(
    1440, 2336, Heads(4, 4, 256, 128), 32, softcap=50.0, head_norm=1.0, has_sinks=True, sliding_window=128
)


def layer_cases(samples: Samples, layer: LayerShape, row_counts: tuple[int, ...]) -> Iterator[Case]:
    for op in OPS.values():
        for args in op.model_inputs(samples, replace(layer, row_counts=row_counts)):
            yield op.name, args
