"""Who holds which page of the pool. A full page stays findable by its text until its memory is needed."""

import hashlib
from collections import Counter, OrderedDict

from accelerate_awq.batching.job import Job

PAGE = 16  # tokens


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        # Page 0 stays zero, for attention that reads hidden slots. The front of the queue is given out first.
        self._free = OrderedDict.fromkeys(range(1, count + 1))
        self._holders: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def admit(self, job: Job, spare: int) -> bool:
        """Give `job` pages for all its tokens, the cached ones where they exist, if that leaves `spare` free."""
        shared = []
        for index in range((len(job.tokens) - 1) // PAGE):  # the last token must be run, to give logits
            if (page := self._by_key.get(_key(job, index))) is None:
                break
            shared.append(page)
        if _needed(job) - sum(page not in self._free for page in shared) + spare > self.free:
            return False
        for page in shared:
            self._free.pop(page, None)
            self._holders[page] += 1
        job.pages, job.cached = shared, len(shared) * PAGE
        return self.grow(job)

    def grow(self, job: Job) -> bool:
        while len(job.pages) < _needed(job):
            if not self._free:
                return False
            page, _ = self._free.popitem(last=False)
            if page in self._key_of:
                del self._by_key[self._key_of.pop(page)]
            self._holders[page] = 1
            job.pages.append(page)
        return True

    def advance(self, job: Job, cached: int) -> None:
        """Note that the pages now hold `cached` tokens of `job`."""
        for index in range(job.cached // PAGE, cached // PAGE):
            if self._by_key.setdefault(key := _key(job, index), job.pages[index]) == job.pages[index]:
                self._key_of[job.pages[index]] = key
        job.cached = cached

    def release(self, job: Job) -> None:
        for page in reversed(job.pages):  # so that a text's start, which others are likeliest to share, lasts longest
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._key_of)
        job.pages, job.cached = [], 0


def _needed(job: Job) -> int:
    return -(-len(job.tokens) // PAGE)


def _key(job: Job, index: int) -> bytes:
    """Stands for all the tokens up to the end of this page."""
    while (known := len(job.keys)) <= index:
        tokens = job.tokens[known * PAGE : (known + 1) * PAGE].tobytes()
        job.keys.append(hashlib.sha256(b"".join(job.keys[-1:]) + tokens).digest())
    return job.keys[index]
