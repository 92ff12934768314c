"""Each row's next token, by its own settings and its own random numbers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accelerate_awq.custom_ops import ops
from accelerate_awq.engine import lm_head
from accelerate_awq.engine.sequence import Bias, SamplingParams, Sequence, Token

_SPARE_TOKENS = 512  # of the history; once they are used up, the tensors are made again


class NonFiniteLogits(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "The model's logits are NaN or infinite, or the settings forbid every token. If the model is in float16, "
            "it may overflow: load it in bfloat16 or float32. Otherwise check its weights and the generation config."
        )


class Sampler:
    """The settings of some sequences, as tensors with an entry for each row. It serves for as long as they stay."""

    def __init__(self, seqs: list[Sequence], device: torch.device) -> None:
        self._seqs, self._device = seqs, device
        self._lengths, self._num_steps = [len(seq.token_ids) for seq in seqs], 0
        self._params = params = [seq.sampling for seq in seqs]
        self._seq_lens, self._seeds = (self._tensor(x, torch.long) for x in (self._lengths, (s.seed for s in seqs)))
        self._cuts = [self._setting(name) for name in ("temperature", "top_k", "top_p", "min_p")]
        self._history = self._penalties = None
        if any(own.has_penalties or own.biases for own in params):
            texts = [seq.as_tensor()[0, : None if seq.sampling.has_penalties else 0] for seq in seqs]
            spare = _SPARE_TOKENS * any(own.has_penalties for own in params)
            self._history = torch.nn.functional.pad(pad_sequence(texts, batch_first=True), (0, spare)).to(device)
            self._penalties = self._penalty_tensors()
        self._has_processors = any(own.processors for own in params)
        self._top_logprobs = max((own.top_logprobs for own in params if own.top_logprobs is not None), default=None)
        self.head = self._screened_head()

    def serves(self, seqs: list[Sequence]) -> bool:
        steps = self._num_steps
        is_same = seqs == self._seqs and steps < _SPARE_TOKENS
        return is_same and [len(seq.token_ids) - steps for seq in seqs] == self._lengths

    def choose(self, logits: Tensor) -> Tensor:
        """`logits` is float32 `[rows, vocabulary]`, and is overwritten. A row that has no finite one gets -1."""
        if self._penalties is not None:
            ops.dispatch("penalize", logits, self._history, self._seq_lens, *self._penalties)
        for row, seq in enumerate(self._seqs) if self._has_processors else ():
            for processor in seq.sampling.processors:
                logits[row : row + 1] = processor(seq.as_tensor().to(logits.device), logits[row : row + 1])
        return ops.dispatch("sample", logits, *self._cuts, self._seeds, self._seq_lens)

    def advance(self, token_ids: Tensor) -> None:
        """Take these for the rows' next tokens."""
        if self._history is not None and self._history.shape[1]:
            column = token_ids.clamp(min=0)[:, None]
            self._history.scatter_(1, self._seq_lens[:, None].clamp(max=self._history.shape[1] - 1), column)
            if self.head is not None and self.head.lowered is not None:
                self.head.lowered.scatter_(2, column[:, None], True)
        self._seq_lens += 1
        self._num_steps += 1

    def logprobs(self, logits: Tensor) -> Tensor | None:
        return None if self._top_logprobs is None else logits.log_softmax(1)

    def read(self, token_ids: Tensor, logprobs: Tensor | None) -> list[Token]:
        if logprobs is None:
            return list(map(Token, token_ids.tolist()))
        chosen = logprobs.gather(1, token_ids.clamp(min=0)[:, None])[:, 0]
        values, ids = logprobs.topk(min(self._top_logprobs or 0, logprobs.shape[1]))
        rows = zip(self._params, token_ids.tolist(), chosen.tolist(), ids.tolist(), values.tolist(), strict=True)
        return [
            Token(token, logprob, tuple(zip(*top, strict=True))[: own.top_logprobs])
            for own, token, logprob, *top in rows
        ]

    def _tensor(self, values: Iterable[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(list(values), dtype=dtype, device=self._device)

    def _setting(self, name: str) -> Tensor | None:
        values, neutral = [getattr(own, name) for own in self._params], getattr(SamplingParams, name)
        if all(value == neutral for value in values):
            return None
        return self._tensor(values, torch.long if name == "top_k" else torch.float32)

    def _penalty_tensors(self) -> tuple[Tensor, ...]:
        width = max(len(own.biases) for own in self._params)
        biases = [[*own.biases, *[Bias(0, 0.0, 0)] * (width - len(own.biases))] for own in self._params]
        until = (
            [seq.prompt_len + bias.new_tokens for bias in own] for seq, own in zip(self._seqs, biases, strict=True)
        )
        names = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        return (
            self._tensor((seq.prompt_len for seq in self._seqs), torch.long),
            *(self._tensor(getattr(own, name) for own in self._params) for name in names),
            self._tensor(([bias.token_id for bias in own] for own in biases), torch.long),
            self._tensor([bias.value for bias in own] for own in biases),
            self._tensor(until, torch.long),
        )

    def _screened_head(self) -> lm_head.ScreenedHead | None:
        screen, counts = self._seqs[0].screen, [own.num_deciding_logits for own in self._params]
        if screen is None or len(counts) > lm_head.MAX_ROWS or any(seq.screen is not screen for seq in self._seqs):
            return None
        if (top_k := max(counts)) > min(lm_head.MAX_TOP_K, screen.outputs):
            return None
        if self._history is None:
            return lm_head.ScreenedHead(screen, top_k, None)
        lowered = self._history.new_zeros((len(counts), screen.outputs), dtype=torch.bool).scatter_(
            1, self._history, True
        )
        for row, own in zip(lowered, self._params, strict=True):
            row[[bias.token_id for bias in own.biases]] = True
        return lm_head.ScreenedHead(screen, top_k, lowered[:, None])
