"""Whether a step runs on the kernels' own threads, which do not wait for each other, or on torch's.

On the kernels' threads, torch's ops get only one. So a step takes them only if torch has little to do in it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.engine.execution.paged_model import Forward, PagedModel
from accelerate_awq.engine.execution.shapes import BatchShape

Threads = Callable[[], AbstractContextManager[None]]

MAX_LOGITS = 16  # rows. For more, torch has large logits to convert, and may multiply by the head
_MAX_TOKENS = 64  # for a graph that leaves element-wise arithmetic to torch
_FEW_CALLS = 4  # of such arithmetic, and so not in every layer


def threads_for(model: PagedModel, forward: Forward, shape: BatchShape) -> Threads:
    own_threads = device_for(model.decoder.device).kernels.own_threads
    summary = model.summary
    if own_threads is None or summary is None or forward.graph is None or shape.logits > MAX_LOGITS:
        return nullcontext
    if shape.tokens > summary.invariant_rows:  # the sign of a matmul or an attention that is torch's
        return nullcontext
    is_small_for_torch = shape.tokens <= _MAX_TOKENS or summary.torch_arithmetic <= _FEW_CALLS
    return own_threads if is_small_for_torch else nullcontext
