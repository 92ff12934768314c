"""The sampling settings of a batch: which kernels they need, and their values as tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_awq.engine.execution.buffers import Buffers
from accelerate_awq.engine.execution.lm_head import can_screen
from accelerate_awq.engine.execution.shapes import BatchShape, coarse_bucket
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE

# Fields of `SamplingParams`, in the order in which the ops take them.
_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class Row(NamedTuple):
    """The place of a token that is to be chosen: after `seq`, and after this much of its draft."""

    seq: Sequence
    draft: tuple[int, ...]


class SamplerShape(NamedTuple):
    """All that decides which kernels choose the tokens."""

    rows: int
    filters: tuple[str, ...]
    history: int  # tokens of each row that its penalties may read
    biases: int

    @property
    def penalizes(self) -> bool:
        return bool(self.history or self.biases)


@dataclass(frozen=True)
class SamplingMetadata:
    rows: list[Row]
    filters: tuple[str, ...]
    has_penalties: bool
    num_biases: int
    has_processors: bool
    needs_tokens_on_host: bool
    top_logprobs: int | None
    screened_top_k: int | None  # how many of the best logits the rows need, if all may use the screened head

    @staticmethod
    def of(batch: list[Scheduled]) -> "SamplingMetadata":
        rows = [Row(item.seq, item.draft[:count]) for item in batch for count in range(item.num_logits)]
        requests = [item.seq.request for item in batch if item.num_logits]
        params = [request.sampling for request in requests]
        sampled = [own for own in params if own.temperature]
        filters: tuple[str, ...] = ()
        if any(own.top_k or own.top_p < 1 for own in sampled):
            filters = _FILTERS
        elif sampled:  # these need no ranking of the tokens
            filters = ("temperature", "min_p")
        is_screened = bool(requests) and all(map(can_screen, requests))
        return SamplingMetadata(
            rows=rows,
            filters=filters,
            has_penalties=any(own.has_penalties for own in params),
            num_biases=max((coarse_bucket(len(own.biases), 4) for own in params if own.biases), default=0),
            has_processors=any(own.processors for own in params),
            needs_tokens_on_host=any(request.needs_tokens_on_host for request in requests),
            top_logprobs=max((own.top_logprobs for own in params if own.top_logprobs is not None), default=None),
            screened_top_k=max(own.num_deciding_logits for own in params) if is_screened else None,
        )

    @property
    def is_capturable(self) -> bool:
        """Whether the choice of tokens can be part of a CUDA graph."""
        return not self.needs_tokens_on_host and self.top_logprobs is None

    def shape_within(self, batch: BatchShape) -> SamplerShape:
        history = coarse_bucket(batch.width, 64) * BLOCK_SIZE if self.has_penalties else 0
        return SamplerShape(batch.logits, self.filters, history, self.num_biases)


class SamplingTensors:
    """Each setting with an entry for each row, at fixed addresses."""

    def __init__(self, shape: SamplerShape, tokens: Tensor) -> None:
        """The chosen tokens go to `tokens`."""
        self.shape = shape
        self.tokens = tokens
        rows = (shape.rows,)
        biases = (shape.rows, max(shape.biases, 1))
        settings = {name: (rows, torch.long if name == "top_k" else torch.float32) for name in _FILTERS + _PENALTIES}
        specs = {
            **settings,
            "seeds": (rows, torch.long),
            "prompt_lens": (rows, torch.long),
            "bias_ids": (biases, torch.long),
            "bias": (biases, torch.float32),
            "bias_until": (biases, torch.long),
            "history": ((shape.rows, max(shape.history, 1)), torch.long),
        }
        self._storage = Buffers(specs, tokens.device)
        tensors = self._storage.tensors
        self.seeds = tensors["seeds"]
        self.history = tensors["history"]
        self.bias_ids = tensors["bias_ids"]
        self.filters = [tensors[name] if name in shape.filters else None for name in _FILTERS]
        self.penalties = [tensors[name] for name in ("prompt_lens", *_PENALTIES, "bias_ids", "bias", "bias_until")]

    def fill(self, rows: list[Row]) -> None:
        """Rows that only pad keep what they had."""
        arrays = self._storage.arrays
        names = self.shape.filters + (_PENALTIES if self.shape.penalizes else ())
        for name in names:
            arrays[name][: len(rows)] = [getattr(row.seq.request.sampling, name) for row in rows]
        arrays["seeds"][: len(rows)] = [row.seq.request.seed for row in rows]
        if self.shape.penalizes:
            arrays["bias_until"].fill(0)
            for index, row in enumerate(rows):
                self._fill_penalties(index, row)
        self._storage.send()

    def _fill_penalties(self, index: int, row: Row) -> None:
        arrays = self._storage.arrays
        seq = row.seq
        arrays["prompt_lens"][index] = seq.prompt_len
        if seq.request.sampling.has_penalties:
            length = len(seq.token_ids)
            arrays["history"][index, :length] = seq.token_ids
            arrays["history"][index, length : length + len(row.draft)] = row.draft
        for column, bias in enumerate(seq.request.sampling.biases):
            arrays["bias_ids"][index, column] = bias.token_id
            arrays["bias"][index, column] = bias.value
            arrays["bias_until"][index, column] = seq.prompt_len + bias.new_tokens
