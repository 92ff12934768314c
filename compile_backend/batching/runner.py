"""The model over a pool of pages. Under tensor parallel, rank 0 tells the others each call that it makes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from accelerate_awq.batching.pages import PAGE
from accelerate_awq.custom_ops.packing import ceil_div
from accelerate_awq.decoding.engine import Engine
from accelerate_awq.decoding.head import ScreenedHead
from accelerate_awq.decoding.memory import free_bytes
from accelerate_awq.decoding.prefill import MIN_WIDENED_TOKENS, with_fastest_attention
from accelerate_awq.decoding.programs import PAGED
from accelerate_awq.decoding.step import CaptureError
from accelerate_awq.decoding.workspace import PagedWorkspace, StepInputs, Workspace
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.cache import SlotCache, batch_bucket
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.parallel import ranks
from accelerate_awq.model_patches.rotaries import frequencies_at, moving_rotaries
from accelerate_awq.model_patches.traced_caches import PieceCache

_NARROWEST_TABLE = 1024  # a step's time follows the used length, so widths can be few and far apart
_MEMORY_SHARES = {"cpu": 0.25, "accelerator": 0.8}  # of what is free


class Unsupported(ValueError):
    """The model cannot run on pages."""


class Runner:
    def __init__(
        self, engine: Engine, max_batch: int, tokens: int, exactly: bool = False, old: PagedWorkspace | None = None
    ) -> None:
        """The pool holds `tokens`. Unless `exactly` so, it is smaller where memory is short. `old` may serve again."""
        self.engine, self.model = engine, engine.model
        for layer in engine.tell_layers():
            layer.bind()
        like = _probe(self.model)
        self._spare = batch_bucket(max_batch) if engine.replays_graphs else 0  # places for the rows that pad a batch
        places = (self._pages_that_fit(like, tokens, exactly) + 1) * PAGE + self._spare
        if old is None or _kinds(old) != _kinds(like) or old.pool.shape[2] < places:
            old = PagedWorkspace(like, places)
        self.workspace = old
        self.pages = (old.pool.shape[2] - self._spare) // PAGE - 1
        self.context = min(context_of(self.model), self.pages * PAGE)
        if rotaries := moving_rotaries(self.model):
            old.set_frequencies(frequencies_at(rotaries, torch.zeros((1, 1), dtype=torch.long, device=old.pool.device)))
        self.screen = engine.screens.screen_for(self.model)
        self.obstacle = engine.obstacle() or engine.failure(PAGED)  # why steps run eagerly
        self._prefillers = self.model.base_model, with_fastest_attention(self.model).base_model
        self._steps: dict[tuple[int, int], Callable[..., Tensor]] = {}
        self._position = 0

    def prefill(self, tokens: list[int], start: int, pages: list[int]) -> None:
        """Cache `tokens`, which follow `start` cached ones in these pages."""
        self.tell("prefill", tokens, start, pages)
        positions = torch.arange(start + len(tokens), device=self.workspace.pool.device)
        places = positions.new_tensor(pages)[positions // PAGE] * PAGE + positions % PAGE
        cache = {CACHE_ARGUMENT: PieceCache(self.workspace.cache, places, start)}
        with torch.no_grad():
            self._prefillers[len(tokens) >= MIN_WIDENED_TOKENS].forward(
                input_ids=positions.new_tensor([tokens]), position_ids=positions[None, start:], use_cache=True, **cache
            )

    def decode(
        self, rows: list[tuple[int, int, int]], pages: list[list[int]] | None, head: ScreenedHead | None = None
    ) -> Tensor:
        """The logits after one more token of each row: its id, its position in the text and its place in the pool.

        `pages` may be None if `can_go_on` and the rows are those of the last call.
        """
        self.tell("decode", rows, pages)
        inputs = self._inputs() if pages is None else self._lay_out([position for _, position, _ in rows], pages)
        self._position += pages is None
        first_spare = self.workspace.pool.shape[2] - self._spare
        padding = [(0, 0, first_spare + row) for row in range(len(rows), self.workspace.batch)]
        columns = torch.tensor(rows + padding).to(inputs.position.device)
        inputs.input_ids.copy_(columns[:, :1])
        inputs.position_ids.copy_(columns[:, 1:2])
        inputs.position.fill_(self._position)
        if padding:
            inputs.table[len(rows) :, self._position - 1] = -1
        inputs.table[:, self._position] = columns[:, 2]
        with torch.no_grad():
            return self._step(inputs, None if padding else head)[: len(rows), -1]

    @property
    def can_go_on(self) -> bool:
        return self._position + 1 < self.workspace.shape[1]

    def tell(self, *call: Any) -> None:
        """Have the other ranks, if any, make this call. "wait" keeps them from timing out, and "stop" ends `follow`."""
        if ranks.is_split(self.model) and not ranks.follows(self.model):
            ranks.first_ones(call)

    def follow(self) -> Any:
        """On any rank but the first: make its calls, and return what it gives with "stop"."""
        call: Any = None
        while (call := ranks.first_ones(call))[0] != "stop":
            if call[0] != "wait":
                getattr(self, call[0])(*call[1:])
        return call[1]

    def _inputs(self) -> StepInputs:
        return PAGED.inputs(self.workspace)

    def _lay_out(self, positions: Sequence[int], pages: list[list[int]]) -> StepInputs:
        """Fill the table so that every row's newest token is in the same column."""
        self._position, width = max(positions), _NARROWEST_TABLE
        while width <= self._position:
            width *= 4
        self.workspace.shape = batch_bucket(len(pages)) if self._spare else len(pages), width
        inputs, most = self._inputs(), max(map(len, pages))
        numbers = inputs.position.new_tensor([own + [0] * (most - len(own)) for own in pages])
        at = numbers.new_tensor(positions)[:, None] + torch.arange(-self._position, 1, device=numbers.device)
        places = numbers.gather(1, at.clamp(min=0) // PAGE) * PAGE + at % PAGE
        inputs.table.fill_(-1)[: len(pages), : self._position + 1] = places.where(at >= 0, -1)
        return inputs

    def _step(self, inputs: StepInputs, head: ScreenedHead | None) -> Tensor:
        compiled = self.engine.paged_step
        if (again := self._steps.get(self.workspace.shape)) is not None:
            return again(head) if head is not None and getattr(compiled.summary, "has_open_head", False) else again()
        if self.obstacle is None:
            try:
                logits, self._steps[self.workspace.shape] = compiled.start(self.model, self.workspace, inputs)
                return logits
            except CaptureError as error:
                self.engine.give_up(PAGED, error)
                self.obstacle = self.engine.failure(PAGED)
        return PAGED.function(*PAGED.arguments(self.model, self.workspace, inputs))

    def _pages_that_fit(self, like: Workspace, tokens: int, exactly: bool) -> int:
        each = sum(x.shape[1] * x.shape[3] * x.element_size() for layer in like.cache.slots for x in layer.buffers)
        device, pages = self.model.device, ceil_div(tokens, PAGE)
        free = free_bytes(device)
        if not exactly:
            pages = min(
                pages, int(free * _MEMORY_SHARES.get(device.type, _MEMORY_SHARES["accelerator"])) // each // PAGE
            )
        if not 0 < pages * PAGE * each <= free:
            raise torch.OutOfMemoryError(
                f"A cache of {tokens} tokens needs {tokens * each / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB "
                "free. Ask for fewer tokens."
            )
        return min(ranks.from_all(pages)) if ranks.is_split(self.model) else pages


def context_of(model: PreTrainedModel) -> int:
    """A rotary that changes with the length would change for all rows, so with one the text ends before it does."""
    config = model.config.get_text_config(decoder=True)
    limits = [getattr(config, "max_position_embeddings", None) or 1 << 20]
    if moving_rotaries(model):
        limits.append(config.rope_parameters.get("original_max_position_embeddings") or limits[0])
    return int(min(limits))


def _kinds(workspace: Workspace) -> list[Any]:
    return [(x.shape[1::2], x.dtype, x.device) for layer in workspace.cache.slots for x in layer.buffers]


def _probe(model: PreTrainedModel) -> Workspace:
    """A workspace that has seen one token, and so knows the shapes of the keys and values."""
    name, stock = type(model).__name__, DynamicCache(config=model.config)
    if not (hf_compat.uses_attention_interface(model) and hf_compat.takes_positions(model)):
        raise Unsupported(f"{name} has attention of its own, which cannot read pages")
    if any("_hf_hook" in vars(module) for module in model.modules()):
        raise Unsupported("a model that a device_map spreads or offloads cannot read pages")
    if not SlotCache.can_replace(stock):
        raise Unsupported(f"{name} keeps more than keys and values in its cache")
    like, token = Workspace(len(stock.layers)), torch.zeros((1, 1), dtype=torch.long, device=model.device)
    with torch.no_grad():
        model.base_model.forward(input_ids=token, use_cache=True, **{CACHE_ARGUMENT: like.cache})
        with contextlib.suppress(NotImplementedError, AttributeError, TypeError, ValueError):
            trial = PagedWorkspace(like, PAGE).scratch(1, PAGE)
            PAGED.function(*PAGED.arguments(model, trial, PAGED.inputs(trial)))
            return like
    raise Unsupported(f"the attention of {name} has a feature that paged attention lacks")
