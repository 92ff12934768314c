"""What has changed between two steps, and the plain data in which the first rank tells the others."""

from dataclasses import dataclass, field, replace

from accelerate_awq.engine.sequence import Bias, Sequence
from accelerate_awq.serving.processing.request_processor import EngineRequest, RequestProcessor
from accelerate_awq.serving.request import Json
from accelerate_awq.serving.structured_output.grammar import Matcher


@dataclass
class News:
    arrivals: list[EngineRequest] = field(default_factory=list)
    departures: list[int] = field(default_factory=list)  # ids of sequences
    pauses: list[tuple[list[int], bool]] = field(default_factory=list)  # a request's ids, and whether it now waits

    def extend(self, later: "News") -> None:
        self.arrivals += later.arrivals
        self.departures += later.departures
        self.pauses += later.pauses

    def as_data(self) -> Json:
        return {"arrivals": list(map(_as_data, self.arrivals)), "departures": self.departures, "pauses": self.pauses}

    @staticmethod
    def of(data: Json, served: RequestProcessor) -> "News":
        return News([_admitted(each, served) for each in data["arrivals"]], data["departures"], data["pauses"])


def _as_data(admitted: EngineRequest) -> Json:
    """Processors and criteria are objects, which each rank makes for itself from the settings."""
    grammar = admitted.seqs[0].grammar
    seqs = [
        {
            "id": seq.id,
            "prompt": seq.token_ids.tolist(),
            "sampling": {name: value for name, value in vars(seq.sampling).items() if name != "processors"},
            "max_new_tokens": seq.stop.max_new_tokens,
            "eos_token_ids": sorted(seq.stop.eos_token_ids),
            "seed": seq.seed,
            "cache_scope": seq.cache_scope,
            "prediction": seq.prediction,
            "prompt_logprobs": seq.prompt_logprobs,
        }
        for seq in admitted.seqs
    ]
    source = grammar.source if isinstance(grammar, Matcher) else None
    return {"model": admitted.model, "settings": admitted.settings, "grammar": source, "seqs": seqs}


def _admitted(data: Json, served: RequestProcessor) -> EngineRequest:
    first = None if data["grammar"] is None else Matcher(data["grammar"], served.grammars)
    seqs = []
    for own in data["seqs"]:
        sampling, stop = served.config_rules(own["prompt"], own["max_new_tokens"], data["settings"])
        biases = tuple(Bias(*bias) for bias in own["sampling"]["biases"])
        sampling = replace(sampling, **own["sampling"] | {"biases": biases})
        seq = Sequence(
            own["prompt"], sampling, replace(stop, eos_token_ids=frozenset(own["eos_token_ids"])), own["seed"]
        )
        seq.id = own["id"]
        seq.cache_scope = own["cache_scope"]
        seq.prediction = own["prediction"]
        seq.prompt_logprobs = own["prompt_logprobs"]
        seq.grammar = None if first is None else first.copy()
        seqs.append(seq)
    return EngineRequest(data["model"], seqs, data["settings"])
