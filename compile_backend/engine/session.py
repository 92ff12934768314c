"""Which engine serves a call. A model has one for each structure that it has lately had."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from transformers import PreTrainedModel

from accelerate_awq.config import EngineConfig
from accelerate_awq.custom_ops.cpu.thread_count import limit_threads
from accelerate_awq.custom_ops.runtime import fallback_log, interrupts
from accelerate_awq.custom_ops.runtime.streams import made_current
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.engine.engine import Engine
from accelerate_awq.engine.errors import DEVICE_FAULT_HINT, Unsupported
from accelerate_awq.engine.screening import ScreenCache
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.model_patches.adapters import LoraAdapters

Result = TypeVar("Result")

_MAX_ENGINES = 4  # such as with an adapter and without


@dataclass(eq=False)
class _Entry:
    key: list[object]
    engine: Engine | None
    unsupported_reason: str | None = None  # why there is none
    num_sessions: int = 0


class EnginePool:
    def __init__(self, model: PreTrainedModel, config: EngineConfig) -> None:
        self.model = model
        self.config = config
        self.screens = ScreenCache()
        self._entries: list[_Entry] = []  # the latest is last
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[PreTrainedModel, EngineConfig]]:
        """A copied or pickled model compiles for itself."""
        return EnginePool, (self.model, self.config)

    def call(self, work: Callable[["Session"], Result], config: EngineConfig | None = None) -> Result:
        """Run `work` in a session, which is closed whenever Ctrl-C comes."""
        with interrupts.deferred(), self.session(config) as session:
            return interrupts.allowed(lambda: work(session))

    @contextmanager
    def session(self, config: EngineConfig | None = None) -> Iterator["Session"]:
        """With the pool's options, unless others are given."""
        if self.model.device.type == "cpu":
            limit_threads()
        take = partial(ModelSnapshot, self.model, config or self.config, stacks_adapters=True)
        snapshot = interrupts.allowed(take)  # it may build kernels
        session = Session(self, snapshot)
        try:
            yield session
        except RuntimeError:
            raise_if_broken(self.model.device, "generate", DEVICE_FAULT_HINT)
            raise
        finally:
            session.close()

    def acquire(self, snapshot: ModelSnapshot) -> Engine:
        try:
            return self._acquire(snapshot)
        except Unsupported as error:
            if snapshot.adapters is None:
                raise
            snapshot.trace_adapters(f"with stacks of them {error}")
        return self._acquire(snapshot)

    def _acquire(self, snapshot: ModelSnapshot) -> Engine:
        key: list[object] = [snapshot.config.mode, snapshot.interference, snapshot.fingerprint.facts]
        key += [snapshot.tapped_layers, snapshot.config.kv_cache_dtype]
        with interrupts.deferred(), self._lock:
            entry = next((each for each in self._entries if each.key == key), None)
            others = [each for each in self._entries if each is not entry]
            needs_memory = entry is None or entry.engine is not None
            for other in others:
                if needs_memory and other.engine is not None and not other.num_sessions:
                    other.engine.release_memory()
            entry = entry or self._build(key, snapshot)
            in_use_or_recent = [each for each in others if each.num_sessions or each in others[1 - _MAX_ENGINES :]]
            self._entries = [*in_use_or_recent, entry]
            if entry.engine is None:
                raise Unsupported(entry.unsupported_reason)
            entry.engine.bind(snapshot, was_idle=not entry.num_sessions)
            entry.num_sessions += 1
            return entry.engine

    def release(self, engine: Engine) -> None:
        with self._lock:
            entry = next(each for each in self._entries if each.engine is engine)
            entry.num_sessions -= 1
            if not entry.num_sessions:
                engine.unbind()

    def _build(self, key: list[object], snapshot: ModelSnapshot) -> _Entry:
        try:
            with made_current(self.model.device), torch.inference_mode(False), torch.no_grad():
                return _Entry(key, interrupts.allowed(lambda: Engine(snapshot, self.screens)))
        except Unsupported as error:
            return _Entry(key, None, str(error))


class Session:
    """One call's use of a model. The engine is found or built only if the call asks for it."""

    def __init__(self, pool: EnginePool, snapshot: ModelSnapshot) -> None:
        self.model = pool.model
        self.eager_reason = snapshot.eager_reason  # what rules out a compiled step before any is tried
        self._pool = pool
        self._snapshot = snapshot
        self._engine: Engine | None = None

    @property
    def engine(self) -> Engine:
        """Raises `Unsupported` if the model can have none."""
        if self._engine is None:
            _ = self._snapshot.fingerprint  # read while Ctrl-C is still allowed
            with interrupts.deferred():
                self._engine = self._pool.acquire(self._snapshot)
        return self._engine

    @property
    def adapters(self) -> LoraAdapters | None:
        """The model's, if each request can name its own. That is settled once the engine has been asked for."""
        return self._snapshot.adapters

    @property
    def traced_adapters_reason(self) -> str | None:
        return self._snapshot.traced_adapters_reason

    def warn_of_eager_steps(self, reason: str) -> None:
        """Once for a model and a reason. An engine whose step could not be compiled has warned by itself."""
        has_warned = self.eager_reason is None and self._engine is not None and self._engine.eager_reason is not None
        if self._snapshot.config.mode != "eager" and not has_warned:
            fallback_log.record(self._pool, f"the decode step is eager, because {reason}")

    def close(self) -> None:
        if self._engine is not None:
            self._pool.release(self._engine)
