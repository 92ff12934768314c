"""What the unchanged model makes of a short text: what each layer caches, and the logits that a step must give."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from accelerate_awq.custom_ops.device_registry import references_only
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.custom_ops.tuning.tuner import passing_shapes
from accelerate_awq.engine.errors import Unsupported
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE, LayerSpec
from accelerate_awq.model_patches.paged.decoder import Decoder
from accelerate_awq.model_patches.training import for_inference

_NUM_TOKENS = 4


@dataclass(frozen=True)
class Probe:
    token_ids: list[int]
    logits: Tensor
    specs: list[LayerSpec]

    @staticmethod
    def of(decoder: Decoder) -> "Probe":
        name = type(decoder.model).__name__
        try:
            token_ids = probe_text(decoder)
            outputs = upstream_outputs(decoder, token_ids)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Unsupported(f"{name} fails on token ids alone, with {first_line(error)}") from error
        cache = outputs.get(CACHE_ARGUMENT)
        layers = cache.layers if type(cache) is DynamicCache else []
        specs = [spec for spec in map(LayerSpec.of, layers) if spec is not None]
        if len(specs) < len(layers) or not any(spec.attention or spec.recurrent for spec in specs):
            raise Unsupported(f"{name} has a kind of cache of its own")
        if any(spec.attention and cache.get_seq_length(index) != _NUM_TOKENS for index, spec in enumerate(specs)):
            raise Unsupported(f"some layers of {name} do not cache one key for each token")
        specs = [spec.within(decoder.context_length) for spec in specs]
        return Probe(token_ids, outputs.logits[0].float().cpu(), specs)


def probe_text(decoder: Decoder, number: int = 0) -> list[int]:
    vocab_size = decoder.config.vocab_size
    first = vocab_size // (2 + number)
    return [(first + 7 * index) % vocab_size for index in range(_NUM_TOKENS)]


def upstream_outputs(decoder: Decoder, token_ids: list[int]) -> Any:
    input_ids = torch.tensor([token_ids], device=decoder.device)
    with without_tuning(decoder), _without_advice():
        return for_inference(decoder.model).forward(input_ids=input_ids, use_cache=True, return_dict=True)


def cache_bytes_per_token(model: PreTrainedModel) -> int:
    """Of its keys and values. 0 for a model that keeps something else."""
    try:
        with torch.no_grad():
            specs = Probe.of(Decoder(model)).specs
    except Unsupported:
        return 0
    return sum(spec.attention.block_bytes for spec in specs if spec.attention is not None) // BLOCK_SIZE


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
