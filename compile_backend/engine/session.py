"""One call's use of a model as it is now: its engine, its weights, and what may be reused of earlier calls."""

import hashlib
import threading
import uuid
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.compiler.fingerprint import Fingerprint, all_modules
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.cpu.threads import sole_thread_pool
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.custom_ops.runtime.streams import made_current
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.custom_ops.weights.screen import Screen
from accelerate_awq.engine import lm_head
from accelerate_awq.engine.cuda_graphs import CURE
from accelerate_awq.engine.drafter import Drafter
from accelerate_awq.engine.engine import Engine
from accelerate_awq.engine.probe import Unsupported
from accelerate_awq.engine.runner import Runner
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.layers.packed import PackedModule
from accelerate_awq.model_patches.paged.kv_cache import BLOCK_SIZE
from accelerate_awq.model_patches.parallel import ranks

Result = TypeVar("Result")

_MAX_ENGINES = 4  # such as with an adapter and without


@dataclass(frozen=True)
class Options:
    mode: str
    screen: bool = True
    int8: bool = False
    prefix_cache: bool = True
    speculate: bool = True


class EngineCache:
    """A model's engines, one for each structure that it has lately had."""

    def __init__(self, model: PreTrainedModel, options: Options) -> None:
        self.model, self.options, self.lock = model, options, threading.Lock()
        self.engines: list[tuple[list[object], Engine | str]] = []  # or why there is none; the latest is last
        self.screen: tuple[Hashable, Screen] | None = None
        self.screen_refusal: str | None = None  # what came of making one

    def __reduce__(self) -> tuple[type, tuple[PreTrainedModel, Options]]:
        """A copied or pickled model compiles for itself."""
        return EngineCache, (self.model, self.options)

    def call(self, work: Callable[["Session"], Result]) -> Result:
        """Run `work` in a session, which is closed whenever Ctrl-C comes."""
        with interrupts.deferred(), self.session() as session:
            return interrupts.allowed(lambda: work(session))

    @contextmanager
    def session(self) -> Iterator["Session"]:
        session = interrupts.allowed(lambda: Session(self))  # which may build the kernels
        try:
            with sole_thread_pool() if self.model.device.type == "cpu" else nullcontext():
                yield session
        except RuntimeError:
            raise_if_broken(self.model.device, "generate", CURE)
            raise
        finally:
            session.close()

    def acquire(self, fingerprint: Fingerprint, obstacle: str | None) -> Engine:
        def build() -> Engine:
            return Engine(Runner(self.model, self.options.mode, fingerprint, obstacle))

        key: list[object] = [self.options.mode, obstacle, fingerprint.facts]
        with self.lock:
            found = next((engine for facts, engine in self.engines if facts == key), None)
            self.engines = [entry for entry in self.engines if entry[1] is not found][1 - _MAX_ENGINES :]
            for _, other in self.engines:
                if isinstance(other, Engine) and not other.num_sessions:
                    other.settle(1)
            try:
                with made_current(self.model.device), torch.inference_mode(False), torch.no_grad():
                    found = found or interrupts.allowed(build)
            except Unsupported as error:
                found = str(error)
            self.engines.append((key, found))
            if isinstance(found, str):
                raise Unsupported(found)
            with found.turn():
                found.runner.bind(fingerprint.tensors)
            found.num_sessions += 1
            return found

    def release(self, engine: Engine) -> None:
        with self.lock:
            engine.num_sessions -= 1
            if not engine.num_sessions:
                engine.settle(engine.limits.idle(self.options.prefix_cache))


class Session:
    def __init__(self, engines: EngineCache) -> None:
        self.model, self.options, self.engines = engines.model, engines.options, engines
        self._modules = all_modules(self.model)
        for _, layer in self._modules:  # it may have been quantised or moved since the last call
            if isinstance(layer, PackedModule):
                if layer.int8 != self.options.int8:
                    layer.int8 = self.options.int8
                layer.bind()
        self._interference = _interference(self.model, self._modules)
        self.obstacle = 'mode is "eager"' if self.options.mode == "eager" else self._interference  # to tracing
        self._engine: Engine | None = None
        self._checksums: dict[int, int] = {}

    @property
    def engine(self) -> Engine:
        """Raises `Unsupported` if the model can have none."""
        if self._engine is None:
            fingerprint = self._fingerprint
            with interrupts.deferred():
                self._engine = self.engines.acquire(fingerprint, self.obstacle)
        return self._engine

    def close(self) -> None:
        if self._engine is not None:
            self.engines.release(self._engine)

    @property
    def prefix_obstacle(self) -> str | None:
        if not self.options.prefix_cache:
            return "prefix_cache=False"
        if not self.engine.runner.cache.can_roll_back:
            return "a recurrent state holds only the end of its text"
        if self._fingerprint.unread:
            return f"a change in {self._fingerprint.unread[0]} could go unnoticed"
        foreign = sorted(self._fingerprint.foreign_packages - {"peft"})  # PEFT keeps all its state in the modules
        return self._interference or (f"a change in what {foreign[0]} computes could go unnoticed" if foreign else None)

    @property
    def screen_obstacle(self) -> str | None:
        if not self.options.screen:
            return "screen=False"
        obstacle = lm_head.screen_obstacle(self.model, self._fingerprint.tensors.values())
        if obstacle := obstacle or self.engines.screen_refusal:
            return obstacle
        runner = self.engine.runner
        if runner.is_split and runner.replays is not None:
            return "all ranks must record the same steps"
        return None if runner.has_open_head else "the logits are changed after it"

    @property
    def speculation_obstacle(self) -> str | None:
        return self.engine.speculator.obstacle if self.options.speculate else "speculate=False"

    def add(self, seqs: Collection[Sequence]) -> None:
        self.share_prefixes([seq for seq in seqs if not seq.num_computed and not seq.scores_prompt])
        speculates = self.speculation_obstacle is None
        for seq in seqs:
            is_long = seq.stop.max_new_tokens >= lm_head.MIN_NEW_TOKENS
            if is_long and seq.sampling.num_deciding_logits <= lm_head.MAX_TOP_K:
                seq.screen = self._screen
            if is_long and speculates and not seq.sampling.processors:  # which may keep a state
                seq.drafter = Drafter(seq.prompt_len, seq.prediction)
        self.engine.add(seqs)

    def share_prefixes(self, seqs: Collection[Sequence]) -> None:
        """Say whose blocks these may take, such that a call that runs alone gets the same bits with them as without.

        With batch-invariant kernels any block will do. Otherwise a lone sequence is cut in fixed pieces and takes only
        blocks that were computed so, and the sequences of a lone batch share only among themselves.
        """
        summary, scheduler = self.engine.runner.summary, self.engine.scheduler
        is_invariant = summary is not None and summary.is_batch_invariant and len(seqs) <= lm_head.MAX_ROWS
        takes_any = is_invariant or scheduler.has_work
        is_cut, own_salt = not takes_any and len(seqs) == 1, uuid.uuid4().bytes
        for seq in seqs:
            seq.num_exact = 0 if is_cut else None
            if len(seq.token_ids) > (scheduler.piece if is_cut else BLOCK_SIZE) and self.prefix_obstacle is None:
                seq.salt = self._salt if takes_any or is_cut else own_salt

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(self.model, self._modules)

    @cached_property
    def _salt(self) -> bytes:
        sums = self._checksums_of([tensor for tensor in self._fingerprint.tensors.values() if not tensor.is_meta])
        return hashlib.sha256(repr(ranks.from_all(sums) if ranks.is_split(self.model) else sums).encode()).digest()

    @cached_property
    def _screen(self) -> Screen | None:
        engines = self.engines
        if self.screen_obstacle is not None:
            engines.screen = None
            return None
        head = self.model.get_output_embeddings()
        key = head.weight.shape, head.weight.dtype, head.weight.device, *self._checksums_of([head.weight])
        with interrupts.deferred(), engines.lock, torch.inference_mode(False):
            if engines.screen is None or engines.screen[0] != key:
                engines.screen = None
                if isinstance(screen := lm_head.screen_that_pays(head), str):
                    engines.screen_refusal = screen
                    return None
                engines.screen = key, screen
            return engines.screen[1]

    def _checksums_of(self, tensors: list[Tensor]) -> list[int]:
        for device in {tensor.device for tensor in tensors}:
            new = {id(x): x for x in tensors if x.device == device and id(x) not in self._checksums}
            self._checksums.update(zip(new, device_for(device).kernels.checksums(list(new.values())), strict=True))
        return [self._checksums[id(tensor)] for tensor in tensors]


def _interference(model: PreTrainedModel, modules: list[tuple[str, nn.Module]]) -> str | None:
    """What takes part in the model's calls and would be left out of a graph."""
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    if torch_compat.has_global_module_hooks():
        return "a global forward hook is set"
    for path, module in modules:
        if hf_compat.dispatch_hook(module) is not None:
            return "the model is spread or offloaded by a device_map"
        if module is not model and hf_compat.has_foreign_hooks(module):
            return f"{path} has a forward hook"
        if "forward" in vars(module) and getattr(module.forward, "__self__", None) is not module:
            return f"the forward of {path or 'the model'} was replaced"
        if module.training and getattr(module, "gradient_checkpointing", False):
            return "the model is in training mode with gradient checkpointing"
    return None
