"""The rows of an ordinary `generate`. The caller's code sees one column of tokens at a time, as in transformers."""

import torch
from torch import Tensor
from transformers import GenerationConfig, MaxTimeCriteria, StoppingCriteriaList, StopStringCriteria
from transformers.generation.streamers import BaseStreamer

from accelerate_awq.engine.sequence import FOREVER, Sequence
from accelerate_awq.engine.session import Session

_STOCK_CRITERIA = (StopStringCriteria, MaxTimeCriteria)


def decode(
    session: Session,
    seqs: list[Sequence],
    input_ids: Tensor,
    criteria: StoppingCriteriaList,
    settings: GenerationConfig,
    streamer: BaseStreamer | None,
    returns_cache: bool,
) -> Tensor:
    """`input_ids` with the answers. As in transformers, a row that has ended gets padding, if there is an end token."""
    engine, columns, device = session.engine, list[list[int]](), input_ids.device
    pad = settings.eos_token_id if settings.pad_token_id is None else settings.pad_token_id
    pad_token_id = None if pad is None or not seqs[0].stop.eos_token_ids else int(torch.as_tensor(pad).flatten()[0])
    # The engine goes on while transformers' own criteria read the tokens on the host. The caller's are waited for.
    is_custom = any(type(criterion) not in _STOCK_CRITERIA for criterion in criteria)
    waits = is_custom or (bool(criteria) and returns_cache)
    input_ids = input_ids.cpu() if criteria and not is_custom else input_ids
    is_done = torch.zeros(len(seqs), dtype=torch.bool, device=input_ids.device) if criteria else None
    for seq in seqs:
        seq.target_len = seq.prompt_len + 1 if waits else FOREVER
    session.add(seqs)
    running = dict(enumerate(seqs))
    while running:
        step, column = len(columns), [pad_token_id or 0] * len(seqs)
        engine.complete(running.values(), step + 1)
        for row, seq in list(running.items()):
            if (index := seq.prompt_len + step) >= len(seq.token_ids):
                raise seq.error or RuntimeError
            column[row] = token = seq.token_ids[index]
            if token in seq.stop.eos_token_ids or index + 1 >= seq.max_len:
                del running[row]
        columns.append(column)
        if is_done is not None:
            input_ids = torch.cat((input_ids, input_ids.new_tensor(column)[:, None]), dim=1)
            is_done |= criteria(input_ids, None)
            for row in is_done.nonzero()[:, 0].tolist() if pad_token_id is not None or is_done.all() else ():
                running.pop(row, seqs[row]).target_len = 0
        if streamer is not None:
            streamer.put(torch.tensor(column, device="cpu"))
        for seq in running.values() if waits else ():
            seq.target_len += 1
    if streamer is not None:
        streamer.end()
    return input_ids.to(device) if criteria else torch.cat((input_ids, torch.tensor(columns, device=device).T), dim=1)
