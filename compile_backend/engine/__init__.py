"""The engine: continuous batching over a paged KV cache. Start reading at `Engine.step` in `engine.py`.

The rest of the package uses only the names below.
"""

from accelerate_awq.engine.engine import Engine
from accelerate_awq.engine.errors import NonFiniteLogits, Unsupported
from accelerate_awq.engine.execution.cuda_graphs import release_all_graphs
from accelerate_awq.engine.execution.probe import cache_bytes_per_token
from accelerate_awq.engine.execution.step_threads import describe_thread_pool
from accelerate_awq.engine.fused_forward import FusedForward
from accelerate_awq.engine.request import FOREVER, Bias, Grammar, OutputKind, Request, SamplingParams, StopRules
from accelerate_awq.engine.sequence import Output, Sequence, Token
from accelerate_awq.engine.session import EnginePool, Session
from accelerate_awq.engine.spec_decode.drafter import (
    MAX_PASS_TOKENS,
    NUM_COMMON_TOKENS,
    Drafter,
    DraftNetwork,
    StateInput,
)
from accelerate_awq.engine.stats import EngineReport, EngineStats

__all__ = [
    "FOREVER",
    "MAX_PASS_TOKENS",
    "NUM_COMMON_TOKENS",
    "Bias",
    "DraftNetwork",
    "Drafter",
    "Engine",
    "EnginePool",
    "EngineReport",
    "EngineStats",
    "FusedForward",
    "Grammar",
    "NonFiniteLogits",
    "Output",
    "OutputKind",
    "Request",
    "SamplingParams",
    "Sequence",
    "Session",
    "StateInput",
    "StopRules",
    "Token",
    "Unsupported",
    "cache_bytes_per_token",
    "describe_thread_pool",
    "release_all_graphs",
]
