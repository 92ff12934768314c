"""What an engine tells about itself."""

from dataclasses import dataclass

from accelerate_awq.compiler.backend import Summary
from accelerate_awq.model_patches.paged.cache_specs import FullAttentionSpec


@dataclass
class Acceptance:
    """Of one proposer's draft tokens."""

    num_drafted: int = 0  # that steps have checked
    num_accepted: int = 0


@dataclass(frozen=True)
class EngineStats:
    """Its load. This takes no time to read, also from another thread."""

    num_running: int
    num_waiting: int
    num_preemptions: int  # since it was built
    cache_tokens: int  # that the cache has room for
    held_tokens: int  # the room that sequences hold
    cached_tokens: int  # that a prompt could reuse
    acceptance: dict[str, Acceptance]  # by the proposer's name, since it was built


@dataclass(frozen=True)
class ImageStats:
    num_encoded: int  # calls of the tower, since the engine was built
    num_cached: int  # of those, the ones whose features are kept
    cache_bytes: int
    max_cache_bytes: int


@dataclass(frozen=True)
class EngineReport:
    """How it runs the model. A reason is None where nothing is in the way."""

    summary: Summary | None  # of the step's graph
    num_compiled: int  # graphs
    num_loaded: int  # of those, from an earlier process
    num_captured: int | None  # CUDA graphs, on a device that has them
    own_attention_reason: str | None
    no_screen_reason: str | None
    no_prefix_cache_reason: str | None
    no_speculation_reason: str | None
    proposers: list[str]
    cache_bytes: int
    attention_specs: list[FullAttentionSpec]  # of the layers that keep keys and values
    max_idle_bytes: int
    images: ImageStats
    fallbacks: list[str]
