"""Each row's next token, by its own settings and by random numbers that depend only on its seed and position."""

from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.engine.execution.buffers import Buffers
from accelerate_awq.engine.execution.inputs import InputBuffers
from accelerate_awq.engine.execution.sampling_metadata import SamplerShape, SamplingMetadata, SamplingTensors
from accelerate_awq.engine.request import Request
from accelerate_awq.engine.sequence import Sequence, Token
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.parallel import ranks

MAX_PENDING_ROWS = 4096
_MAX_UNCAPTURED = 32


class Sampler:
    """A step's tokens stay in `last_tokens` on the device, where the next step may read them before the host has."""

    def __init__(self, device: torch.device, is_tensor_parallel: bool) -> None:
        transfers = device_for(device).transfers
        self.transfers = None if transfers is None else transfers(device)
        self.is_tensor_parallel = is_tensor_parallel
        self.last_tokens = torch.zeros(MAX_PENDING_ROWS, dtype=torch.long, device=device)
        self._captured: dict[SamplerShape, SamplingTensors] = {}  # CUDA graphs hold their addresses
        self._uncaptured: dict[SamplerShape, SamplingTensors] = {}
        self._last: SamplingStep | None = None

    def forget(self) -> None:
        self._last = None

    def prepare(self, batch: list[Scheduled], inputs: InputBuffers, is_captured: bool) -> "SamplingStep":
        """While the same sequences go on by a token each, their settings stay on the device."""
        places = [(item.seq, item.seq.request, item.stop) for item in batch for _ in range(item.num_logits)]
        last = self._last if self._last is not None and self._last.next_places == places else None
        self._last = None
        metadata = SamplingMetadata.of(batch) if last is None else last.metadata
        tensors = self._tensors_for(metadata.shape_within(inputs.shape), is_captured and metadata.is_capturable)
        if last is None or last.tensors is not tensors:
            tensors.fill(metadata.rows)
            if tensors.shape.history and any(row.draft and row.draft[0] < 0 for row in metadata.rows):  # placeholders
                unused = inputs.logits_seq_lens
                ops.dispatch("feed", tensors.history.view(-1), self.last_tokens, None, unused, unused)
        self._last = SamplingStep(self, batch, inputs, metadata, tensors)
        return self._last

    @cached_property
    def biases_of_byte(self) -> Tensor:
        """`[256, 8]`: what one byte of a grammar's bitmask adds to the logits of its tokens."""
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        return torch.tensor(np.where(bits, 0, -np.inf), dtype=torch.float32, device=self.last_tokens.device)

    def _tensors_for(self, shape: SamplerShape, is_captured: bool) -> SamplingTensors:
        tensors = self._captured.get(shape) or self._uncaptured.get(shape)
        if tensors is None:
            if len(self._uncaptured) >= _MAX_UNCAPTURED:
                self._uncaptured.clear()
            fits = shape.rows <= MAX_PENDING_ROWS
            tokens = self.last_tokens[: shape.rows] if fits else self.last_tokens.new_empty(shape.rows)
            tensors = SamplingTensors(shape, tokens)
            self._uncaptured[shape] = tensors
        if is_captured:
            self._captured[shape] = tensors
        return tensors


class SamplingStep:
    """One step's choice of tokens: `feed` before the model, `sample` after it, and then `fetch`."""

    def __init__(
        self,
        sampler: Sampler,
        batch: list[Scheduled],
        inputs: InputBuffers,
        metadata: SamplingMetadata,
        tensors: SamplingTensors,
    ) -> None:
        self.metadata = metadata
        self.tensors = tensors
        self.bitmasks = _bitmasks_by_row(batch) if metadata.needs_tokens_on_host else {}
        self.next_places: list[tuple[Sequence, Request, int]] | None = None  # of a step that can reuse the settings
        if not any(item.draft for item in batch):
            self.next_places = [(item.seq, item.seq.request, item.stop + 1) for item in batch if item.num_logits]
        self._sampler = sampler
        self._inputs = inputs
        self._logprobs: list[Tensor] = []

    @property
    def lowered_ids(self) -> list[Tensor]:
        """Each `[rows, any]`: at least the tokens whose logits a penalty or a bias will lower."""
        found = []
        if self.tensors.shape.history:
            found.append(self.tensors.history)
        if self.tensors.shape.biases:
            found.append(self.tensors.bias_ids)
        return found

    def feed(self) -> None:
        """Replace the placeholders in the input, and add each row's token to its history. It can be done twice.

        A token of -1 is fed as 0. Its sequence fails once the host has read it, and this step's share is then dropped.
        """
        last_tokens = None if self._sampler.transfers is None else self._sampler.last_tokens
        history = self.tensors.history if self.tensors.shape.history else None
        if last_tokens is None and history is None:
            return
        batch = self._inputs.batch
        ops.dispatch("feed", batch.input_ids, last_tokens, history, batch.logits_indices, self._inputs.logits_seq_lens)

    def sample(self, logits: Tensor) -> None:
        """From `logits` `[rows, vocabulary]`, which may be overwritten. A row that has no finite one gets -1."""
        tensors = self.tensors
        metadata = self.metadata
        seq_lens = self._inputs.logits_seq_lens
        if tensors.shape.penalizes or not metadata.is_capturable:  # `sample_into` alone takes any type
            logits = logits.float()
        logprobs = None if metadata.top_logprobs is None else logits.log_softmax(1)
        if tensors.shape.penalizes:
            ops.dispatch("penalize", logits, tensors.history, seq_lens, *tensors.penalties)
        if self.bitmasks:
            self._apply_bitmasks(logits)
        if metadata.has_processors:
            self._apply_processors(logits)
        ops.dispatch("sample_into", logits, *tensors.filters, tensors.seeds, seq_lens, tensors.tokens)
        if self._sampler.is_tensor_parallel:  # ranks whose arithmetic differs in the last bit must still agree
            tensors.tokens.copy_(ranks.broadcast_tensor(tensors.tokens))
        if logprobs is not None:
            self._logprobs = _reported(logprobs, tensors.tokens.clamp(min=0), metadata.top_logprobs or 0)

    def fetch(self) -> Callable[[], list[Token]]:
        """Start copying the tokens to the host. The function waits for them, and gives one for each row."""
        rows = self.metadata.rows
        if not rows:
            return list
        results = [self.tensors.tokens, *self._logprobs]
        transfers = self._sampler.transfers
        wait = (lambda: results) if transfers is None else transfers.fetch(results)
        return lambda: _as_tokens([row.seq for row in rows], wait())

    def _apply_bitmasks(self, logits: Tensor) -> None:
        bits = np.stack(list(self.bitmasks.values())).view(np.uint8)
        buffers = Buffers({"rows": ((len(bits),), torch.long), "bits": (bits.shape, torch.uint8)}, logits.device)
        buffers.arrays["rows"][:] = list(self.bitmasks)
        buffers.arrays["bits"][:] = bits
        buffers.send()
        biases = torch.embedding(self._sampler.biases_of_byte, buffers.tensors["bits"].int()).flatten(1)
        logits.index_add_(0, buffers.tensors["rows"], biases[:, : logits.shape[1]])

    def _apply_processors(self, logits: Tensor) -> None:
        for index, row in enumerate(self.metadata.rows):
            if row.seq.request.sampling.processors:
                logits[index : index + 1] = _processed(row.seq, logits[index : index + 1])


def _processed(seq: Sequence, logits: Tensor) -> Tensor:
    """A step that is tried again gets the first result. After a processor's error, the sequence is not tried again."""
    if seq.processed_logits is None:
        logits = logits.clone()
        try:
            for processor in seq.request.sampling.processors:
                logits = processor(seq.as_tensor().to(logits.device), logits)
        except Exception as error:
            seq.error = error
            raise
        seq.processed_logits = logits
    return seq.processed_logits


def prompt_logprobs(item: Scheduled, logits: Tensor) -> list[Token]:
    """The prompt's tokens that follow those of `item`, which gave `logits`, with their log-probabilities."""
    seq = item.seq
    token_ids = torch.tensor(seq.token_ids[item.start + 1 : item.stop + 1].tolist(), device=logits.device)
    reported = _reported(logits.log_softmax(1), token_ids, seq.request.sampling.top_logprobs or 0)
    return _as_tokens([seq] * len(logits), [token_ids, *reported])


def _bitmasks_by_row(batch: list[Scheduled]) -> dict[int, np.ndarray]:
    found: dict[int, np.ndarray] = {}
    first_row = 0
    for item in batch:
        if item.bitmask is not None:
            found.update(enumerate(item.bitmask[: item.num_logits], first_row))
        first_row += item.num_logits
    return found


def _reported(logprobs: Tensor, token_ids: Tensor, num_top: int) -> list[Tensor]:
    """The log-probabilities of `token_ids`, then the best of each row and their ids."""
    own = logprobs.gather(1, token_ids[:, None])[:, 0]
    return [own, *logprobs.topk(min(num_top, logprobs.shape[1]))]


def _as_tokens(seqs: list[Sequence], results: Collection[Tensor]) -> list[Token]:
    """`results` has the ids, and perhaps what `_reported` gives. Rows beyond `seqs` are padding."""
    columns = [x.tolist() for x in results]
    if len(columns) == 1:
        return list(map(Token, columns[0][: len(seqs)]))
    tokens = []
    for seq, token_id, logprob, top_values, top_ids in zip(seqs, *columns, strict=False):
        top = tuple(zip(top_ids, top_values, strict=True))
        tokens.append(Token(token_id, logprob, top[: seq.request.sampling.top_logprobs]))
    return tokens
