"""The model over the paged KV cache: from a step's share of each sequence to logits."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq.compiler.backend import Summary, replays_graphs, uses_inductor
from accelerate_awq.compiler.fingerprint import Fingerprint
from accelerate_awq.compiler.function import CompiledFunction
from accelerate_awq.compiler.tracing import CaptureError
from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.engine.batch import BatchShape, InputBuffers
from accelerate_awq.engine.cuda_graphs import Replays
from accelerate_awq.engine.probe import PROBE_BLOCKS, Probe, Unsupported, without_tuning
from accelerate_awq.engine.sampler import Sampler
from accelerate_awq.engine.sequence import Scheduled
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.paged import attention
from accelerate_awq.model_patches.paged.decoder import Decoder, SelectingHead
from accelerate_awq.model_patches.paged.forward_batch import ForwardBatch
from accelerate_awq.model_patches.paged.kv_cache import KVCache, LayerSpec, Pools
from accelerate_awq.model_patches.paged.rotaries import frequencies_at
from accelerate_awq.model_patches.parallel.ranks import from_all, is_split

Head = Callable[..., list[Tensor]]


class _Bound(NamedTuple):
    inputs: InputBuffers
    call: Callable[[Head | None], Tensor]
    addresses: int | None  # of all that it reads and writes, if it is to be recorded


_CHECKED_LOGITS = 256  # of each row, by which a replay is compared with a direct call
_MAX_BOUND_STEPS = 256
_VARYING = dict.fromkeys(ForwardBatch._fields, (0,)) | dict.fromkeys(("block_table", "window_block_table"), (0, 1))


class Runner:
    """For one structure of a model. Its weights are lent with `bind`, so that the model is free to drop them."""

    def __init__(self, model: PreTrainedModel, mode: str, fingerprint: Fingerprint, obstacle: str | None) -> None:
        self.decoder, self.mode, self.is_split = Decoder(model), mode, is_split(model)
        self.obstacle: str | None = "the step is being checked"  # why steps run eagerly
        self.own_attention: str | None = None  # why `paged_attention` cannot stand for the model's
        self.summary: Summary | None = None
        self.fallbacks: dict[str, None] = {}
        self.functions: dict[Callable[..., Tensor], CompiledFunction] = {}
        self.replays: Replays | None = None
        self._device, self._is_direct = device_for(model.device), False
        self._is_complete = fingerprint.is_complete
        # All ranks must take one path through the collectives, whatever their disks hold.
        is_saved = self._is_complete and not (self.is_split or uses_inductor(self._device, mode))
        self._key = fingerprint.key if is_saved else None
        self._steps: dict[BatchShape, _Bound] = {}
        self._inputs: dict[BatchShape, InputBuffers] = {}
        self._recorded_inputs: dict[BatchShape, InputBuffers] = {}
        self._frequencies = {name: x.clone() for name, x in self._frequencies_at(0).items()}

        self.bind(fingerprint.tensors)
        probe = Probe.of(self.decoder)
        self.vocab_size = probe.logits.shape[1]
        self.cache = KVCache(probe.specs, PROBE_BLOCKS, model.device, self._steps.clear)
        with without_tuning(self.decoder):
            self._choose_attention(probe)
        self.obstacle = obstacle
        if obstacle is None:
            self._compile(probe)
        if self.obstacle is None and replays_graphs(self._device, mode):
            self.replays = Replays(model.device, self.is_split, self._fell_back)
        self.bind({})

    @property
    def mixes_prompts(self) -> bool:
        """Without a kernel, each token of a mixed batch would need its own copy of its keys."""
        has_kernel = "paged_attention" in self._device.kernels.by_op and self.decoder.dtype in FLOAT_TYPES
        is_refused = self.summary is not None and "paged_attention" in self.summary.without_kernel
        return has_kernel and not is_refused and self.own_attention is None

    @property
    def num_compiled(self) -> int:
        return sum(function.num_compiled for function in self.functions.values())

    @property
    def num_loaded(self) -> int:
        return sum(function.num_loaded for function in self.functions.values())

    @property
    def has_open_head(self) -> bool:
        return self.summary is not None and self.summary.has_open_head

    def bind(self, weights: dict[str, Tensor]) -> None:
        self._weights = weights
        self._stand_in: tuple[PreTrainedModel, SelectingHead] | None = None
        self._steps.clear()
        for function in self.functions.values():  # only Dynamo's guards can tell whether the others still hold
            function.graphs = [graph for graph in function.graphs if self._is_complete and graph.is_named]

    def parts(self, batch: list[Scheduled]) -> list[list[Scheduled]]:
        """The steps that `batch` needs: one, unless prompts cannot be mixed or are to be scored."""
        scored = [[item] for item in batch if item.seq.scores_prompt]
        rest = [item for item in batch if not item.seq.scores_prompt] if scored else batch
        if len(rest) == 1 or (rest and self.mixes_prompts):
            return [rest, *scored]
        return [list(part) for _, part in groupby(rest, lambda item: item.stop - item.start == 1 or item.seq)] + scored

    def run(self, batch: list[Scheduled]) -> Tensor:
        """The wanted logits in float32, until the next call."""
        if len(parts := self.parts(batch)) > 1:
            return torch.cat([self.run(part).clone() for part in parts])
        (inputs, call, addresses), count = self._fill(batch), sum(item.num_logits for item in batch)
        if addresses is not None and self.replays is not None:
            logits = self.replays.run(inputs.shape, addresses, lambda: call(None))
        else:
            logits = call(None if count else _no_head).float()
        return logits[:count, 0] if count else logits.new_empty(0)

    def step(self, batch: list[Scheduled], sampler: Sampler) -> bool:
        """Launch the layers and the choice of tokens, as one replay if possible. Says whether the head is screened."""
        inputs, call, addresses = self._fill(batch)
        if addresses is None and not sampler.rows:
            call(_no_head)
            return False
        is_whole = addresses is not None and sampler.is_recordable
        settings = sampler.bind(inputs, is_recorded=is_whole)
        may_screen = self.has_open_head and (is_whole or self.replays is None)
        head = sampler.screened_head() if may_screen and all(item.num_logits for item in batch) else None
        key = inputs.shape, settings, None if head is None else head.key

        def forward() -> Tensor:
            return call(head)[:, 0]

        def whole() -> Tensor:
            sampler.feed(inputs)
            logits = forward()
            sampler.choose(logits.to(torch.float32, copy=True) if sampler.penalizes else logits, inputs)
            return logits[:, :_CHECKED_LOGITS]

        if addresses is None or self.replays is None:
            sampler.feed(inputs)
            sampler.choose(forward(), inputs)
        elif is_whole:
            self.replays.run(key, addresses, whole, (inputs.batch.input_ids, sampler.tokens))
        else:  # this recording serves all settings, so it must not hold the address of their history
            sampler.feed(inputs)
            sampler.choose(self.replays.run((inputs.shape, None), addresses, forward), inputs)
        return head is not None

    def _fill(self, batch: list[Scheduled]) -> _Bound:
        if self._frequencies:  # a prompt that is cut is still turned as a whole
            last = max(len(item.seq.token_ids) + item.seq.position_offset for item in batch) - 1
            for name, frequencies in self._frequencies_at(last).items():
                self._frequencies[name].copy_(frequencies)
        shape = BatchShape.of(batch)
        is_decoding = shape.tokens == shape.seqs
        is_traced = self.obstacle is None and (is_decoding or shape.tokens <= self.decoder.max_traced_prompt)
        is_recorded = self.replays is not None and is_traced and shape.is_worth_recording
        if is_recorded := is_recorded and (is_decoding or self.mixes_prompts):
            shape = shape.padded(reads_whole_table=not self.mixes_prompts)
        elif not shape.logits:
            shape = shape._replace(logits=1)
        if (bound := self._steps.get(shape)) is None:
            if len(self._steps) >= _MAX_BOUND_STEPS:
                self._steps.clear()
            if (inputs := self._recorded_inputs.get(shape) or self._inputs.get(shape)) is None:
                if len(self._inputs) >= _MAX_BOUND_STEPS:
                    self._inputs.clear()
                inputs = self._inputs[shape] = InputBuffers(shape, self.cache)
            bound = self._steps[shape] = self._bind_step(inputs, is_traced, is_recorded)
        bound.inputs.fill(batch)
        return bound

    def _bind_step(self, inputs: InputBuffers, is_traced: bool, is_recorded: bool) -> _Bound:
        forward, batch = attention.paged_forward, inputs.batch
        if self.own_attention is not None:
            forward = (
                attention.gathered_decode if inputs.shape.tokens == inputs.shape.seqs else attention.gathered_prompt
            )
        call = self._bind_graph(forward, batch) if is_traced else None
        if call is None:
            return _Bound(inputs, lambda _: forward(*self._arguments(batch)), None)
        addresses = None
        if is_recorded:
            self._recorded_inputs[inputs.shape] = inputs
            places = (x.data_ptr() if isinstance(x, Tensor) else x for x in call.args)
            addresses = hash((call.func, *places))
            if self.is_split:  # if one rank must record again, all must
                addresses = hash(tuple(from_all(addresses)))
        return _Bound(inputs, (lambda head: call(head)[0]) if self.has_open_head else lambda _: call()[0], addresses)

    def _bind_graph(self, forward: Callable[..., Tensor], batch: ForwardBatch) -> partial[Sequence[Tensor]] | None:
        if forward not in self.functions:
            self.functions[forward] = CompiledFunction(forward, self.mode, self._key)
        pools, growing = self.cache.named_tensors()
        inputs = {name: x for name, x in batch._asdict().items() if x is not None}
        tensors = self._weights | self._frequencies | pools | inputs
        try:
            varying = {name: _VARYING[name] for name in inputs} | growing
            graph = self.functions[forward].graph_for(tensors, varying, partial(self._arguments, batch))
        except CaptureError as error:
            self._give_up(str(error))
            return None
        if graph.compiled.failure is not None:
            self._fell_back(f"the step is called directly, because {graph.compiled.failure}")
        self.summary = graph.compiled.summary
        return graph.bind(tensors, self._is_direct)

    def _arguments(self, batch: ForwardBatch) -> tuple[PreTrainedModel, list[LayerSpec], Pools, ForwardBatch]:
        if self._stand_in is None:
            model, head = self.decoder.stand_in(self._frequencies)
            self._stand_in = model if self.own_attention else attention.with_paged_attention(model), head
        model, head = self._stand_in
        head.logits_indices = batch.logits_indices
        return model, self.cache.specs, self.cache.layers, batch

    def _frequencies_at(self, position: int) -> dict[str, Tensor]:
        return frequencies_at(self.decoder.rotaries, position, self.decoder.device)

    def _choose_attention(self, probe: Probe) -> None:
        if (problem := probe.problem_with(self.run)) is None:
            return
        self.own_attention, self.cache.specs = f"with ours the step {problem}", list(probe.specs)
        self.bind(self._weights)
        model = self.decoder.model
        if not (self.cache.can_roll_back and hf_compat.takes_static_cache(model)) or probe.problem_with(self.run):
            raise Unsupported(f"{type(model).__name__} does not work with a paged cache: its step {problem}")

    def _compile(self, probe: Probe) -> None:
        def check() -> str | None:
            self._steps.clear()
            return probe.problem_with(self.run)

        if (problem := check()) and self.num_loaded:
            for function in self.functions.values():
                function.discard_saved()
            problem = check()
        if problem and uses_inductor(self._device, self.mode):
            self._is_direct, compiled_problem = True, problem
            if (problem := check()) is None:
                self._fell_back(f"the step is called directly, because in its self-check Inductor's {compiled_problem}")
        if problem:
            self._give_up(f"in its self-check it {problem}")

    def _give_up(self, cause: str) -> None:
        self.obstacle, self.summary = f"the step could not be compiled ({cause})", None
        self._steps.clear()
        warnings.warn(f"accelerate_awq runs eagerly, because {self.obstacle}", FallbackWarning, stacklevel=2)

    def _fell_back(self, reason: str) -> None:
        if reason not in self.fallbacks:
            self.fallbacks[reason] = None
            warnings.warn(reason, FallbackWarning, stacklevel=2)


def _no_head(x: Tensor, *_: object) -> list[Tensor]:
    return [x]
