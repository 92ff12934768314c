"""One pass through the model for a batch: fill its inputs, and call it or replay its CUDA graph."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_awq.custom_ops.weights.screen import Screen
from accelerate_awq.engine.execution.cuda_graphs import CudaGraphRunner
from accelerate_awq.engine.execution.image_encoder import ImageEncoder
from accelerate_awq.engine.execution.inputs import InputBuffers
from accelerate_awq.engine.execution.lm_head import DENSE_HEAD, LMHead, ScreenedHead
from accelerate_awq.engine.execution.paged_model import Forward, PagedModel
from accelerate_awq.engine.execution.sampler import Sampler, SamplingStep
from accelerate_awq.engine.execution.shapes import BatchShape
from accelerate_awq.engine.execution.step_threads import Threads, threads_for
from accelerate_awq.engine.kv_cache.manager import CacheManager
from accelerate_awq.engine.long_texts import rope_length
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.parallel import ranks

_CHECKED_LOGITS = 256  # of each row, by which a replay is compared with a direct call
_MAX_SHAPES = 256  # that are kept ready, apart from those with a CUDA graph


class BoundPass(NamedTuple):
    inputs: InputBuffers
    forward: Forward
    addresses: int | None  # a hash of those of all that it reads and writes, if it is to be captured
    threads: Threads


class Sampled(NamedTuple):
    step: SamplingStep
    is_screened: bool


class ModelRunner:
    def __init__(self, model: PagedModel, managers: list[CacheManager]) -> None:
        self.model = model
        self.cuda_graphs: CudaGraphRunner | None = None
        self.screen: Screen | None = None
        self.image_encoder = ImageEncoder(model)
        self._managers = managers
        self._sampler = Sampler(model.decoder.device, model.is_tensor_parallel)
        self.last_tokens = self._sampler.last_tokens
        self._bound: dict[BatchShape, BoundPass] = {}
        self._inputs: dict[BatchShape, InputBuffers] = {}
        self._captured_inputs: dict[BatchShape, InputBuffers] = {}  # CUDA graphs hold their addresses
        model.cache.before_moving.append(self._bound.clear)
        model.adapters.before_moving.append(self._bound.clear)
        model.latent_weights.before_moving.append(self._bound.clear)

    def reset(self) -> None:
        """Let go of the weights, the cache and the sequences, which may have changed by the next step."""
        self._bound.clear()
        self._sampler.forget()

    def logits(self, batch: list[Scheduled]) -> Tensor:
        """`[rows, vocabulary]` in float32, which the next call may overwrite."""
        inputs, forward, addresses, threads = self.prepare(batch)
        num_rows = sum(item.num_logits for item in batch)
        if self.cuda_graphs is not None and addresses is not None:
            return self.cuda_graphs.run((inputs.shape,), addresses, lambda: forward.logits(DENSE_HEAD))[:num_rows]
        with threads():
            return forward.logits(DENSE_HEAD).float() if num_rows else forward.run_layers()[0].new_empty(0)

    def sample(self, batch: list[Scheduled]) -> Sampled:
        """Launch the layers, the head and the choice of tokens, as one replay if possible. Nothing is waited for."""
        inputs, forward, addresses, threads = self.prepare(batch)
        step = self._sampler.prepare(batch, inputs, is_captured=addresses is not None)
        is_one_graph = addresses is not None and step.metadata.is_capturable
        head: LMHead = DENSE_HEAD
        if forward.head_spec is not None and (is_one_graph or self.cuda_graphs is None):
            head = self._screened_head(batch, step) or DENSE_HEAD

        def whole_step() -> Tensor:
            step.feed()
            logits = forward.logits(head)
            step.sample(logits.to(torch.float32, copy=True) if step.tensors.shape.penalizes else logits)
            return logits[:, :_CHECKED_LOGITS]

        if self.cuda_graphs is None or addresses is None:
            _run_directly(forward, head, step, threads)
        elif is_one_graph:
            key = inputs.shape, step.tensors.shape, head.key
            self.cuda_graphs.run(key, addresses, whole_step, (inputs.batch.input_ids, step.tensors.tokens))
        else:  # the graph of the model alone serves all settings
            step.feed()
            step.sample(self.cuda_graphs.run((inputs.shape,), addresses, lambda: forward.logits(DENSE_HEAD)))
        return Sampled(step, head is not DENSE_HEAD)

    def _screened_head(self, batch: list[Scheduled], step: SamplingStep) -> ScreenedHead | None:
        top_k = step.metadata.screened_top_k
        if self.screen is None or top_k is None or not all(item.num_logits for item in batch):
            return None
        return ScreenedHead.of(self.screen, len(step.metadata.rows), top_k, step.bitmasks, step.lowered_ids)

    def prepare(self, batch: list[Scheduled]) -> BoundPass:
        """Fill the inputs of a pass, and find what runs it."""
        model = self.model
        if model.decoder.dynamic_ropes:
            # Each chunk of a prompt is rotated as the whole would be. Only LOGITS reach lengths at which the
            # frequencies change: whoever asks for TOKENS must stay within `Decoder.rope_limit`.
            model.update_rope(rope_length(batch) - 1)
        shape = BatchShape.of(batch)
        may_compile = shape.is_decode or shape.tokens <= model.decoder.max_traced_prompt
        is_captured = may_compile and self._captures(shape)
        if is_captured:
            shape = shape.padded(reads_whole_table=not model.mixes_prefill)
        elif not shape.logits:  # the graph selects at least one row
            shape = shape._replace(logits=1)
        if shape.has_embeds:
            bound = self._bind_embeds(batch[0], shape, may_compile)
        else:
            bound = self._bound.get(shape) or self._bind(shape, may_compile, is_captured)
        bound.inputs.fill(batch)
        return bound

    def _captures(self, shape: BatchShape) -> bool:
        if self.cuda_graphs is None or self.model.eager_reason is not None:
            return False
        return shape.is_worth_capturing and (shape.is_decode or self.model.mixes_prefill)

    def _bind(self, shape: BatchShape, may_compile: bool, is_captured: bool) -> BoundPass:
        inputs = self._inputs_for(shape)
        forward = self.model.forward_for(inputs.batch, shape.is_decode, may_compile)
        addresses = None
        if is_captured and forward.graph is not None:
            self._captured_inputs[shape] = inputs
            places = (x.data_ptr() if isinstance(x, Tensor) else x for x in forward.graph.args)
            addresses = hash((forward.graph.func, *places))
            if self.model.is_tensor_parallel:  # if one rank must capture again, all must
                addresses = hash(tuple(ranks.all_gather(addresses)))
        if len(self._bound) >= _MAX_SHAPES:
            self._bound.clear()
        self._bound[shape] = BoundPass(inputs, forward, addresses, threads_for(self.model, forward, shape))
        return self._bound[shape]

    def _bind_embeds(self, item: Scheduled, shape: BatchShape, may_compile: bool) -> BoundPass:
        inputs = self._inputs_for(shape)
        prompt_embeds = item.seq.request.prompt_embeds
        if prompt_embeds is None:
            batch = inputs.batch._replace(images=self.image_encoder.inputs(item))
        else:
            embeds = prompt_embeds[item.start : item.stop].clone(memory_format=torch.contiguous_format)
            batch = inputs.batch._replace(inputs_embeds=embeds)
        forward = self.model.forward_for(batch, shape.is_decode, may_compile)
        return BoundPass(inputs, forward, None, threads_for(self.model, forward, shape))

    def _inputs_for(self, shape: BatchShape) -> InputBuffers:
        inputs = self._captured_inputs.get(shape) or self._inputs.get(shape)
        if inputs is None:
            if len(self._inputs) >= _MAX_SHAPES:
                self._inputs.clear()
            decoder = self.model.decoder
            has_adapters = bool(self.model.adapters.stacks)
            inputs = InputBuffers(shape, self._managers, decoder.device, decoder.long_rope, has_adapters)
            self._inputs[shape] = inputs
        return inputs


def _run_directly(forward: Forward, head: LMHead, step: SamplingStep, threads: Threads) -> None:
    with threads():
        if not step.metadata.rows:
            forward.run_layers()
            return
        step.feed()
        logits = forward.logits(head)
    with nullcontext() if step.metadata.has_processors else threads():  # a caller's processor may need torch's threads
        step.sample(logits)
