"""The third stage of a step: each sequence takes its results, and keeps in the cache what has turned out right."""

import time

from transformers import MaxTimeCriteria

from accelerate_awq.engine.errors import NonFiniteLogits
from accelerate_awq.engine.kv_cache.coordinator import CacheCoordinator
from accelerate_awq.engine.request import OutputKind
from accelerate_awq.engine.scheduler import Scheduler
from accelerate_awq.engine.sequence import Output, Sequence, Token
from accelerate_awq.engine.spec_decode.speculator import Speculator
from accelerate_awq.engine.step import ModelOutput, Scheduled, SchedulerOutput


class Updater:
    def __init__(self, scheduler: Scheduler, cache: CacheCoordinator, speculator: Speculator) -> None:
        self._scheduler = scheduler
        self._cache = cache
        self._speculator = speculator

    def update(self, step: SchedulerOutput, results: ModelOutput) -> list[Output]:
        outputs = []
        for item in step.batch:
            seq = item.seq
            if seq.finish_reason is not None or seq in step.dropped:  # it ended while this step was pending
                continue
            if not item.num_logits:
                self._commit(seq, item.stop)
            elif item.output is OutputKind.TOKENS:
                outputs += self._take_tokens(item, results.tokens[seq], results.is_screened)
            elif item.output is OutputKind.PROMPT_LOGPROBS:
                seq.prompt_logprobs[item.start :] = results.prompt_logprobs[seq]
                self._commit(seq, item.stop)
            else:
                seq.logits.append(results.logits[seq])
                self._commit(seq, item.stop)
                if item.stop == len(seq.token_ids):
                    self._scheduler.finish(seq, "stop")
        return outputs

    def _take_tokens(self, item: Scheduled, tokens: list[Token], is_screened: bool) -> list[Output]:
        seq = item.seq
        if len(seq.token_ids) > seq.prompt_len:
            seq.stats.num_steps += 1
            seq.stats.num_screened_steps += is_screened
        verified = tokens
        if item.draft:
            verified = _verified(self._speculator.token_ids(item), tokens)
            self._speculator.note_result(seq, len(item.draft), len(verified) - 1)
        outputs: list[Output] = []
        for token in verified:
            try:
                _append(seq, token)
                reason = _finish_reason(seq)
            except Exception as error:
                self._scheduler.finish(seq, "error", error)
                return [*outputs, Output(seq, None, "error")]
            outputs.append(Output(seq, token, reason))
            if reason is not None:
                break
        # The newest token is only chosen, and the next step computes it. All before it were computed in this one.
        self._commit(seq, len(seq.token_ids) - 1)
        if outputs[-1].finish_reason is not None:
            self._scheduler.finish(seq, outputs[-1].finish_reason)
        elif len(seq.token_ids) >= seq.restart_len:
            self._scheduler.restart(seq)
        return outputs

    def _commit(self, seq: Sequence, num_computed: int) -> None:
        if seq in self._scheduler.running:  # or it was pre-empted while this step was pending, and has no blocks
            self._cache.commit(seq, num_computed)


def _verified(draft: tuple[int, ...], tokens: list[Token]) -> list[Token]:
    """The tokens that steps without a draft would have given.

    `tokens[0]` follows the text, and `tokens[i + 1]` follows `draft[i]`. Each was chosen with the random numbers of its
    position. So it is the right one as long as the draft before it equals what was chosen, and the rest is rejected.
    """
    for index, token_id in enumerate(draft):
        if tokens[index].id != token_id:
            return tokens[: index + 1]
    return tokens


def _append(seq: Sequence, token: Token) -> None:
    seq.processed_logits = None
    if token.id < 0:
        raise NonFiniteLogits
    if seq.request.grammar is not None:
        seq.request.grammar.accept(token.id)
    seq.token_ids.append(token.id)
    if seq.request.records_timestamps:
        seq.stats.timestamps.append(time.perf_counter())


def _finish_reason(seq: Sequence) -> str | None:
    stop = seq.request.stop
    if seq.token_ids[-1] in stop.eos_token_ids:
        return "stop"
    for criterion in stop.criteria:
        if criterion(seq.as_tensor(), None):
            return "length" if isinstance(criterion, MaxTimeCriteria) else "stop"
    return "length" if len(seq.token_ids) >= seq.max_len else None
