"""Which guesses are worth a row of the next step. Nothing here reads a clock, so the same call takes the same steps."""

import heapq
from collections.abc import Collection, Iterator
from itertools import islice
from typing import cast

import torch
from torch import Tensor

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.engine.runner import Runner
from accelerate_awq.engine.sequence import Sequence

MAX_ROWS = 16  # of a step with drafts; beyond, the head is not screened
_MIN_GAIN = 1.03
_WAIT_COST = 0.25  # in steps: after a draft, a device that could have run ahead waits for the host
_EXPERTS_WEIGHT = 3  # each row reads experts of its own


class Speculator:
    def __init__(self, runner: Runner) -> None:
        decoder, device = runner.decoder, device_for(runner.cache.device)
        self._cost, self._wait = device.kernels.row_cost, _WAIT_COST * (device.transfers is not None)
        is_exact = runner.cache.device.type == "cpu" and not device.uses_inductor  # a draft must not change one bit
        self._max_rows = min(runner.summary.invariant_rows, MAX_ROWS) if is_exact and runner.summary else MAX_ROWS
        obstacles = {
            "the step is eager": runner.summary is None,
            "a recurrent state cannot take back a wrong guess": not runner.cache.can_roll_back,
            "attention has no kernel for several tokens": not runner.mixes_prompts,
            "a step with more rows would round differently": self._max_rows < 2,
        }
        self.obstacle = next((reason for reason, applies in obstacles.items() if applies), None)
        has_experts = runner.summary is not None and "expert_matmul" in runner.summary.ops
        self._weight = (2 if decoder.dtype == torch.float32 else 1) * (_EXPERTS_WEIGHT if has_experts else 1)
        # At about this length a row's attention costs as much as its matmuls.
        self._long_text = 4 * cast(Tensor, decoder.model.get_input_embeddings().weight).shape[-1]

    def drafts(self, seqs: Collection[Sequence]) -> dict[Sequence, list[int]]:
        """For sequences that all decode: the drafts that promise the most tokens for the step's cost."""
        if not 0 < (rows := len(seqs)) < self._max_rows:
            return {}
        if not (each := [_guesses(seq) for seq in seqs if seq.drafter is not None]):
            return {}
        guesses = each[0] if len(each) == 1 else heapq.merge(*each, key=lambda guess: -guess[0])
        weight = self._weight + max(len(seq.token_ids) for seq in seqs) / self._long_text
        best, tokens = _MIN_GAIN * rows / self._cost.of(rows, weight), float(rows)
        taken, count = list[tuple[Sequence, int]](), 0
        for chance, seq, token in islice(guesses, self._max_rows - rows):
            cost = self._cost.of(rows + len(taken) + 1, weight)
            if chance < best * (cost - self._cost.of(rows + len(taken), weight)):  # nor will any later one pay
                break
            taken.append((seq, token))
            if (rate := (tokens := tokens + chance) / (cost + self._wait)) > best:
                best, count = rate, len(taken)
        found: dict[Sequence, list[int]] = {}
        for seq, token in taken[:count]:
            found.setdefault(seq, []).append(token)
        return found


def _guesses(seq: Sequence) -> Iterator[tuple[float, Sequence, int]]:
    assert seq.drafter is not None
    guesses = seq.drafter.guesses(seq.token_ids)
    if seq.grammar is not None and (forced := seq.grammar.forced()):
        guesses = ((token, 1.0) for token in forced)
    for token, chance in islice(guesses, max(seq.max_len - len(seq.token_ids) - 1, 0)):
        yield chance, seq, token
