"""The rows of an ordinary `generate`, in step with one another, so that the caller's code sees each token in time."""

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList
from transformers.generation.streamers import BaseStreamer

from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.session import Session


def decode(
    session: Session,
    seqs: list[Sequence],
    input_ids: Tensor,
    criteria: StoppingCriteriaList,
    settings: GenerationConfig,
    streamer: BaseStreamer | None,
) -> Tensor:
    """`input_ids` with the answers. As in transformers, a row that has ended gets padding, if there is an end token."""
    engine, columns, running = session.engine, list[list[int]](), list(seqs)
    is_done = torch.zeros(len(seqs), dtype=torch.bool, device=input_ids.device)
    pad = settings.eos_token_id if settings.pad_token_id is None else settings.pad_token_id
    pad_token_id = None if pad is None or not seqs[0].stop.eos_token_ids else int(torch.as_tensor(pad).flatten()[0])
    for seq in seqs:
        seq.target_len = len(seq.token_ids) + 1
    session.add(seqs)
    while running:
        engine.complete(running)
        for seq in running:
            if seq.error is not None:
                raise seq.error
        step = len(columns)
        answers = (seq.token_ids[seq.prompt_len + step : seq.prompt_len + step + 1] for seq in seqs)
        columns.append([answer[0] if answer else pad_token_id or 0 for answer in answers])
        if criteria:
            input_ids = torch.cat((input_ids, input_ids.new_tensor(columns[-1])[:, None]), dim=1)
            is_done |= criteria(input_ids, None)
            if pad_token_id is not None or is_done.all():
                running = [seq for seq, done in zip(seqs, is_done.tolist(), strict=True) if not done]
        if streamer is not None:
            streamer.put(torch.tensor(columns[-1], device="cpu"))
        running = [seq for seq in running if seq.finish_reason is None]
        for seq in running:
            seq.target_len += 1
    if streamer is not None:
        streamer.end()
    return input_ids if criteria else torch.cat((input_ids, torch.tensor(columns, device=input_ids.device).T), dim=1)
