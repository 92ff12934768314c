"""What `accelerate_awq` installs as `model.generate_batch`."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
from huggingface_hub.utils.tqdm import tqdm
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from accelerate_awq.batching.job import Job, Sampling
from accelerate_awq.batching.pages import PAGE
from accelerate_awq.batching.runner import Runner, Unsupported, context_of
from accelerate_awq.batching.scheduler import Scheduler
from accelerate_awq.custom_ops.cpu.threads import sole_team
from accelerate_awq.custom_ops.packing import round_up
from accelerate_awq.decoding.engine import Engine
from accelerate_awq.decoding.workspace import PagedWorkspace
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.parallel import ranks

_DEFAULT_NEW_TOKENS = 20
_UNDERSTOOD = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_return_sequences"}
_UNDERSTOOD |= {"max_new_tokens", "max_length", "eos_token_id", "bos_token_id", "pad_token_id", "transformers_version"}


def default_batch(model: PreTrainedModel) -> int:
    """A CPU is bound by arithmetic long before an accelerator is."""
    return 32 if model.device.type == "cpu" else 256


def sampling_of(settings: GenerationConfig) -> Sampling:
    names = ("temperature", "top_k", "top_p", "min_p") * bool(settings.do_sample) + ("repetition_penalty",)
    return Sampling(**{name: given for name in names if (given := getattr(settings, name)) is not None})


def ends_of(settings: GenerationConfig) -> frozenset[int]:
    return frozenset(() if settings.eos_token_id is None else torch.as_tensor(settings.eos_token_id).flatten().tolist())


class BatchGenerator:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self._kept: PagedWorkspace | None = None  # where recorded graphs need its addresses
        self._turn = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchGenerator, (self.model,)

    def __call__(
        self,
        inputs: Sequence[Sequence[int]],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: Any = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        **changes: Any,
    ) -> dict[str, GenerationOutput]:
        """As transformers' method. Settings may also be given by name, as to `generate`."""
        if (engine := Engine.of(self.model)) is not None:
            try:
                if continuous_batching_config is not None or persistent_manager:
                    raise Unsupported("continuous_batching_config and persistent_manager are settings of that engine")
                settings, unusual = hf_compat.resolved_settings(self.model, generation_config, changes)
                if others := sorted(unusual.keys() - _UNDERSTOOD):
                    raise Unsupported(f"ours does not take {', '.join(others)}")
                with self._turn, sole_team():
                    return self._run(engine, self._jobs(inputs, settings, unusual), record_timestamps, progress_bar)
            except Unsupported as error:
                if ranks.is_split(self.model):
                    raise
                engine.last_batch = f"generate_batch ran on transformers' engine, because {error}"
        stock: Any = type(self.model)
        options = (continuous_batching_config, record_timestamps, progress_bar, persistent_manager, warmup)
        return stock.generate_batch(self.model, inputs, generation_config, *options, **changes)

    def _jobs(
        self, inputs: Sequence[Sequence[int]], settings: GenerationConfig, unusual: dict[str, Any]
    ) -> dict[str, Job]:
        jobs, sampling, context = {}, sampling_of(settings), context_of(self.model)
        vocabulary = self.model.config.get_text_config(decoder=True).vocab_size
        for index, given in enumerate(inputs):
            prompt = [] if isinstance(given, str | int) else list(map(int, given))
            if not prompt or min(prompt) < 0 or max(prompt) >= vocabulary:
                raise ValueError(
                    f"Input {index} is no list of token ids under {vocabulary}. Tokenise each prompt first."
                )
            most = unusual["max_length"] - len(prompt) if "max_length" in unusual else _DEFAULT_NEW_TOKENS
            if (count := min(settings.max_new_tokens or most, context - len(prompt))) < 1:
                raise ValueError(f"Input {index} has {len(prompt)} tokens, which leaves no room to answer. Shorten it.")
            for child in [*(f"__child#{n}" for n in range((settings.num_return_sequences or 1) - 1)), ""]:
                seed = int(torch.randint(1 << 62, ())) if settings.do_sample else 0
                jobs[f"req_{index}{child}"] = Job(prompt, count, sampling, ends_of(settings), seed)
        return jobs

    def _run(
        self, engine: Engine, jobs: dict[str, Job], timestamps: bool, progress: bool
    ) -> dict[str, GenerationOutput]:
        if not jobs:
            return {}
        rows = default_batch(self.model)
        lengths = sorted((round_up(job.max_length, PAGE) + PAGE for job in jobs.values()), reverse=True)
        tokens = 1 << sum(lengths[:rows]).bit_length() if engine.replays_graphs else sum(lengths[:rows])
        runner = Runner(engine, rows, tokens, old=self._kept)
        self._kept = runner.workspace if engine.replays_graphs else None
        if (longest := max(job.max_length for job in jobs.values())) > runner.context:
            raise torch.OutOfMemoryError(
                f"A request needs {longest} tokens of cache, and there is room for {runner.context}. Shorten it."
            )
        if ranks.follows(self.model):
            return runner.follow()

        scheduler, outputs = Scheduler(runner, rows), {}
        for name, job in jobs.items():
            scheduler.add(job)
            outputs[job] = GenerationOutput(name, job.tokens.tolist(), timestamps=[] if timestamps else None)
        with tqdm(total=len(jobs), unit="request", disable=not progress) as bar:
            while scheduler.is_busy:
                for job, token, finish, error in scheduler.step():
                    output, now = outputs[job], time.perf_counter()
                    if token is None:
                        raise error or RuntimeError
                    output.generated_tokens.append(token.id)
                    if output.timestamps is not None:
                        output.timestamps.append(now)
                    if finish:
                        output.status, output.lifespan = RequestStatus.FINISHED, (job.started, now)
                        bar.update()
        engine.last_batch = runner.obstacle and f"generate_batch ran eagerly, because {runner.obstacle}"
        runner.tell("stop", results := {output.request_id: output for output in outputs.values()})
        return results
