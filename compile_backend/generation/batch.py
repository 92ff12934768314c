"""What `accelerate_awq` installs as `model.generate_batch`."""

import inspect
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from huggingface_hub.utils.tqdm import tqdm
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from accelerate_awq.custom_ops.runtime import fallback_log, interrupts
from accelerate_awq.engine import Engine, Request, Sequence, Session, Unsupported
from accelerate_awq.generation.config import ConfigReader
from accelerate_awq.generation.generate import Generate
from accelerate_awq.generation.rules import draw_seeds, is_callers_own
from accelerate_awq.generation.watch import Watch
from accelerate_awq.model_patches.parallel import ranks

_DEFAULT_NEW_TOKENS = 20  # also transformers' default `max_length`
_ARGUMENTS = {*inspect.signature(GenerationMixin.generate).parameters, "tokenizer"}


class GenerateBatch:
    def __init__(self, generate: Generate) -> None:
        self._generate = generate

    def __call__(
        self,
        inputs: Iterable[Iterable[int]],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: object = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        **changes: Any,
    ) -> dict[str, GenerationOutput]:
        """As transformers' method. Settings may also be given by name, as to `generate`."""
        generate = self._generate
        model = generate.model
        fallback_log.clear(generate)  # the log speaks of the last batch
        theirs = [name for name in changes if name not in _ARGUMENTS and not hasattr(model.generation_config, name)]
        if continuous_batching_config is not None:
            theirs.append("continuous_batching_config")
        if persistent_manager:
            theirs.append("persistent_manager")
        if theirs:
            if ranks.is_tensor_parallel(model):
                raise ValueError(f"A model that is split over ranks does not take {theirs[0]}. Leave it out.")
            what = f"ran on transformers' engine, because ours does not take {theirs[0]}"
            self._note(what)
            fallback_log.record(generate.engines, f"generate_batch {what}")
            options = (continuous_batching_config, record_timestamps, progress_bar, persistent_manager, warmup)
            stock: Any = type(model)
            return stock.generate_batch(model, inputs, generation_config, *options, **changes)

        vocab_size = model.config.get_text_config(decoder=True).vocab_size
        prompts = [_token_ids(given, index, vocab_size) for index, given in enumerate(inputs)]
        reader = ConfigReader(model, generation_config, **changes)
        with tqdm(total=len(prompts), unit="request", disable=not progress_bar) as bar:
            try:
                return generate.engines.call(
                    lambda session: self._run(session, reader, prompts, record_timestamps, bar)
                )
            except Unsupported as error:
                self._note(f"called generate for each prompt, because {error}")
            return self._one_by_one(reader, prompts, bar)

    def _run(
        self, session: Session, reader: ConfigReader, prompts: list[list[int]], timestamps: bool, bar: tqdm
    ) -> dict[str, GenerationOutput]:
        reader.check()
        engine = session.engine
        seqs = _sequences(engine, reader, prompts, timestamps)
        bar.total = len(seqs)
        with interrupts.deferred():
            try:
                interrupts.allowed(lambda: _complete(engine, list(seqs.values()), bar))
            finally:
                engine.abort(seqs.values())
        if engine.eager_reason is not None:
            self._note(f"ran eagerly, because {engine.eager_reason}")
            session.warn_of_eager_steps(engine.eager_reason)
        return {name: _output(name, seq) for name, seq in seqs.items()}

    def _note(self, what: str) -> None:
        fallback_log.record(self._generate, f"generate_batch {what}", warns=False)

    def _one_by_one(self, reader: ConfigReader, prompts: list[list[int]], bar: tqdm) -> dict[str, GenerationOutput]:
        outputs = {}
        for index, prompt in enumerate(prompts):
            started = time.perf_counter()
            count = _max_new_tokens(reader.config, prompt, index, None)
            answers = reader.generate(prompt, max_new_tokens=count)
            for name, answer in zip(_names(index, reader.config), answers, strict=True):
                seq = Sequence(prompt)
                seq.token_ids.extend(answer)
                seq.stats.started = started
                seq.stats.finished = time.perf_counter()
                outputs[name] = _output(name, seq)
            bar.update()
        return outputs


def _complete(engine: Engine, seqs: list[Sequence], bar: tqdm) -> None:
    watches = [Watch(seq) for seq in seqs if any(map(is_callers_own, seq.request.stop.criteria))]
    engine.add(seqs)
    while watches:
        engine.step()
        watches = [watch for watch in watches if not watch.has_ended(engine)]
    for seq in seqs:
        engine.complete([seq])
        bar.update()


def _token_ids(given: Iterable[int], index: int, vocab_size: int) -> list[int]:
    prompt = [] if isinstance(given, str | int) else list(map(int, given))
    if not prompt or min(prompt) < 0 or max(prompt) >= vocab_size:
        raise ValueError(f"Input {index} is no list of token ids under {vocab_size}. Tokenise each prompt first.")
    return prompt


def _max_new_tokens(config: GenerationConfig, prompt: list[int], index: int, context: int | None) -> int:
    is_default = config.max_length in (None, _DEFAULT_NEW_TOKENS)
    count = config.max_new_tokens or (_DEFAULT_NEW_TOKENS if is_default else config.max_length - len(prompt))
    if context is not None:
        count = min(count, context - len(prompt))
    if count < 1:
        raise ValueError(f"Input {index} has {len(prompt)} tokens, which leaves no room to answer. Shorten it.")
    return int(count)


def _names(index: int, config: GenerationConfig) -> list[str]:
    return [*(f"req_{index}__child#{child}" for child in range((config.num_return_sequences or 1) - 1)), f"req_{index}"]


def _sequences(engine: Engine, reader: ConfigReader, prompts: list[list[int]], timestamps: bool) -> dict[str, Sequence]:
    decoder = engine.decoder
    requests: dict[str, tuple[list[int], Request]] = {}
    for index, prompt in enumerate(prompts):
        wanted_length = len(prompt) + _max_new_tokens(reader.config, prompt, index, None)
        if decoder.dynamic_ropes and wanted_length > decoder.context_length:
            raise Unsupported(f"the rotary's frequencies change after {decoder.context_length} tokens")
        count = _max_new_tokens(reader.config, prompt, index, decoder.context_length)
        for name in _names(index, reader.config):
            sampling, stop = reader.rules_for(prompt, engine.vocab_size, max_new_tokens=count)
            if any(map(is_callers_own, sampling.processors)):
                raise Unsupported("a logits processor is the caller's own")
            requests[name] = prompt, Request(sampling, stop, records_timestamps=timestamps)
    if not reader.config.do_sample:
        return {name: Sequence(prompt, request) for name, (prompt, request) in requests.items()}
    if engine.is_tensor_parallel:
        ranks.share_seed()
    seeded = zip(requests.items(), draw_seeds(len(requests)), strict=True)
    return {name: Sequence(prompt, replace(request, seed=seed)) for (name, (prompt, request)), seed in seeded}


def _output(name: str, seq: Sequence) -> GenerationOutput:
    return GenerationOutput(
        name,
        seq.token_ids[: seq.prompt_len].tolist(),
        seq.output_ids,
        error=None if seq.error is None else str(seq.error),
        status=RequestStatus.FINISHED if seq.error is None else RequestStatus.FAILED,
        lifespan=(seq.stats.started, seq.stats.finished),
        timestamps=seq.stats.timestamps if seq.request.records_timestamps else None,
    )
