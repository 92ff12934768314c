"""From the scheduler's plan to the model's output, in as few passes through the model as the plan allows."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from accelerate_awq.engine.execution.model_runner import ModelRunner, Sampled
from accelerate_awq.engine.execution.sampler import MAX_PENDING_ROWS, prompt_logprobs
from accelerate_awq.engine.request import OutputKind
from accelerate_awq.engine.sequence import Token
from accelerate_awq.engine.step import ModelOutput, Scheduled, SchedulerOutput


@dataclass(frozen=True, eq=False)
class Launch:
    """A step that the device has been given, and may still be working on."""

    wait: Callable[[], ModelOutput]
    has_tokens_on_device: bool = False  # in the sampler's `last_tokens`, row by row


class Executor:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._on_device: Launch | None = None

    def can_follow(self, launch: Launch) -> bool:
        """Whether a next step could take the tokens of `launch` on the device, with no help from the host."""
        return launch is self._on_device

    def execute(self, step: SchedulerOutput) -> Launch:
        self._on_device = None
        try:
            passes = split_into_passes(step.batch, self._runner.model.mixes_prefill)
            if len(passes) == 1 and step.batch[0].output is OutputKind.TOKENS:
                return self._launch(step.batch)
            output = ModelOutput()
            for batch in passes:  # each reuses the buffers of the one before, so that one is waited for
                self._run(batch, output)
            return Launch(lambda: output)
        except BaseException:
            self._runner.reset()
            raise

    def reset(self) -> None:
        self._on_device = None
        self._runner.reset()

    def _launch(self, batch: list[Scheduled]) -> Launch:
        sampled = self._runner.sample(batch)
        wait_for_tokens = sampled.step.fetch()
        launch = Launch(
            lambda: _with_tokens(ModelOutput(), batch, sampled, wait_for_tokens()), has_tokens_on_device=True
        )
        metadata = sampled.step.metadata
        # After a draft, only the host can tell which of a sequence's rows has its newest token.
        needs_host = metadata.needs_tokens_on_host or any(item.draft for item in batch)
        if not needs_host and 0 < len(metadata.rows) <= MAX_PENDING_ROWS:
            self._on_device = launch
        return launch

    def _run(self, batch: list[Scheduled], output: ModelOutput) -> None:
        kind = batch[0].output
        if kind is OutputKind.TOKENS:
            sampled = self._runner.sample(batch)
            _with_tokens(output, batch, sampled, sampled.step.fetch()())
            return
        logits = self._runner.logits(batch)
        for item, own in zip(batch, logits.split([item.num_logits for item in batch]), strict=True):
            if kind is OutputKind.LOGITS:
                output.logits[item.seq] = own.clone()
            else:
                output.prompt_logprobs[item.seq] = prompt_logprobs(item, own)


def split_into_passes(batch: list[Scheduled], mixes_prefill: bool) -> list[list[Scheduled]]:
    """Usually there is one. The pass with pending tokens comes first, before another overwrites them on the device."""
    if len(batch) == 1:
        return [batch]
    passes: dict[Hashable, list[Scheduled]] = {OutputKind.TOKENS: []}
    for item in batch:
        passes.setdefault(_pass_key(item, mixes_prefill), []).append(item)
    return [own for own in passes.values() if own]


def _pass_key(item: Scheduled, mixes_prefill: bool) -> Hashable:
    is_scored = item.output is OutputKind.PROMPT_LOGPROBS  # its logits take much memory
    if is_scored or item.has_embeds or (not mixes_prefill and item.num_tokens > 1):
        return item.seq
    if item.output is OutputKind.LOGITS:  # a RoPE that changes gives all rows of a pass the frequencies of the longest
        return item.seq.request.caller
    return OutputKind.TOKENS


def _with_tokens(output: ModelOutput, batch: list[Scheduled], sampled: Sampled, tokens: list[Token]) -> ModelOutput:
    first_row = 0
    for item in batch:
        output.tokens[item.seq] = tokens[first_row : first_row + item.num_logits]
        first_row += item.num_logits
    output.is_screened |= sampled.is_screened
    return output
