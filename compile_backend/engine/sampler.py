"""Each row's next token, by its own settings and its own random numbers."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.engine import lm_head
from accelerate_awq.engine.batch import InputBuffers, coarse_bucket
from accelerate_awq.engine.buffers import Buffers
from accelerate_awq.engine.sequence import Row, Scheduled, Sequence, Token
from accelerate_awq.model_patches.paged.kv_cache import BLOCK_SIZE
from accelerate_awq.model_patches.parallel import ranks

MAX_FED_ROWS = 4096
_MAX_UNRECORDED = 32
_CUTS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class NonFiniteLogits(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "The model's logits are NaN or infinite, or the settings forbid every token. If the model is in float16, "
            "it may overflow: load it in bfloat16 or float32. Otherwise check its weights and the generation config."
        )


class SamplerShape(NamedTuple):
    """All that decides which kernels choose the tokens."""

    rows: int
    cuts: tuple[str, ...]
    history: int  # tokens of each row that its penalties may read
    biases: int


class _Settings(Buffers):
    """An entry for each row."""

    def __init__(self, shape: SamplerShape, last_tokens: Tensor) -> None:
        rows, biases = (shape.rows,), (shape.rows, max(shape.biases, 1))
        parts = {name: (rows, torch.long if name == "top_k" else torch.float32) for name in _CUTS + _PENALTIES}
        super().__init__(
            parts
            | dict.fromkeys(("seeds", "prompt_lens"), (rows, torch.long))
            | {"bias_ids": (biases, torch.long), "bias": (biases, torch.float32), "bias_until": (biases, torch.long)}
            | {"history": ((shape.rows, max(shape.history, 1)), torch.long)},
            last_tokens.device,
        )
        self.shape, tensors = shape, self.tensors
        self.tokens = last_tokens[: shape.rows] if shape.rows <= MAX_FED_ROWS else last_tokens.new_empty(rows)
        self.cuts = [tensors[name] if name in shape.cuts else None for name in _CUTS]
        self.penalties = [tensors[name] for name in ("prompt_lens", *_PENALTIES, "bias_ids", "bias", "bias_until")]

    def fill(self, rows: list[Row]) -> None:
        """Rows that only pad keep what they had."""
        arrays, count, penalizes = self.arrays, len(rows), self.shape.history or self.shape.biases
        for name in self.shape.cuts + (_PENALTIES if penalizes else ()):
            arrays[name][:count] = [getattr(row.seq.sampling, name) for row in rows]
        arrays["seeds"][:count] = [row.seq.seed for row in rows]
        arrays["bias_until"].fill(0)
        for index, (seq, draft) in enumerate(rows if penalizes else ()):
            arrays["prompt_lens"][index] = seq.prompt_len
            if seq.sampling.has_penalties:
                arrays["history"][index, : (known := len(seq.token_ids))] = seq.token_ids
                arrays["history"][index, known : known + len(draft)] = draft
            for at, bias in enumerate(seq.sampling.biases):
                arrays["bias_ids"][index, at], arrays["bias"][index, at] = bias.token_id, bias.value
                arrays["bias_until"][index, at] = seq.prompt_len + bias.new_tokens
        self.send()


class Sampler:
    """A step's tokens stay on the device, where the next step may take them as its input before the host has them."""

    def __init__(self, device: torch.device, is_split: bool) -> None:
        transfers = device_for(device).transfers
        self._device, self._is_split, self._transfers = device, is_split, transfers and transfers(device)
        self._last_tokens = torch.zeros(MAX_FED_ROWS, dtype=torch.long, device=device)
        self._recorded: dict[SamplerShape, _Settings] = {}
        self._unrecorded: dict[SamplerShape, _Settings] = {}
        self.forget()

    def forget(self) -> None:
        self.rows: list[Row] = []
        self._next: list[tuple[Sequence, int]] | None = None  # the sequences and lengths that need no new settings
        self._settings: _Settings | None = None
        self._logprobs: list[Tensor] = []

    def begin(self, batch: list[Scheduled], masks: dict[Sequence, np.ndarray]) -> None:
        """`masks` has the grammars' bitmasks, with a row for each of the sequence's logits."""
        now = [(item.seq, item.stop) for item in batch for _ in range(item.num_logits)]
        is_same, self._next, self._masks = now == self._next, None, masks
        if not is_same:
            self._settings = None
            self.rows = [Row(item.seq, item.seq.lookahead[:n]) for item in batch for n in range(item.num_logits)]
            params = {id(row.seq.sampling): row.seq.sampling for row in self.rows}.values()
            sampled = [own for own in params if own.temperature]
            sorts = any(own.top_k or own.top_p < 1 for own in sampled)
            self._cuts = _CUTS if sorts else ("temperature", "min_p") if sampled else ()
            self._has_penalties = any(own.has_penalties for own in params)
            self._biases = max((coarse_bucket(len(own.biases), 4) for own in params if own.biases), default=0)
            self.has_processors = any(own.processors for own in params)
            self._top_logprobs = max((own.top_logprobs for own in params if own.top_logprobs is not None), default=None)
            self._top_k = lm_head.screened_top_k(self.rows)
        if not any(row.draft for row in self.rows):
            self._next = [(seq, stop + 1) for seq, stop in now]

    @property
    def tokens(self) -> Tensor:
        """Where `choose` leaves them."""
        assert self._settings is not None
        return self._settings.tokens

    @property
    def penalizes(self) -> bool:
        return self._has_penalties or self._biases > 0

    @property
    def is_recordable(self) -> bool:
        return not (self.has_processors or self._masks or self._top_logprobs is not None)

    @property
    def needs_tokens(self) -> bool:
        """Whether the host must have this step's tokens to prepare the next."""
        return bool(self.has_processors or self._masks or self._next is None)

    def screened_head(self) -> lm_head.ScreenedHead | None:
        """For the settings that are bound."""
        if self._top_k is None or (settings := self._settings) is None:
            return None
        lowered_ids = [settings.tensors["history"]] * self._has_penalties
        lowered_ids += [settings.tensors["bias_ids"]] * bool(self._biases)
        return lm_head.ScreenedHead.of(self.rows, self._top_k, self._masks, lowered_ids)

    def bind(self, inputs: InputBuffers, is_recorded: bool) -> SamplerShape:
        """Send the settings, unless they are there."""
        history = self._has_penalties and coarse_bucket(inputs.shape.width, 64) * BLOCK_SIZE
        shape = SamplerShape(inputs.shape.logits, self._cuts, history, self._biases)
        if (settings := self._recorded.get(shape) or self._unrecorded.get(shape)) is None:
            if len(self._unrecorded) >= _MAX_UNRECORDED:
                self._unrecorded.clear()
            settings = self._unrecorded[shape] = _Settings(shape, self._last_tokens)
        if is_recorded:
            self._recorded[shape] = settings
        if settings is not self._settings:
            settings.fill(self.rows)
            self._settings = settings
        return shape

    def feed(self, inputs: InputBuffers) -> None:
        """Put the last step's tokens into the inputs and the histories. Doing so again changes nothing."""
        settings, batch = self._settings, inputs.batch
        assert settings is not None
        last_tokens = None if self._transfers is None else self._last_tokens
        history = settings.tensors["history"] if settings.shape.history else None
        if last_tokens is not None or history is not None:
            ops.dispatch("feed", batch.input_ids, last_tokens, history, batch.logits_indices, inputs.logits_seq_lens)

    def choose(self, logits: Tensor, inputs: InputBuffers) -> None:
        """From `logits` `[rows, vocabulary]`, which may be overwritten. A row that has no finite one gets -1."""
        settings, seq_lens = self._settings, inputs.logits_seq_lens
        assert settings is not None
        if self.penalizes or not self.is_recordable:  # `sample_into` alone takes any type
            logits = logits.float()
        logprobs = None if self._top_logprobs is None else logits.log_softmax(1)
        if self.penalizes:
            ops.dispatch("penalize", logits, settings.tensors["history"], seq_lens, *settings.penalties)
        if self._masks:
            self._mask(logits)
        for index, row in enumerate(self.rows) if self.has_processors else ():
            for processor in row.seq.sampling.processors:
                logits[index : index + 1] = processor(row.seq.as_tensor().to(logits.device), logits[index : index + 1])
        ops.dispatch("sample_into", logits, *settings.cuts, settings.tensors["seeds"], seq_lens, settings.tokens)
        if self._is_split:  # ranks whose arithmetic differs in the last bit must still agree
            settings.tokens.copy_(ranks.first_ones_tensor(settings.tokens))
        if logprobs is not None:
            chosen = logprobs.gather(1, settings.tokens.clamp(min=0)[:, None])[:, 0]
            self._logprobs = [chosen, *logprobs.topk(min(self._top_logprobs or 0, logprobs.shape[1]))]

    def fetch(self) -> Callable[[], list[Token]]:
        """A function that waits for this step's tokens, one for each row."""
        rows, settings = self.rows, self._settings
        if not rows or settings is None:
            return list
        results, self._logprobs = [settings.tokens, *self._logprobs], []
        wait = self._transfers.fetch(results) if self._transfers else lambda: results
        return lambda: _tokens([row.seq for row in rows], wait())

    def _mask(self, logits: Tensor) -> None:
        indices = [index for index, row in enumerate(self.rows) if row.seq in self._masks]
        bitmask = np.concatenate(list(self._masks.values())).view(np.uint8)
        inputs = Buffers({"rows": ((len(indices),), torch.long), "bits": (bitmask.shape, torch.uint8)}, self._device)
        inputs.arrays["rows"][:], inputs.arrays["bits"][:] = indices, bitmask
        inputs.send()
        rows, bits = inputs.tensors.values()
        logits.index_add_(0, rows, torch.embedding(self._biases_of_byte, bits.int()).flatten(1)[:, : logits.shape[1]])

    @cached_property
    def _biases_of_byte(self) -> Tensor:
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        return torch.tensor(np.where(bits, 0, -np.inf), dtype=torch.float32, device=self._device)


def score(seq: Sequence, start: int, logits: Tensor) -> list[Token]:
    """The tokens of `seq` that follow those from `start` on, which gave `logits`, with their log-probabilities."""
    token_ids = torch.tensor(seq.token_ids[start + 1 : start + 1 + len(logits)].tolist(), device=logits.device)
    logprobs = logits.log_softmax(1)
    top = logprobs.topk(min(seq.sampling.top_logprobs or 0, logprobs.shape[1]))
    return _tokens([seq] * len(logits), [token_ids, logprobs.gather(1, token_ids[:, None])[:, 0], *top])


def _tokens(seqs: list[Sequence], results: Collection[Tensor]) -> list[Token]:
    columns = [x.tolist() for x in results]
    if len(columns) == 1:
        return list(map(Token, columns[0][: len(seqs)]))
    return [
        Token(token, logprob, tuple(zip(ids, values, strict=True))[: seq.sampling.top_logprobs])
        for seq, token, logprob, values, ids in zip(seqs, *columns, strict=False)
    ]
