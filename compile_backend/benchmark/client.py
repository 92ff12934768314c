"""Clients that each keep one streamed chat request open at an OpenAI-compatible server, and what they measured."""

import json
import ssl
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np

from accelerate_awq.benchmark.workloads import Prompt

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Timing:
    first_token: float
    latency: float
    tokens: int
    tokens_asked: int


class Client:
    def __init__(
        self, url: str, api_key: str | None, model: str | None, ignore_eos: bool, fields: dict[str, Any] | None = None
    ) -> None:
        """`fields` are added to each request."""
        self.url = url
        self._extra = ({"ignore_eos": True} if ignore_eos else {}) | (fields or {})
        self._http = httpx.Client(
            base_url=_base_url(url),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=_TIMEOUT_SECONDS,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=ssl.create_default_context(),
            trust_env=False,  # a proxy would be measured too
        )
        try:
            self.model = model or _checked(self._http.get("models")).json()["data"][0]["id"]
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{url} names no model ({error}). Check that the server runs, or give --model.") from error

    def measure(self, prompts: Sequence[Prompt], concurrency: int) -> dict[str, Any]:
        pool, start = ThreadPoolExecutor(concurrency), time.perf_counter()
        try:
            outcomes = list(pool.map(self._ask, prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        seconds = time.perf_counter() - start
        errors = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
        if not (timings := [outcome for outcome in outcomes if isinstance(outcome, Timing)]):
            raise ValueError(f"Every request failed: {errors.most_common(1)[0][0]}")
        gaps = [(each.latency - each.first_token) / (each.tokens - 1) for each in timings if each.tokens > 1]
        return {
            "concurrency": concurrency,
            "requests": len(timings),
            "errors": dict(errors),
            "tokens": sum(each.tokens for each in timings),
            "tokens_asked": sum(each.tokens_asked for each in timings),
            "tokens_per_s": sum(each.tokens for each in timings) / seconds,
            "requests_per_s": len(timings) / seconds,
            "first_token_ms": _spread([each.first_token for each in timings], (99,)),
            "per_token_ms": _spread(gaps, (99,)),
            "latency_ms": _spread([each.latency for each in timings], (90, 95, 99)),
        }

    def _ask(self, prompt: Prompt) -> Timing | str:
        body = {"model": self.model, "messages": [{"role": "user", "content": prompt.text}], "temperature": 0}
        body |= {"max_tokens": prompt.new_tokens, "stream": True, "stream_options": {"include_usage": True}}
        start, first, chunks, counted, is_whole = time.perf_counter(), None, 0, None, False
        try:
            with self._http.stream("POST", "chat/completions", json=body | self._extra) as response:
                for line in _lines(_checked(response)):
                    if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                        continue
                    if "error" in (chunk := json.loads(line[5:])):
                        return str(chunk["error"])[:300]
                    counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
                    for choice in chunk.get("choices") or ():
                        is_whole |= bool(choice.get("finish_reason"))
                        if any(map((choice.get("delta") or {}).get, ("content", "reasoning_content", "reasoning"))):
                            first, chunks = first or time.perf_counter(), chunks + 1
        except (httpx.HTTPError, ValueError) as error:
            return str(error)
        end = time.perf_counter()
        if not is_whole:
            return "the stream broke off"
        return Timing((first or end) - start, end - start, counted or chunks, prompt.new_tokens)


def _base_url(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        given = httpx.URL(url if "://" in url else f"http://{url}")
        if given.scheme in ("http", "https") and given.host:
            return given.copy_with(path=given.path.rstrip("/").removesuffix("/v1") + "/v1/")
    raise ValueError(f"{url} is no server's address. Give one such as http://127.0.0.1:8000.")


def _checked(response: httpx.Response) -> httpx.Response:
    if response.status_code != 200:
        start = next(response.iter_bytes(300), b"")
        raise ValueError(f"status {response.status_code}, {start.decode(errors='replace')}")
    return response


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own would also end a line at U+2028, which JSON may hold."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
    yield rest


def _spread(seconds: Sequence[float], percents: Sequence[int]) -> dict[str, float | None]:
    found = {f"p{percent}": 1000 * float(np.percentile(seconds, percent)) if seconds else None for percent in percents}
    return {"mean": 1000 * statistics.mean(seconds) if seconds else None} | found
