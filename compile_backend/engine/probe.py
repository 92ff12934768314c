"""Learning how a model can run on the paged cache, by running a few tokens, and checking any way of running it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import DynamicCache

from accelerate_awq.custom_ops.device_registry import references_only
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.custom_ops.tuning.tuner import passing_shapes
from accelerate_awq.engine.cuda_graphs import CURE
from accelerate_awq.engine.sequence import Scheduled, Sequence
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.paged.decoder import Decoder
from accelerate_awq.model_patches.paged.kv_cache import LayerSpec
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
            with without_tuning(decoder), _without_advice():
                input_ids = torch.tensor([token_ids], device=decoder.device)
                outputs = model.forward(input_ids=input_ids, use_cache=True, return_dict=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Unsupported(f"{name} fails on token ids alone, with {first_line(error)}") from error
        cache = outputs.get(CACHE_ARGUMENT)
        layers = cache.layers if type(cache) is DynamicCache else []
        specs = list(filter(None, map(LayerSpec.of, layers)))
        if len(specs) < len(layers) or not any(spec.shapes or spec.states for spec in specs):
            raise Unsupported(f"{name} has a kind of cache of its own")
        if any(spec.shapes and cache.get_seq_length(index) != _TOKENS for index, spec in enumerate(specs)):
            raise Unsupported(f"some layers of {name} do not cache one key for each token")
        # A window as long as the context leaves nothing behind, and a second pool would only cost time.
        specs = [replace(spec, reach=0) if spec.reach >= decoder.context_length else spec for spec in specs]
        return Probe(decoder, token_ids, outputs.logits[0].float().cpu(), specs)

    def problem_with(self, run: Callable[[list[Scheduled]], Tensor]) -> str | None:
        """`run` gets two prompts of unequal lengths in one step, and then a token of each. All ranks agree."""
        long, short = Sequence(self.token_ids), Sequence(self.token_ids)
        long.block_table, short.block_table, long.window_table, short.window_table = [4], [2], [1], [3]
        steps = (
            [Scheduled(long, 0, 3, 2), Scheduled(short, 0, 2, 2)],
            [Scheduled(long, 3, 4, 1), Scheduled(short, 2, 3, 1)],
        )
        expected, problem = self.logits[[1, 2, 0, 1, 3, 2]], None
        try:
            parts = []
            for batch, slots in zip(steps, ([(0, 3), (0, 1)], [(3, 2), (1, 4)]), strict=True):
                long.state_slots, short.state_slots = slots
                with passing_shapes():
                    parts.append(run(batch).to("cpu", copy=True))
            actual = torch.cat(parts)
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
    return passing_shapes() if decoder.device.type == "cpu" else references_only()


@contextmanager
def _without_advice() -> Iterator[None]:
    """transformers would call its own recurrent layers slow, and name packages to install. Only the probe runs them."""
    logger, nothing = logging.getLogger("transformers.integrations.hub_kernels"), logging.Filter("nothing")
    logger.addFilter(nothing)
    try:
        yield
    finally:
        logger.removeFilter(nothing)
