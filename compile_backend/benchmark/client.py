"""Clients that each keep one streamed chat request open at an OpenAI-compatible server, and what they measured."""

import json
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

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
        self._url = urlsplit(url if "://" in url else f"http://{url}")
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise ValueError(f"{url} is no server's address. Give one such as http://127.0.0.1:8000.")
        self._prefix = self._url.path.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._extra = ({"ignore_eos": True} if ignore_eos else {}) | (fields or {})
        try:
            self.model = model or json.load(self._open("/models", None))["data"][0]["id"]
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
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
            with self._open("/chat/completions", body | self._extra) as response:
                for line in response:
                    if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                        continue
                    if "error" in (chunk := json.loads(line[5:])):
                        return str(chunk["error"])[:300]
                    counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
                    for choice in chunk.get("choices") or ():
                        is_whole |= bool(choice.get("finish_reason"))
                        if any(map((choice.get("delta") or {}).get, ("content", "reasoning_content", "reasoning"))):
                            first, chunks = first or time.perf_counter(), chunks + 1
        except (OSError, HTTPException, ValueError) as error:
            return str(error)
        end = time.perf_counter()
        if not is_whole:
            return "the stream broke off"
        return Timing((first or end) - start, end - start, counted or chunks, prompt.new_tokens)

    def _open(self, route: str, body: dict[str, Any] | None) -> HTTPResponse:
        kind = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        connection = kind(str(self._url.hostname), self._url.port, timeout=_TIMEOUT_SECONDS)
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        connection.request(method, self._prefix + route, content, self._headers | {"Connection": "close"})
        if (response := connection.getresponse()).status != 200:
            with response:
                raise HTTPException(f"status {response.status}, {response.read(300).decode(errors='replace')}")
        return response


def _spread(seconds: Sequence[float], percents: Sequence[int]) -> dict[str, float | None]:
    found = {f"p{percent}": 1000 * float(np.percentile(seconds, percent)) if seconds else None for percent in percents}
    return {"mean": 1000 * statistics.mean(seconds) if seconds else None} | found
