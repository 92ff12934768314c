"""The engine's interface, and its loop: schedule, execute, update."""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import fallback_log, interrupts
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.engine.errors import DEVICE_FAULT_HINT
from accelerate_awq.engine.execution.executor import Executor, Launch
from accelerate_awq.engine.execution.preparation import Preparation
from accelerate_awq.engine.kv_cache.dynamic_cache import DynamicCacheBridge
from accelerate_awq.engine.lock import EngineLock
from accelerate_awq.engine.prefix_policy import plan_prefix_reuse
from accelerate_awq.engine.request import FOREVER
from accelerate_awq.engine.scheduler import Scheduler
from accelerate_awq.engine.screening import ScreenCache, Screening
from accelerate_awq.engine.sequence import Output, Sequence
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.engine.spec_decode.speculator import Speculator
from accelerate_awq.engine.stats import EngineReport, EngineStats
from accelerate_awq.engine.step import Scheduled, SchedulerOutput
from accelerate_awq.engine.updater import Updater
from accelerate_awq.engine.warm_up import WarmUp
from accelerate_awq.engine.weights_check import WeightsCheck
from accelerate_awq.model_patches.images.prompt import PromptImages
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE


class _Pending(NamedTuple):
    """A step that has been executed, and not yet updated."""

    step: SchedulerOutput
    launch: Launch


class Engine:
    """Whichever thread calls `step` advances the sequences of all."""

    def __init__(self, snapshot: ModelSnapshot, screens: ScreenCache) -> None:
        """This probes and compiles the model. `EnginePool` then binds the engine for as long as calls use it."""
        prepared = Preparation(snapshot, snapshot.tapped_layers)
        prepared.run(snapshot.eager_reason)
        self._model = prepared.model
        self._cache = prepared.cache
        self._runner = prepared.runner
        self._calibration = prepared.calibration
        self._screening = Screening(self._runner, screens)
        self._snapshot: ModelSnapshot | None = None
        self._lock = EngineLock(self._model.cache)

        weight_bytes = sum(tensor.nbytes for tensor in snapshot.fingerprint.tensors.values())
        draft_bytes = sum(manager.bytes_per_draft_token for manager in self._cache.managers)
        self._speculator = Speculator(self._runner, self._cache, write_cost=draft_bytes / weight_bytes)
        self._weights_check = WeightsCheck(weight_bytes, self._model.is_tensor_parallel)
        self._scheduler = Scheduler(self._cache, self._speculator)
        self._executor = Executor(self._runner)
        self._updater = Updater(self._scheduler, self._cache, self._speculator)
        self._pending: _Pending | None = None

        self.decoder = self._model.decoder
        self.vocab_size = prepared.vocab_size
        self.is_tensor_parallel = self._model.is_tensor_parallel
        self.overlaps = device_for(self.decoder.device).transfers is not None and self._model.mixes_prefill
        self.dynamic_caches = DynamicCacheBridge(self._cache, self._lock.held)

    def add(self, seqs: Collection[Sequence]) -> None:
        """Queue sequences that are new, withdrawn or extended."""
        snapshot = self._bound_snapshot()
        self._screening.prepare_for(seqs, snapshot)
        with self._lock.held():
            self._model.adapters.assign(seqs, snapshot)
            if blockless := [seq for seq in seqs if not seq.num_computed]:
                plan_prefix_reuse(blockless, self._model, snapshot, self._weights_check, self.has_work)
            for seq in seqs:
                if seq.num_computed and self._pending is not None:
                    self._pending.step.dropped.add(seq)
                self._scheduler.add(seq)

    def accept_images(self, images: PromptImages) -> PromptImages:
        """Those that a `Request` can have. Raises `Unsupported` if the model's cannot go through the step."""
        encoder = self._runner.image_encoder
        if not encoder.is_probed:
            with self._lock.held():
                encoder.probe(images.spans[0].image)
        return encoder.settled(images)

    def abort(self, seqs: Iterable[Sequence]) -> None:
        """End those that have not ended, and free the blocks of all."""
        with self._lock.held():
            for seq in seqs:
                if seq.finish_reason is None:
                    self._scheduler.finish(seq, "abort")
                self._cache.free(seq)

    def withdraw(self, seqs: Iterable[Sequence]) -> None:
        """Take sequences out, with no blocks, until they are added again. A pending token still comes."""
        with self._lock.held():
            for seq in seqs:
                self._scheduler.withdraw(seq)

    def set_priority(self, seq: Sequence, priority: int) -> None:
        with self._lock.held():
            self._scheduler.set_priority(seq, priority)

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running)

    def step(self) -> list[Output]:
        """Returns the tokens that have become known. A sequence may get several, or none yet.

        They may be another thread's. So where threads share an engine, each reads `token_ids` of its own sequences.

        With overlap, a step stays pending when this returns. The next call schedules and executes its own step first,
        and only then waits for the pending one's tokens. So the device has work queued while the host does its part.
        With a trained drafter, that work is the next step's draft.
        """
        with self._lock.held():
            outputs = []
            if self._pending is not None and not self._is_worth_overlapping(self._pending):
                outputs += self._update()  # the step before, without overlap after all
            step = self._scheduler.schedule(None if self._pending is None else self._pending.step)
            outputs += [Output(seq, None, "error") for seq in step.failed]
            try:
                launch = self._executor.execute(step)
            except Exception as error:
                return outputs + self._recover(step, error)
            outputs += self._update()  # the step before, while the device works on this one
            self._pending = _Pending(step, launch)
            is_drafting = self._speculator.draft_ahead(step.batch, launch.has_tokens_on_device)
            if is_drafting or not (self.overlaps and self._executor.can_follow(launch)):
                outputs += self._update()  # this step, since the next could not overlap it
            return outputs

    def complete(self, seqs: Iterable[Sequence], new_tokens: int = FOREVER) -> None:
        """Step until each has ended, or has an answer this long."""
        for seq in seqs:
            while seq.finish_reason is None and len(seq.token_ids) - seq.prompt_len < new_tokens:
                self.step()

    def load_adapters(self, names: Collection[str]) -> None:
        """Give them their slots now, and not with their first requests."""
        with self._lock.held():
            self._model.adapters.load(names, self._bound_snapshot())

    def warm_up(self) -> None:
        """Build and tune what a first answer needs."""
        self._warm_up.decode_a_few_tokens()

    def warm_up_for_serving(self, max_model_len: int | None) -> int:
        """Fix the cache's size, and prepare steps of every size. Returns the most tokens that a sequence may have."""
        return self._warm_up.for_serving(self._bound_snapshot().config.cache_tokens, max_model_len)

    def check_room(self, rows: int, tokens: int) -> None:
        """Raises `OutOfMemoryError` if this many texts of this length could never fit together."""
        self._cache.sizer.check_room(rows, tokens, self.vocab_size)

    @property
    def max_batch(self) -> int:
        return self._scheduler.max_batch

    @property
    def eager_reason(self) -> str | None:
        return self._model.eager_reason

    @property
    def has_drafter(self) -> bool:
        return self._speculator.trained is not None

    def stats(self) -> EngineStats:
        pool = self._cache.text_pool
        return EngineStats(
            num_running=len(self._scheduler.running),
            num_waiting=len(self._scheduler.waiting),
            num_preemptions=self._scheduler.num_preemptions,
            cache_tokens=pool.num_blocks * BLOCK_SIZE,
            held_tokens=(pool.num_blocks - pool.num_free) * BLOCK_SIZE,
            cached_tokens=pool.num_cached * BLOCK_SIZE,
            acceptance=dict(self._speculator.acceptance),
        )

    def report(self) -> EngineReport:
        snapshot = self._bound_snapshot()
        cuda_graphs = self._runner.cuda_graphs
        return EngineReport(
            summary=self._model.summary,
            num_compiled=self._model.num_compiled,
            num_loaded=self._model.num_loaded,
            num_captured=None if cuda_graphs is None else len(cuda_graphs),
            own_attention_reason=self._model.own_attention_reason,
            no_screen_reason=self._screening.fallback_reason(snapshot),
            no_prefix_cache_reason=snapshot.no_prefix_cache_reason,
            no_speculation_reason=self._speculator.fallback_reason if snapshot.config.speculate else "speculate=False",
            proposers=[each.name for each in (self._speculator.ngram, self._speculator.trained) if each is not None],
            cache_bytes=self._model.cache.nbytes,
            attention_specs=self._model.cache.attention_specs,
            max_idle_bytes=self._cache.sizer.max_idle_bytes(),
            images=self._runner.image_encoder.stats(),
            fallbacks=fallback_log.reasons(self._model, cuda_graphs) + self._speculator.fallbacks,
        )

    def bind(self, snapshot: ModelSnapshot, was_idle: bool) -> None:
        """Run with the weights and options that a new call has found. A cache in use keeps its size."""
        config = snapshot.config
        with self._lock.held():
            self._model.latent_weights.update(snapshot)
            self._weights_check.begin_call(is_alone=was_idle)
            self._scheduler.configure(config, self.decoder.device)
            if was_idle:
                self._cache.sizer.start(config.cache_tokens, self.max_batch)
                self._calibration.update(self._model, self._cache, snapshot)
            self._speculator.configure(config)
            self._snapshot = snapshot
            self._runner.image_encoder.bind(snapshot)
            self._model.bind(snapshot.fingerprint.tensors)
            self._runner.reset()

    def unbind(self) -> None:
        """Once no call is left: let go of the weights, and shrink the cache to the prefixes that it may keep."""
        keeps_prefixes = self._bound_snapshot().config.prefix_cache
        with self._lock.held():
            self._snapshot = None
            self._pending = None
            self._screening.reset()
            self._runner.image_encoder.unbind()
            self._model.bind({})
            self._model.adapters.release()
            self._executor.reset()
            self._scheduler.abort_all()
            self._speculator.close()
            self._cache.free_all()
            self._cache.sizer.shrink_when_idle(keeps_prefixes)
            self._weights_check.end_calls()

    def release_memory(self) -> None:
        """While another engine serves the model."""
        with self._lock.held():
            self._cache.sizer.release_memory()
            self._runner.image_encoder.release_memory()
            self._model.latent_weights.release_memory()
            self._speculator.release_memory()

    def _is_worth_overlapping(self, pending: _Pending) -> bool:
        """Not if the text so far suggests a draft, which can only be made once the pending tokens are known."""
        if not self._executor.can_follow(pending.launch):
            return False
        decoding = [item.seq for item in pending.step.batch if item.num_logits and item.seq.finish_reason is None]
        return not self._speculator.expects_drafts(decoding)

    def _update(self) -> list[Output]:
        """Wait for the pending step, if there is one, and give its results to the sequences."""
        if self._pending is None:
            return []
        step, launch = self._pending
        try:
            results = launch.wait()
        except RuntimeError:
            raise_if_broken(self.decoder.device, "a step", DEVICE_FAULT_HINT)
            raise
        self._pending = None
        return self._updater.update(step, results)

    def _recover(self, step: SchedulerOutput, error: Exception) -> list[Output]:
        """After a step has failed, each of its sequences is tried alone, so that one cannot end the others."""
        raise_if_broken(self.decoder.device, "a step", DEVICE_FAULT_HINT)
        if self.is_tensor_parallel:  # the other ranks may not have failed
            raise error
        outputs = self._update()
        for item in step.batch:
            if item.seq.finish_reason is not None:
                continue
            plain = item.with_draft(())._replace(pending_row=None)  # its pending token is known by now
            was_alone = len(step.batch) == 1 and not item.draft and item.pending_row is None
            if was_alone or item.seq.error is error:
                self._scheduler.finish(item.seq, "error", error)
                outputs.append(Output(item.seq, None, "error"))
            else:
                outputs += self._run_alone(plain)
        return outputs

    def _run_alone(self, item: Scheduled) -> list[Output]:
        step = SchedulerOutput([item])
        try:
            self._pending = _Pending(step, self._executor.execute(step))
        except Exception as error:
            return self._recover(step, error)
        return self._update()

    def _bound_snapshot(self) -> ModelSnapshot:
        if self._snapshot is None:
            raise RuntimeError("The engine is used outside a session.")
        return self._snapshot

    @cached_property
    def _warm_up(self) -> WarmUp:
        sizer = self._cache.sizer
        return WarmUp(self._run_to_the_end, self._scheduler, self._runner, sizer, self._speculator, self._lock)

    def _run_to_the_end(self, seqs: list[Sequence]) -> None:
        with interrupts.deferred():
            try:
                interrupts.allowed(lambda: self.add(seqs))
                interrupts.allowed(lambda: self.complete(seqs))
            finally:
                self.abort(seqs)
