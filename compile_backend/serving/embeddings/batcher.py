"""The thread that runs the model. Requests take turns, text by text, and share its batches."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.runtime.streams import made_current
from accelerate_awq.serving.embeddings.pooling import Pooler
from accelerate_awq.serving.embeddings.texts import Text
from accelerate_awq.serving.errors import APIError

_CPU_BATCH_TOKENS = 512  # with their padding. More would gain nothing there, and keep other requests waiting
_ACCELERATOR_BATCH_TOKENS = 8192
_MIN_WIDTH = 2  # a width of 1 would be a graph of its own


@dataclass(eq=False)
class _Job:
    texts: list[Text]
    left: list[int]  # the numbers of the texts that have not run, with the shortest last
    done: asyncio.Future[np.ndarray]
    vectors: dict[int, np.ndarray] = field(default_factory=dict)


class Batcher:
    """All but `vectors_of` belongs to the event loop's thread."""

    def __init__(self, model: PreTrainedModel, pooler: Pooler, room: int) -> None:
        self.room = room  # for requests
        self.load = 0
        self.failure: Exception | None = None  # after which nothing more can be answered
        self._model = model
        self._pooler = pooler
        self._max_tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        self._jobs: deque[_Job] = deque()
        self._has_jobs = asyncio.Event()

    def vectors_of(self, texts: list[Text]) -> np.ndarray:
        """`[texts, features]`, from one pass. Padding goes on the right, where it shifts no position.

        Not a tensor: a thread that computed with one would keep an OpenMP team, beside which the model's is slow.
        """
        lengths = [len(text.token_ids) for text in texts]
        width = max(*lengths, _MIN_WIDTH)
        rows = [text.token_ids + [0] * (width - len(text.token_ids)) for text in texts]
        device = self._model.device
        with made_current(device), torch.no_grad():
            mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long().to(device)
            states = self._model(input_ids=torch.tensor(rows, device=device), attention_mask=mask, use_cache=False)[0]
            skipped = [0 if self._pooler.includes_prompt else text.num_prompt_tokens for text in texts]
            skipped = [min(count, length - 1) for count, length in zip(skipped, lengths, strict=True)]
            vectors = self._pooler([own[:length] for own, length in zip(states, lengths, strict=True)], skipped)
            return vectors.cpu().numpy()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with ThreadPoolExecutor(1, "accelerate_awq serve") as thread:
            task = asyncio.ensure_future(self._work(thread))
            try:
                yield
            finally:
                task.cancel()

    @contextlib.contextmanager
    def admitting(self) -> Iterator[None]:
        """Counts a request for as long as the block lasts."""
        if self.load >= self.room:
            raise APIError(429, "The queue is full. Try again in a moment.", code="rate_limit_exceeded")
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1

    def embed(self, texts: list[Text]) -> asyncio.Future[np.ndarray]:
        """Cancelling the result drops the texts that have not run."""
        by_length = sorted(range(len(texts)), key=lambda number: -len(texts[number].token_ids))
        job = _Job(texts, by_length, asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        self._has_jobs.set()
        return job.done

    async def _work(self, thread: ThreadPoolExecutor) -> None:
        while await self._has_jobs.wait():
            batch = self._next_batch()
            if batch:
                await self._run(batch, thread)
            else:
                self._has_jobs.clear()

    def _next_batch(self) -> list[tuple[_Job, int]]:
        batch: list[tuple[_Job, int]] = []
        width = 0
        while self._jobs:
            job = self._jobs[0]
            if job.done.done() or not job.left:
                self._jobs.popleft()
                continue
            width = max(width, len(job.texts[job.left[-1]].token_ids))
            if batch and width * (len(batch) + 1) > self._max_tokens:
                break
            batch.append((job, job.left.pop()))
            self._jobs.rotate(-1)
        return batch

    async def _run(self, batch: list[tuple[_Job, int]], thread: ThreadPoolExecutor) -> None:
        texts = [job.texts[number] for job, number in batch]
        try:
            vectors = await asyncio.get_running_loop().run_in_executor(thread, self.vectors_of, texts)
        except Exception as error:
            if isinstance(error, torch.AcceleratorError):
                self.failure = error
            for job, _ in batch:
                if not job.done.done():
                    job.done.set_exception(error)
            return
        for (job, number), vector in zip(batch, vectors, strict=True):
            job.vectors[number] = vector
            if len(job.vectors) == len(job.texts) and not job.done.done():
                job.done.set_result(np.stack([job.vectors[index] for index in range(len(job.texts))]))
