"""A drafter's passes. Tokens and states go from one to the next on the device, and each pass is one replay.

The host prepares every pass as if the target's last step had accepted its whole draft. The device counts how many
tokens it rejected, and moves the pass back by that many.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine.execution.buffers import Buffers
from accelerate_awq.engine.execution.inputs import InputBuffers, placeholder
from accelerate_awq.engine.execution.lm_head import DENSE_HEAD
from accelerate_awq.engine.execution.model_runner import ModelRunner
from accelerate_awq.engine.execution.paged_model import Forward
from accelerate_awq.engine.execution.sampler import MAX_PENDING_ROWS
from accelerate_awq.engine.execution.sampling_metadata import Row, SamplerShape, SamplingMetadata, SamplingTensors
from accelerate_awq.engine.execution.shapes import coarse_bucket
from accelerate_awq.engine.kv_cache.coordinator import CacheCoordinator
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.spec_decode.drafter import MAX_PASS_TOKENS, DraftNetwork
from accelerate_awq.engine.spec_decode.proposer import MAX_ROWS
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE

# A round's tokens lie at the end of the sampler's `last_tokens`, by depth and lane. Depth 0 has the newest accepted.
_NUM_PLACES = MAX_ROWS * MAX_ROWS
_FIRST_PLACE = MAX_PENDING_ROWS - _NUM_PLACES
_PADDING_LANE = MAX_ROWS - 1  # a step with drafts has fewer sequences than rows
_CHECKED_VALUES = 256  # of each row, by which a replay is compared with a direct call


def token_row(depth: int, lane: int) -> int:
    """Where the device has this token of the latest round."""
    return _FIRST_PLACE + depth * MAX_ROWS + lane


class Lane(NamedTuple):
    """A sequence's part in a pass."""

    number: int  # the same in all passes of a round
    target: Sequence
    item: Scheduled  # in the drafter's cache
    position: int = 0  # in the target's text, of the token that the pass drafts
    drafted: tuple[int, ...] = ()  # the round's tokens so far, if the host has them


class _Kind(NamedTuple):
    """All beside the shapes that decides what a pass launches."""

    drafts: bool  # or only reads
    is_first: bool
    expects_rare: bool


class DraftRunner:
    def __init__(
        self, network: DraftNetwork, runner: ModelRunner, target: ModelRunner, target_cache: CacheCoordinator
    ) -> None:
        self._network = network
        self._runner = runner
        self._target_cache = target_cache
        self._reads_target_cache = runner.model.cache is target_cache.cache
        self._last_tokens = target.last_tokens
        self._round_tokens = target.last_tokens[_FIRST_PLACE:]
        self._max_token_id = runner.model.decoder.config.vocab_size - 1
        self._has_fewer_tokens = self._max_token_id + 1 < target.model.decoder.config.vocab_size

        device = target.last_tokens.device
        transfers = device_for(device).transfers
        self._transfers = None if transfers is None else transfers(device)
        lanes = (MAX_ROWS,), torch.long
        table = (MAX_ROWS, MAX_ROWS), torch.long
        self._step = Buffers({"draft": table, "chosen": table, "num_drafted": lanes}, device)
        per_lane = dict.fromkeys(("numbers", "places", "last_rows", "last_indices", "positions", "num_known"), lanes)
        self._pass = Buffers({**per_lane, "state_slots": ((MAX_PASS_TOKENS,), torch.long)}, device)
        self._num_rejected = torch.zeros(MAX_ROWS, dtype=torch.long, device=device)
        self._chosen = torch.zeros(MAX_ROWS, dtype=torch.long, device=device)
        self._sampling: dict[SamplerShape, SamplingTensors] = {}
        if network.states is not None:
            self._round_states = network.states.buffer.new_zeros(_NUM_PLACES, network.states.buffer.shape[1])

    @property
    def is_asynchronous(self) -> bool:
        return self._transfers is not None

    def accept(self, drafts: list[tuple[int, ...]], chosen: list[tuple[int, ...]]) -> None:
        """Begin a round from the target's last step: for each lane its draft, and the token chosen in each row."""
        if not (self.is_asynchronous or self._reads_target_cache):
            return
        arrays = self._step.arrays
        arrays["draft"].fill(0)
        arrays["chosen"].fill(1)  # so what pads never agrees
        arrays["num_drafted"].fill(0)
        for lane, (draft, own) in enumerate(zip(drafts, chosen, strict=True)):
            arrays["draft"][lane, : len(draft)] = draft
            arrays["chosen"][lane, : len(own)] = own
            arrays["num_drafted"][lane] = len(draft)
        self._step.send()
        self._launch("accept", 0, self._count_rejected)

    def read(self, target: Sequence, item: Scheduled) -> None:
        """A pass that only fills the drafter's cache."""
        self._run([Lane(0, target, item)], 0, _Kind(drafts=False, is_first=True, expects_rare=False))

    def draft(self, lanes: list[Lane], depth: int, expects_rare: bool) -> list[tuple[int, float]]:
        """Draft each lane's token at this depth, from 1 on.

        Unless the device is asynchronous, returns the tokens and the probabilities that the drafter gave them.
        """
        confidences = self._run(lanes, depth, _Kind(drafts=True, is_first=depth == 1, expects_rare=expects_rare))
        if self.is_asynchronous:
            return []
        return list(zip(self._chosen[: len(lanes)].tolist(), confidences.tolist(), strict=False))

    def fetch(self) -> Callable[[], list[list[int]]]:
        """Start copying the round's tokens to the host. The function waits for them, and gives each lane's."""
        assert self._transfers is not None
        wait = self._transfers.fetch([self._round_tokens])

        @cache
        def by_lane() -> list[list[int]]:
            tokens = wait()[0].tolist()
            return [tokens[MAX_ROWS + lane :: MAX_ROWS] for lane in range(MAX_ROWS)]

        return by_lane

    def _run(self, lanes: list[Lane], depth: int, kind: _Kind) -> Tensor:
        bound = self._runner.prepare([lane.item for lane in lanes])
        self._fill(lanes, depth, kind)
        sampling = self._sampling_for(lanes, bound.inputs.shape.logits) if kind.drafts else None
        compute = partial(self._compute, bound.inputs, bound.forward, sampling, kind)
        if bound.addresses is None:
            with bound.threads():
                return compute()
        tapped = self._target_cache.cache.tapped
        places = () if tapped is None else (tensor.data_ptr() for tensor in tapped.tensors.values())
        key = bound.inputs.shape, kind, sampling and sampling.shape
        return self._launch(key, (bound.addresses, *places), compute)

    def _launch(self, key: Hashable, addresses: object, work: Callable[[], Tensor]) -> Tensor:
        graphs = self._runner.cuda_graphs
        return work() if graphs is None else graphs.run(key, addresses, work, [self._chosen])

    def _fill(self, lanes: list[Lane], depth: int, kind: _Kind) -> None:
        arrays = self._pass.arrays
        for array in arrays.values():
            array.fill(0)
        arrays["numbers"].fill(_PADDING_LANE)
        num_tokens = 0
        slots: list[int] = []
        for row, lane in enumerate(lanes):
            num_tokens += lane.item.num_tokens
            arrays["numbers"][row] = lane.number
            arrays["last_rows"][row] = num_tokens - 1
            arrays["last_indices"][row] = lane.item.stop - 1
            arrays["positions"][row] = lane.position
            arrays["num_known"][row] = len(lane.target.token_ids) + len(lane.drafted)
            if kind.is_first and self._network.states is not None:
                slots += self._target_cache.text_slots(lane.target, lane.item.start, lane.item.stop)
        arrays["places"][:] = depth * MAX_ROWS + arrays["numbers"]
        arrays["state_slots"][: len(slots)] = slots
        self._pass.send()

    def _sampling_for(self, lanes: list[Lane], num_rows: int) -> SamplingTensors:
        """The target's own settings and seeds. With the same random number at each position, they agree more often."""
        metadata = SamplingMetadata.of([Scheduled(lane.target, 0, 1, 1) for lane in lanes])
        history = 0
        if metadata.has_penalties:
            longest = max(len(lane.target.token_ids) for lane in lanes) + MAX_ROWS
            history = coarse_bucket(ceil_div(longest, BLOCK_SIZE), 64) * BLOCK_SIZE
        shape = SamplerShape(num_rows, metadata.filters, history, metadata.num_biases)
        if shape not in self._sampling:
            self._sampling[shape] = SamplingTensors(shape, self._chosen[:num_rows])
        self._sampling[shape].fill([Row(lane.target, lane.drafted) for lane in lanes])
        return self._sampling[shape]

    # What follows runs on the device. Each may run twice on the same inputs, as a graph's check does.

    def _count_rejected(self) -> Tensor:
        step = self._step.tensors
        self._resolve(step["draft"].view(-1))
        self._resolve(step["chosen"].view(-1))
        num_accepted = (step["draft"] == step["chosen"]).cumprod(1).sum(1).minimum(step["num_drafted"])
        self._num_rejected.copy_(step["num_drafted"] - num_accepted)
        self._round_tokens[:MAX_ROWS].copy_(step["chosen"].gather(1, num_accepted[:, None])[:, 0])
        return self._num_rejected

    def _compute(self, inputs: InputBuffers, forward: Forward, sampling: SamplingTensors | None, kind: _Kind) -> Tensor:
        given = self._pass.tensors
        num_rows = inputs.shape.logits
        positions = given["positions"][:num_rows]
        places = given["places"][:num_rows]
        if kind.drafts and self.is_asynchronous:
            num_rejected = self._num_rejected.index_select(0, given["numbers"][:num_rows])
            positions = positions - num_rejected
            self._move_back(inputs, num_rejected, kind)
        self._resolve(inputs.batch.input_ids)
        if self._has_fewer_tokens:
            inputs.batch.input_ids.clamp_(max=self._max_token_id)
        states = self._network.states
        if states is not None:
            own = self._target_states(inputs) if kind.is_first else self._round_states[places - MAX_ROWS]
            states.buffer[: len(own)].copy_(own)

        output = forward.logits(DENSE_HEAD)
        if sampling is None:
            return output[:, :_CHECKED_VALUES]
        if states is not None:
            self._round_states.index_copy_(0, places, states.from_output(output).to(states.buffer.dtype))
        logits = self._network.logits(output, kind.expects_rare).float()
        if sampling.shape.penalizes:
            ops.dispatch("penalize", logits, sampling.history, given["num_known"][:num_rows], *sampling.penalties)
        ops.dispatch("sample_into", logits, *sampling.filters, sampling.seeds, positions, sampling.tokens)
        self._round_tokens.index_copy_(0, places, sampling.tokens.clamp_(min=0))
        if self.is_asynchronous:
            return logits[:, :_CHECKED_VALUES]
        return logits.softmax(1).gather(1, sampling.tokens[:, None])[:, 0].nan_to_num(0)

    def _move_back(self, inputs: InputBuffers, num_rejected: Tensor, kind: _Kind) -> None:
        given = self._pass.tensors
        batch = inputs.batch
        if kind.is_first and not self._reads_target_cache:  # it reads all rows of the step, and drafts after one
            batch.logits_indices.copy_(given["last_rows"][: len(num_rejected)] - num_rejected)
            return
        indices = given["last_indices"][: len(num_rejected)] - num_rejected
        batch.positions.copy_(indices)
        batch.seq_lens.copy_(indices + 1)
        for group in batch.groups:
            if "block_table" in group:
                blocks = group["block_table"].gather(1, indices[:, None] // BLOCK_SIZE)[:, 0]
                group["slot_mapping"].copy_(blocks.long() * BLOCK_SIZE + indices % BLOCK_SIZE)

    def _target_states(self, inputs: InputBuffers) -> Tensor:
        tapped = self._target_cache.cache.tapped
        assert tapped is not None
        assert self._network.states is not None
        slots = self._pass.tensors["state_slots"][: inputs.shape.tokens]
        if self._reads_target_cache:
            slots = inputs.batch.groups[0]["slot_mapping"]
        return self._network.states.from_target(tapped.spec.read(tapped.tensors, slots))

    def _resolve(self, token_ids: Tensor) -> None:
        unused = self._num_rejected
        ops.dispatch("feed", token_ids, self._last_tokens, None, unused, unused)


def in_flight_tokens(first_row: int, item: Scheduled) -> tuple[int, ...]:
    """Placeholders for the tokens that a launched step chooses for this share."""
    return tuple(placeholder(first_row + row) for row in range(item.num_logits))
