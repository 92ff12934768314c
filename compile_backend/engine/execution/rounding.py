"""How far rounding alone moves a model's logits, which is the measure for a step that is far from the probe's.

In half precision a model can be unstable on one text: a router picks another expert, or another token becomes the
attention sink. A wrong step is wrong on most texts. So both are compared with float32, on several.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from accelerate_awq.engine.execution.probe import probe_text, upstream_outputs, without_tuning
from accelerate_awq.model_patches.paged.decoder import Decoder
from accelerate_awq.model_patches.quantize.blocks import in_float32
from accelerate_awq.model_patches.training import for_inference

_TOLERANCES = {torch.float16: 0.1, torch.bfloat16: 0.25}
_FINE_TOLERANCE = 0.01
_NUM_TEXTS = 5
_MARGIN = 3.0  # times the model's own mean error
_MAX_ERROR = 0.5  # however unstable the model is: logits that are all zero have an error of 1


@dataclass(frozen=True)
class Rounding:
    texts: list[list[int]]
    float32_logits: Tensor  # [texts, tokens, vocabulary]
    mean_error: float  # of the unchanged model in its own dtype, at the position where that is largest

    @staticmethod
    def of(decoder: Decoder) -> "Rounding":
        texts = [probe_text(decoder, number) for number in range(_NUM_TEXTS)]
        own = torch.stack([upstream_outputs(decoder, text).logits[0].float().cpu() for text in texts])
        run_in_float32 = in_float32(for_inference(decoder.model), decoder.device)
        with without_tuning(decoder):
            wide = torch.stack([run_in_float32(torch.tensor(text)).cpu() for text in texts])
        errors = relative_errors(own, wide)
        return Rounding(texts, wide, float(errors.mean(dim=0).max()))

    def explains(self, logits: Tensor, positions: list[int]) -> bool:
        """Whether each row of `logits`, `[texts, positions, vocabulary]`, is near enough to float32 on most texts."""
        errors = relative_errors(logits, self.float32_logits[:, positions])
        worst = float(errors.median(dim=0).values.max())
        return worst <= _MARGIN * self.mean_error and worst <= _MAX_ERROR


def tolerance(dtype: torch.dtype) -> float:
    """Rounding grows from layer to layer, so a model's results get a wide margin, as a share of their norm."""
    return _TOLERANCES.get(dtype, _FINE_TOLERANCE)


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For each row of logits, as a share of its norm."""
    errors: Tensor = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    return errors
