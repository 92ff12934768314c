"""Whether a step runs on the kernels' own threads, which do not wait for each other, or on torch's.

On the kernels' threads, torch's ops get only one. So a step takes them only if torch has little to do in it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from accelerate_awq.compiler.backend import Summary
from accelerate_awq.custom_ops.cpu.threads import no_pool_reason
from accelerate_awq.custom_ops.device_registry import ANY_ROWS, Kernels
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.engine.execution.paged_model import Forward, PagedModel
from accelerate_awq.engine.execution.shapes import BatchShape

Threads = Callable[[], AbstractContextManager[None]]

_MAX_LOGITS = 16  # rows. For more, torch has large logits to convert, and may multiply by the head
_MAX_TOKENS = 64  # for a graph that leaves element-wise arithmetic to torch
_FEW_CALLS = 12  # of such arithmetic: as many as a rotary that is not fused has, and fewer than one in every layer


def threads_for(model: PagedModel, forward: Forward, shape: BatchShape) -> Threads:
    own_threads = device_for(model.decoder.device).kernels.own_threads
    summary = model.summary
    if own_threads is None or summary is None or forward.graph is None:
        return nullcontext
    return own_threads if shape.logits <= _MAX_LOGITS and shape.tokens <= _max_tokens(summary) else nullcontext


def describe_thread_pool(kernels: Kernels, summary: Summary) -> str:
    if kernels.own_threads is None:
        return f"torch's, because {no_pool_reason() or 'these kernels have none'}"
    if not summary.invariant_rows:
        return "torch's, because the step is not batch-invariant"
    steps = f"ours, for steps with up to {_MAX_LOGITS} rows of logits"
    max_tokens = _max_tokens(summary)
    return steps if max_tokens == ANY_ROWS else f"{steps} and {max_tokens} tokens"


def _max_tokens(summary: Summary) -> int:
    """A step that is not batch-invariant may have a matmul or an attention of torch's."""
    leaves_arithmetic = summary.torch_arithmetic > _FEW_CALLS
    return min(summary.invariant_rows, _MAX_TOKENS if leaves_arithmetic else ANY_ROWS)
