"""Prometheus metrics under vLLM's names, so that its dashboards and autoscalers work."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from accelerate_awq.serving.lane import Lane

_SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_LABEL = "model_name"


class Metrics:
    def __init__(self, lanes: dict[str, Lane]) -> None:
        self.registry = CollectorRegistry()
        running = self._gauge("num_requests_running", "Answers in the batch.")
        waiting = self._gauge("num_requests_waiting", "Answers that wait for a place in it.")
        used = self._gauge("kv_cache_usage_perc", "The share of the KV cache that running answers hold, from 0 to 1.")
        self.preemptions = self._counter("num_preemptions", "Answers that gave up their blocks.")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self.new_tokens = self._counter("generation_tokens", "Tokens of answers.")
        self.cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up among cached prefixes.")
        self.cache_hits = self._counter("prefix_cache_hits", "Prompt tokens found there.")
        self.finished = self._counter("request_success", "Answers that have ended.", "finished_reason")
        self.first_token = self._histogram("time_to_first_token_seconds", "From a request to a token.", _SECONDS)
        self.between_tokens = self._histogram("inter_token_latency_seconds", "From one token to the next.", _SECONDS)
        self.latency = self._histogram("e2e_request_latency_seconds", "From a request to its last token.", _SECONDS)
        self.prompt_lengths = self._histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self.answer_lengths = self._histogram("request_generation_tokens", "Tokens in an answer.", _TOKENS)
        for name, lane in lanes.items():
            running.labels(name).set_function(lane.num_running)
            waiting.labels(name).set_function(lane.num_waiting)
            used.labels(name).set_function(lane.cache_used)
            for counter in (self.preemptions, self.prompt_tokens, self.new_tokens, self.cache_queries, self.cache_hits):
                counter.labels(name)  # so that it shows as 0

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"vllm:{name}", meaning, [_LABEL], registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"vllm:{name}", meaning, [_LABEL, *labels], registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"vllm:{name}", meaning, [_LABEL], registry=self.registry, buckets=buckets)
