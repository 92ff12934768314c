"""The loop of an ordinary `generate`. The caller's code sees one column of tokens at a time, as in transformers."""

import torch
from torch import Tensor
from transformers import GenerationConfig, MaxTimeCriteria, StopStringCriteria
from transformers.generation.streamers import BaseStreamer

from accelerate_awq.engine import Engine, Sequence
from accelerate_awq.generation.engine_rows import Rows

_UPSTREAM_CRITERIA = (StopStringCriteria, MaxTimeCriteria)


def decode(
    engine: Engine,
    rows: Rows,
    input_ids: Tensor,
    settings: GenerationConfig,
    streamer: BaseStreamer | None,
    shows_cache: bool,
) -> Tensor:
    """`input_ids` with the answers. As in transformers, a row that has ended gets padding, if there is an end token."""
    seqs, criteria, _ = rows
    device = input_ids.device
    pad_token_id = _pad_token_id(settings) if seqs[0].request.stop.eos_token_ids else None
    # The engine goes on while transformers' own criteria read the tokens on the host. The caller's are waited for.
    is_custom = any(type(criterion) not in _UPSTREAM_CRITERIA for criterion in criteria)
    waits = is_custom or (bool(criteria) and shows_cache)
    if criteria and not is_custom:
        input_ids = input_ids.cpu()
    is_stopped = torch.zeros(len(seqs), dtype=torch.bool, device=input_ids.device) if criteria else None
    if waits:
        for seq in seqs:
            seq.wait_at = seq.prompt_len + 1
    engine.add(seqs)

    running = dict(enumerate(seqs))
    columns: list[list[int]] = []
    while running:
        engine.complete(running.values(), len(columns) + 1)
        column = _take_column(running, len(columns), [pad_token_id or 0] * len(seqs))
        columns.append(column)
        if is_stopped is not None:
            input_ids = torch.cat((input_ids, input_ids.new_tensor(column)[:, None]), dim=1)
            is_stopped |= criteria(input_ids, None)
            if pad_token_id is not None or is_stopped.all():  # without padding, a row goes on until all have stopped
                for row in is_stopped.nonzero()[:, 0].tolist():
                    running.pop(row, None)
                    seqs[row].wait_at = 0
        if streamer is not None:
            streamer.put(torch.tensor(column, device="cpu"))
        if waits:
            for seq in running.values():
                seq.wait_at += 1
    if streamer is not None:
        streamer.end()
    if criteria:
        return input_ids.to(device)
    return torch.cat((input_ids, torch.tensor(columns, device=device).T), dim=1)


def _take_column(running: dict[int, Sequence], number: int, column: list[int]) -> list[int]:
    """Put token `number` of each running answer into `column`. The rows that it ends leave `running`."""
    for row, seq in list(running.items()):
        index = seq.prompt_len + number
        if index >= len(seq.token_ids):
            raise seq.error or RuntimeError("The sequence was aborted.")
        column[row] = seq.token_ids[index]
        if column[row] in seq.request.stop.eos_token_ids or index + 1 >= seq.max_len:
            del running[row]
    return column


def _pad_token_id(settings: GenerationConfig) -> int | None:
    pad = settings.eos_token_id if settings.pad_token_id is None else settings.pad_token_id
    return None if pad is None else int(torch.as_tensor(pad).flatten()[0])
