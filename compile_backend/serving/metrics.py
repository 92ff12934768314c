"""Prometheus metrics under vLLM's names, so that its dashboards and autoscalers work."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from accelerate_awq.engine import Engine

_SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_LABEL = "model_name"


class _EngineLoad(Collector):
    """Reads the engine's own statistics whenever the metrics are asked for."""

    def __init__(self, engine: Engine, name: str) -> None:
        self._engine = engine
        self._name = name

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"vllm:{name}", meaning, labels=[_LABEL])

        running = gauge("num_requests_running", "Answers in the batch.")
        waiting = gauge("num_requests_waiting", "Answers that wait for a place in it.")
        used = gauge("kv_cache_usage_perc", "The share of the KV cache that running answers hold, from 0 to 1.")
        preemptions = CounterMetricFamily("vllm:num_preemptions", "Answers that gave up their blocks.", labels=[_LABEL])
        by_proposer = [_LABEL, "proposer"]
        drafted = CounterMetricFamily("vllm:spec_decode_num_draft_tokens", "Draft tokens checked.", labels=by_proposer)
        accepted = CounterMetricFamily("vllm:spec_decode_num_accepted_tokens", "Those accepted.", labels=by_proposer)
        name = self._name
        stats = self._engine.stats()
        running.add_metric([name], stats.num_running)
        waiting.add_metric([name], stats.num_waiting)
        used.add_metric([name], stats.held_tokens / stats.cache_tokens)
        preemptions.add_metric([name], stats.num_preemptions)
        for proposer, counts in stats.acceptance.items():
            drafted.add_metric([name, proposer], counts.num_drafted)
            accepted.add_metric([name, proposer], counts.num_accepted)
        yield from (running, waiting, used, preemptions, drafted, accepted)


class Metrics:
    def __init__(self, engine: Engine, names: list[str]) -> None:
        """The batch and the cache are shared with the adapters, and count under the model's name, the first."""
        self.registry = CollectorRegistry()
        self.registry.register(_EngineLoad(engine, names[0]))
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
        for name in names:
            for counter in (self.prompt_tokens, self.new_tokens, self.cache_queries, self.cache_hits):
                counter.labels(name)  # so that it shows as 0

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"vllm:{name}", meaning, [_LABEL, *labels], registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"vllm:{name}", meaning, [_LABEL], registry=self.registry, buckets=buckets)
