"""Learning how a model can run on the paged cache, by running a few tokens, and checking any way of running it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import DynamicCache

from accelerate_awq.compiled.replays import CURE
from accelerate_awq.custom_ops.notices import first_line
from accelerate_awq.custom_ops.registry import references_only
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.engine.sequence import Scheduled, Sequence
from accelerate_awq.model_patches.decoder import Decoder
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.kv_cache import SPEC_OF_STOCK_LAYER, LayerSpec
from accelerate_awq.model_patches.parallel import ranks

_TOKENS = 4
PROBE_BLOCKS = 7  # unlike any other size in the first step, which Dynamo traces
# Rounding grows from layer to layer, so logits get a wide margin, as a share of their norm.
_TOLERANCES = {torch.float16: 0.1, torch.bfloat16: 0.25}
_FINE_TOLERANCE = 0.01


class Unsupported(ValueError):
    """The model cannot run on the engine. The message says why."""


@dataclass(frozen=True)
class Probe:
    """What the stock model makes of a short text."""

    decoder: Decoder
    token_ids: list[int]
    logits: Tensor
    specs: list[LayerSpec]

    @staticmethod
    def of(decoder: Decoder) -> "Probe":
        model, name = decoder.model, type(decoder.model).__name__
        try:
            vocab_size = decoder.config.vocab_size
            token_ids = [(vocab_size // 2 + 7 * index) % vocab_size for index in range(_TOKENS)]
            with without_tuning(decoder):
                input_ids = torch.tensor([token_ids], device=decoder.device)
                outputs = model.forward(input_ids=input_ids, use_cache=True, return_dict=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Unsupported(f"{name} fails on token ids alone, with {first_line(error)}") from error
        cache = outputs.get(CACHE_ARGUMENT)
        if type(cache) is not DynamicCache or not cache.layers or {*map(type, cache.layers)} - {*SPEC_OF_STOCK_LAYER}:
            raise Unsupported(f"{name} keeps more than keys and values in its cache")
        specs = [SPEC_OF_STOCK_LAYER[type(layer)].of(layer) for layer in cache.layers]  # type: ignore[arg-type]
        if None in specs or any(cache.get_seq_length(index) != _TOKENS for index in range(len(specs))):
            raise Unsupported(f"some layers of {name} do not cache one key for each token")
        return Probe(decoder, token_ids, outputs.logits[0].float().cpu(), [spec for spec in specs if spec])

    def problem_with(self, run: Callable[[list[Scheduled]], Tensor]) -> str | None:
        """`run` gets two prompts of unequal lengths in one step, and then a token of each. All ranks agree."""
        long, short = Sequence(self.token_ids), Sequence(self.token_ids)
        long.block_table, short.block_table = [4], [2]
        steps = (
            [Scheduled(long, 0, 3, 2), Scheduled(short, 0, 2, 2)],
            [Scheduled(long, 3, 4, 1), Scheduled(short, 2, 3, 1)],
        )
        expected, problem = self.logits[[1, 2, 0, 1, 3, 2]], None
        try:
            actual = torch.cat([run(batch).to("cpu", copy=True) for batch in steps])
            error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).max())
            if expected.isfinite().all() and not error <= _TOLERANCES.get(self.decoder.dtype, _FINE_TOLERANCE):
                problem = f"gave logits that are {error:.0%} off"
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            raise_if_broken(self.decoder.device, "the check of a step", CURE)
            problem = f"failed with {first_line(failure)}"
        return next(filter(None, ranks.from_all(problem)), None) if ranks.is_split(self.decoder.model) else problem


def without_tuning(decoder: Decoder) -> AbstractContextManager[None]:
    """On an accelerator the references are quick, and spare the building of kernels that only a probe would use."""
    return nullcontext() if decoder.device.type == "cpu" else references_only()
