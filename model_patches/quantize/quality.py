"""How far a model's predictions are from another's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from huggingface_hub.utils.tqdm import tqdm
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq.model_patches.quantize.blocks import in_float32

_RUINED_DIVERGENCE = 1.0  # plain rounding costs a model of 135M parameters about 0.3
_ROWS = 128  # of logits at a time


@dataclass(frozen=True)
class Quality:
    tokens: int
    perplexity: float
    original_perplexity: float
    kl_divergence: float  # from the original's distribution, in nats for each token
    top1_agreement: float

    @property
    def is_ruined(self) -> bool:
        return not self.kl_divergence < _RUINED_DIVERGENCE

    def __str__(self) -> str:
        change = self.perplexity / self.original_perplexity - 1
        return (
            f"perplexity {self.perplexity:.2f} against {self.original_perplexity:.2f} ({change:+.1%}), "
            f"KL divergence {self.kl_divergence:.4f}, top-1 agreement {self.top1_agreement:.1%}, "
            f"on {self.tokens} tokens"
        )


@torch.no_grad()
def compare(
    model: PreTrainedModel, original: PreTrainedModel, windows: Sequence[Tensor], device: torch.device
) -> Quality:
    """Both run in float32, so the figures are those of the weights."""
    runs, sums = [in_float32(each, device) for each in (model, original)], torch.zeros(4, dtype=torch.float64)
    for window in tqdm(windows, desc="Evaluating", unit="window", delay=1):
        logits = [run(window)[:-1].split(_ROWS) for run in runs]
        for ours, theirs, targets in zip(*logits, window[1:].split(_ROWS), strict=True):
            ours, theirs = (each.to(device).log_softmax(-1) for each in (ours, theirs))
            losses = (-each.gather(1, targets[:, None].to(device)).sum() for each in (ours, theirs))
            divergence = (theirs.exp() * (theirs - ours)).where(theirs > -math.inf, 0).sum()
            sums += torch.stack((*losses, divergence, (ours.argmax(-1) == theirs.argmax(-1)).sum().float())).cpu()
    tokens = sum(len(window) - 1 for window in windows)
    means = sums / tokens
    return Quality(tokens, float(means[0].exp()), float(means[1].exp()), max(float(means[2]), 0.0), float(means[3]))
