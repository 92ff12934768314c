"""Checkpoint formats. Each turns a layer's tensors into the neutral `QuantizedWeight`, and back."""

from accelerate_awq.model_patches.formats.base import Format, Geometry
from accelerate_awq.model_patches.formats.compressed import ASYMMETRIC, ASYMMETRIC_SIGNED, SYMMETRIC
from accelerate_awq.model_patches.formats.gemm import GEMM
from accelerate_awq.model_patches.formats.gemv import GEMV, GEMV_FAST, LLM_AWQ
from accelerate_awq.model_patches.formats.gptq import GPTQ, GPTQ_V2

__all__ = [
    "ASYMMETRIC",
    "ASYMMETRIC_SIGNED",
    "FORMATS",
    "GEMM",
    "GEMV",
    "GEMV_FAST",
    "GPTQ",
    "GPTQ_V2",
    "LLM_AWQ",
    "SYMMETRIC",
    "Format",
    "Geometry",
]

FORMATS = (GEMM, GEMV, GEMV_FAST, LLM_AWQ, SYMMETRIC, ASYMMETRIC, ASYMMETRIC_SIGNED, GPTQ, GPTQ_V2)
