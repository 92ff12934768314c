"""A kernel that picks its configuration on first use for each shape, and proves it on the device before it is used."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from accelerate_awq.custom_ops.device_registry import DISABLE_VARIABLE, TuningLog, references_only
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.samples import Arguments
from accelerate_awq.custom_ops.runtime.chips import Chip, chip_of
from accelerate_awq.custom_ops.runtime.disk_cache import read_entry, write_entry
from accelerate_awq.custom_ops.runtime.graph_capture import exclusive
from accelerate_awq.custom_ops.runtime.notices import first_line, long_step
from accelerate_awq.custom_ops.runtime.tensor_trees import difference
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.custom_ops.tuning.timing import seconds, synchronize

CLEAR_WIN = 0.97  # a later candidate must take less than this share of the best time so far
REFERENCE = "reference"  # as a candidate, for a kernel that may lose to it

_is_passing = ContextVar("is_passing", default=False)
_largest_step: ContextVar[tuple[int, int] | None] = ContextVar("largest_step", default=None)

Value = TypeVar("Value")


def passing_shapes() -> AbstractContextManager[None]:
    """The shapes in this block are not worth building a kernel for. One that has none yet runs as its reference."""
    return _setting(_is_passing, True)


def tuning_ahead(tokens: int, seqs: int) -> AbstractContextManager[None]:
    """A kernel that runs in this block is also made ready for all steps of up to so many tokens and sequences."""
    return _setting(_largest_step, (tokens, seqs))


@contextmanager
def _setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class TunableKernel(ABC):
    """The configurations of one op's kernel. Every method takes the op's arguments as a tuple."""

    def __init__(self, op: str) -> None:
        self.op = op

    @abstractmethod
    def accepts(self, args: Arguments) -> bool: ...

    @abstractmethod
    def shape(self, args: Arguments) -> Hashable:
        """Equal for calls that share a configuration and a binary. Its `str` is shown to users."""

    @abstractmethod
    def probe(self, args: Arguments) -> Arguments:
        """Arguments of the same `shape` with lively values, the same each time, that a kernel may write to."""

    @abstractmethod
    def run(self, config: Any, chip: Chip, args: Arguments) -> Any: ...

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[Any]:
        """The default first."""
        return ["default"]

    def may_win(self, config: Any, chip: Chip, args: Arguments) -> bool:
        """If not, it is built only once all before it have failed."""
        return True

    def other_sizes(self, args: Arguments, tokens: int, seqs: int) -> Iterable[Arguments]:
        """The same call in each `shape` that steps of up to these sizes have. Only what is `probe`d of them is run."""
        return ()

    def as_rounded_by(self, config: Any, args: Arguments) -> Arguments | None:
        """If `config` rounds its inputs on purpose: the arguments for which the reference gives its results."""
        return None

    def validate(self, args: Arguments) -> None:  # noqa: B027
        """Raise if the caller is at fault, so that the kernel is not blamed."""

    def precision(self, args: Arguments) -> torch.dtype:
        """The type whose rounding the results may show. TF32, in which torch then multiplies, has float16's."""
        is_tf32 = args[0].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return OPS[self.op].precision(args, torch.float16 if is_tf32 else args[0].dtype)


@dataclass(frozen=True)
class Compiler:
    """What builds the kernels."""

    version: str  # tells apart the builds whose measurements must not be mixed
    chip: Callable[[torch.device], Chip] = chip_of
    building_together: Callable[[], AbstractContextManager[None]] | None = None  # in which kernels are only built


class TunedKernel:
    """`tunable` as a plain kernel."""

    def __init__(self, tunable: TunableKernel, tuning_log: TuningLog, compiler: Compiler) -> None:
        self.tunable, self.tuning_log, self.compiler = tunable, tuning_log, compiler
        self.__name__ = tunable.op  # for `torch.fx`, in whose graphs this is called
        self._op = OPS[tunable.op]
        self._chosen: dict[tuple[torch.device, Hashable], Any] = {}

    def __call__(self, *args: Any) -> Any:
        device, shape = key = args[0].device, self.tunable.shape(args)
        if key not in self._chosen and args[0].numel() and not _is_passing.get():
            if is_capturing(device):
                hint = "Run the model once with these shapes before capturing it."
                self.tuning_log.fell_back(
                    f"{self.tunable.op} ({shape}) was first called inside a graph capture. {hint}"
                )
            else:
                self._prepare(args)
        if (largest := _largest_step.get()) is not None and not is_capturing(device):
            for other in self.tunable.other_sizes(args, *largest):
                self._prepare(other)
        config = self._chosen.get(key)
        return self._op.reference(*args) if config is None else self._run(config, self.compiler.chip(device), *args)

    def pays(self, *args: Any) -> bool:
        self._prepare(args)
        return self._chosen[args[0].device, self.tunable.shape(args)] not in (None, REFERENCE)

    def build(self, configs: Sequence[Any], args: Arguments) -> None:
        """Ahead of their use, and all at once. What goes wrong is for `problem_with` to find."""
        chip = self.compiler.chip(args[0].device)
        if self.compiler.building_together is not None and len(configs) > 1:
            probe = self.tunable.probe(args)
            with self.compiler.building_together():
                for config in configs:
                    with suppress(Exception):
                        self._run(config, chip, *probe)

    def problem_with(self, config: Any, args: Arguments, expected: Any) -> str | None:
        """Why `config` cannot be used, after running it on the probe of `args`."""
        device, probe = args[0].device, self.tunable.probe(args)
        if (rounded := self.tunable.as_rounded_by(config, probe)) is not None:
            expected = self._reference_results(rounded)
        try:
            results = self._op.checked(self._run(config, self.compiler.chip(device), *probe), probe)
            return difference(results, expected, self.tunable.precision(args))
        except torch.OutOfMemoryError:  # no fault of the kernel's, and the reference needs more
            raise
        except Exception as error:
            raise_if_broken(device, f"the {self.tunable.op} kernel", f"{DISABLE_VARIABLE}={self.tunable.op}")
            return f"failed with {first_line(error)}"

    def expected(self, args: Arguments) -> Any:
        return self._reference_results(self.tunable.probe(args))

    def _reference_results(self, probe: Arguments) -> Any:
        with references_only():
            return self._op.checked(self._op.reference(*probe), probe)

    def _prepare(self, args: Arguments) -> None:
        device, shape = key = args[0].device, self.tunable.shape(args)
        with exclusive, torch.no_grad(), torch.autocast(device.type, enabled=False):
            if key not in self._chosen:
                self._chosen[key] = self._choose(args, shape)

    def _choose(self, args: Arguments, shape: Hashable) -> Any:
        label = f"{self.tunable.op} ({shape})"
        self.tunable.validate(args)
        synchronize(device := args[0].device)  # an earlier fault is not this kernel's
        chip = self.compiler.chip(device)
        candidates = list(self.tunable.candidates(args, chip))
        entry = entry_for(self.compiler.version, chip, label, shape, candidates)
        remembered = [config for config in candidates if repr(config).encode() == read_entry(entry)]
        measures = not remembered and len(candidates) > 1 and may_measure(device)

        sound, problems = list[Any](), list[str]()
        with long_step(f"{'Tuning' if measures else 'Checking'} {label}"):
            if measures:
                self.build([config for config in candidates if self.tunable.may_win(config, chip, args)], args)
            expected = self.expected(args)
            for config in dict.fromkeys([*remembered, *candidates]):
                if sound and not self.tunable.may_win(config, chip, args):
                    continue
                if problem := self.problem_with(config, args, expected):
                    problems.append(f"{config} {problem}")
                    continue
                sound.append(config)
                if not measures:
                    break
            if measures and sound and (fastest := self._fastest(sound, chip, self.tunable.probe(args))) is not None:
                sound = [fastest]
                write_entry(entry, repr(fastest).encode())

        if problems:
            self.tuning_log.fell_back(
                f"{label} runs as {sound[0] if sound else 'its reference'}, because {problems[0]}"
            )
        self.tuning_log.choices[label] = str(sound[0]) if sound else REFERENCE
        return sound[0] if sound else None

    def _fastest(self, configs: Sequence[Any], chip: Chip, probe: Arguments) -> Any:
        if len(configs) == 1:
            return configs[0]
        best, least = None, torch.inf
        try:
            for config in configs:
                if (taken := seconds(partial(self._run, config, chip), probe)) < least:
                    best, least = config, taken * CLEAR_WIN
        except torch.OutOfMemoryError:  # the default will do until a later process has room to measure
            return None
        except RuntimeError as error:
            raise_if_broken(probe[0].device, f"the timing of {self.tunable.op}", "ACCELERATE_AWQ_TUNE=0")
            self.tuning_log.fell_back(
                f"{self.tunable.op} is not tuned, because timing it failed with {first_line(error)}"
            )
            return None
        return best

    def _run(self, config: Any, chip: Chip, *args: Any) -> Any:
        return self._op.reference(*args) if config == REFERENCE else self.tunable.run(config, chip, args)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def entry_for(*facts: object) -> str:
    """Where the result of a timing is kept, which holds as long as these facts do."""
    return "tuning/" + hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def may_measure(device: torch.device) -> bool:
    """Times in Triton's interpreter mean nothing."""
    return device.type != "cpu" and os.environ.get("ACCELERATE_AWQ_TUNE") != "0"
