"""The decode step as one graph. Dynamo's guards are checked once for a request; later steps call the graph itself."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from transformers import PreTrainedModel

from accelerate_awq import torch_compat
from accelerate_awq.backend import Summary, compile_graph
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.notices import first_line, long_step
from accelerate_awq.decoding import graph_thread
from accelerate_awq.decoding.workspace import StepInputs
from accelerate_awq.model_patches.attention import with_step_attention
from accelerate_awq.model_patches.cache import SlotCache, StepCache
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT

_MOST_GRAPHS = 7  # Dynamo gives up on a function at its eighth recompilation
_capturing = threading.RLock()


class CaptureError(RuntimeError):
    """The step could not be traced or compiled. Nothing has run."""


def decode_step(model: PreTrainedModel, cache: StepCache, inputs: StepInputs) -> Any:
    return model.forward(
        input_ids=inputs.input_ids,
        position_ids=inputs.position_ids,
        attention_mask=inputs.attention_mask,
        step_position=inputs.position,
        use_cache=True,
        return_dict=True,
        **{CACHE_ARGUMENT: cache},
    ).logits


class _Recorder:
    """A Dynamo backend that notes each graph call. Dynamo keeps it alive, so it must not keep the model alive."""

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.graphs = 0
        self.calls: list[tuple[Callable[[], Sequence[Any]], Sequence[Any], Summary]] = []

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled, summary = compile_graph(graph, inputs, self.mode)
        self.graphs += 1

        def run(*args: Any) -> Any:
            outputs = compiled(*args)
            self.calls.append((partial(compiled, *args), outputs, summary))
            return outputs

        return run


class CompiledStep:
    """One model's decode step. Batch 1 and larger batches have a graph each; the cache's capacity is symbolic."""

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.compilations = 0
        self.summary: Summary | None = None
        self._traced: tuple[Callable[..., Any], _Recorder] | None = None
        self._device: object = None

    def start(
        self, model: PreTrainedModel, cache: SlotCache, inputs: StepInputs
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """Run one step, compiling it if need be. Returns its logits, and a function that runs the next ones."""
        where = inputs.position.device
        again: list[Callable[[], Tensor]] = []

        def first() -> Tensor:
            with _capturing, torch.inference_mode(False), torch.no_grad():
                logits, step = self._enter(with_step_attention(model), StepCache(cache, inputs.position), inputs)
            again.append(step)
            return logits

        with long_step("Compiling the decode step"):
            if not (
                device_for(where).captures_graphs and torch_compat.mode_options(self.mode).get("triton.cudagraphs")
            ):
                return first(), again[0]
            return graph_thread.replay(first, where), partial(graph_thread.replay, again[0], where)

    def _enter(
        self, model: PreTrainedModel, cache: StepCache, inputs: StepInputs
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        traced, recorder = self._function(device_for(inputs.position.device))
        graphs = recorder.graphs
        try:
            logits = traced(model, cache, inputs)
        except Exception as error:
            if torch_compat.is_capture_failure(error):
                raise CaptureError(first_line(error)) from error
            raise
        finally:
            self.compilations += recorder.graphs - graphs
            calls, recorder.calls = recorder.calls, []
        if not calls:
            raise CaptureError("torch.compile is turned off in this process")
        [(call, outputs, self.summary)] = calls
        index = next(index for index, output in enumerate(outputs) if output is logits)
        return logits, lambda: call()[index]

    def _function(self, device: object) -> tuple[Callable[..., Any], _Recorder]:
        """Dynamo keeps graphs, and counts them against its limit, by code object. So each model gets one of its own."""
        if self._traced is None or self._traced[1].graphs >= _MOST_GRAPHS or device is not self._device:
            function = FunctionType(decode_step.__code__.replace(), decode_step.__globals__)
            recorder = _Recorder(self.mode)
            self._traced = torch.compile(function, backend=recorder, fullgraph=True, dynamic=False), recorder
            self._device = device
        return self._traced
