"""Programmatic dependent launch: on sm_90 and later a kernel may start while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr) -> None:
    """Every block calls this before it reads, writes or returns. From then on the next kernel may start."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
