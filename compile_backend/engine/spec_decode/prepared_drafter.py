"""A drafter that is compiled for one engine of its target, with its cache. It lasts from call to call."""

from torch import nn

from accelerate_awq.compiler.backend import replays_graphs
from accelerate_awq.config import EngineConfig
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.engine.adapter_slots import AdapterSlots
from accelerate_awq.engine.errors import Unsupported
from accelerate_awq.engine.execution.cuda_graphs import CudaGraphRunner
from accelerate_awq.engine.execution.model_runner import ModelRunner
from accelerate_awq.engine.execution.paged_model import PagedModel
from accelerate_awq.engine.execution.preparation import Preparation
from accelerate_awq.engine.kv_cache.coordinator import CacheCoordinator
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.engine.spec_decode.draft_cache import DraftCache, OwnCache, TargetCache
from accelerate_awq.engine.spec_decode.draft_runner import DraftRunner
from accelerate_awq.engine.spec_decode.drafter import Drafter
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.decoder import Decoder


class PreparedDrafter:
    def __init__(self, drafter: Drafter, target: ModelRunner, target_cache: CacheCoordinator) -> None:
        """Raises `Unsupported` unless its passes can run compiled."""
        decoder = target.model.decoder
        _follow(drafter, decoder)
        network = drafter.network(decoder.model)
        self.name = drafter.name
        self.is_head = network.states is not None
        self.relative_cost = network.relative_cost
        self._target = decoder
        self._model = network.model
        self._config = EngineConfig(mode=target.model.mode)

        snapshot = ModelSnapshot(network.model, self._config)
        if snapshot.eager_reason is not None:
            raise Unsupported(f"its steps would be eager: {snapshot.eager_reason}")
        self.cache: DraftCache
        if drafter.reads_target_cache:
            self._runner = _runner_over(target_cache, snapshot)
            self.cache = TargetCache()
        else:
            prepared = Preparation(snapshot)
            prepared.run(None)
            self._runner = prepared.runner
            self.cache = OwnCache(prepared.cache, self.is_head)
        if self._runner.model.eager_reason is not None:
            raise Unsupported(f"its steps would be eager: {self._runner.model.eager_reason}")
        if not self._runner.model.mixes_prefill:
            raise Unsupported("its attention has no kernel for several tokens")
        self.context_length = self._runner.model.decoder.context_length
        self.runner = DraftRunner(network, self._runner, target, target_cache)

    @property
    def fallbacks(self) -> list[str]:
        reasons = fallback_log.reasons(self._runner.model, self._runner.cuda_graphs)
        return [f"for {self.name}, {reason}" for reason in reasons]

    def open(self, drafter: Drafter) -> None:
        """For as long as calls use the target's engine."""
        _follow(drafter, self._target)
        snapshot = ModelSnapshot(self._model, self._config)
        self._runner.model.latent_weights.update(snapshot)
        self._runner.model.bind(snapshot.fingerprint.tensors)
        self._runner.reset()

    def close(self, keeps_prefixes: bool) -> None:
        self._runner.model.bind({})
        self._runner.reset()
        self.cache.close(keeps_prefixes)

    def release_memory(self) -> None:
        """While it is closed."""
        self.cache.release_memory()
        self._runner.model.latent_weights.release_memory()


def _follow(drafter: Drafter, target: Decoder) -> None:
    """The target may have been moved or cast."""
    own = next(drafter.weights.parameters())
    if (own.device, own.dtype) != (target.device, target.dtype):
        nn.Module.to(drafter.weights, target.device, target.dtype)


def _runner_over(cache: CacheCoordinator, snapshot: ModelSnapshot) -> ModelRunner:
    """Such a model cannot run by itself, so there is no probe to check it against."""
    mode = snapshot.config.mode
    model = PagedModel(Decoder(snapshot.model), cache.cache, mode, snapshot.fingerprint, AdapterSlots(snapshot))
    model.eager_reason = None
    runner = ModelRunner(model, cache.managers)
    if replays_graphs(device_for(model.decoder.device), mode):
        runner.cuda_graphs = CudaGraphRunner(model.decoder.device, is_tensor_parallel=False)
    seq = Sequence([0])
    item = Scheduled(seq, 0, 1, 1)
    cache.attach(seq)
    try:
        if cache.allocate(item):  # or else it is compiled when it is first needed
            runner.prepare([item])
    finally:
        cache.free(seq)
    return runner
