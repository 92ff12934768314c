"""What the engine is told between two steps, and the plain data in which the first rank tells the others."""

import base64
from dataclasses import dataclass, field, replace

from safetensors.torch import load, save

from accelerate_awq.engine import Bias, OutputKind, Request, Sequence
from accelerate_awq.model_patches.images.prompt import Image, PromptImages
from accelerate_awq.serving.processing.request_processor import EngineRequest, RequestProcessor
from accelerate_awq.serving.request import Json
from accelerate_awq.serving.structured_output.grammar import Matcher


@dataclass
class Commands:
    additions: list[EngineRequest] = field(default_factory=list)
    aborts: list[int] = field(default_factory=list)  # ids of sequences
    pauses: list[tuple[list[int], bool]] = field(default_factory=list)  # a request's ids, and whether it now waits

    def extend(self, later: "Commands") -> None:
        self.additions += later.additions
        self.aborts += later.aborts
        self.pauses += later.pauses

    def as_data(self) -> Json:
        return {"additions": list(map(_as_data, self.additions)), "aborts": self.aborts, "pauses": self.pauses}

    @staticmethod
    def of(data: Json, processor: RequestProcessor) -> "Commands":
        return Commands([_from_data(each, processor) for each in data["additions"]], data["aborts"], data["pauses"])


def _as_data(request: EngineRequest) -> Json:
    """Processors and criteria are objects, which each rank makes for itself from the settings."""
    grammar = request.seqs[0].request.grammar
    seqs = [
        {
            "id": seq.id,
            "prompt": seq.token_ids.tolist(),
            "sampling": {name: value for name, value in vars(seq.request.sampling).items() if name != "processors"},
            "max_new_tokens": seq.request.stop.max_new_tokens,
            "eos_token_ids": sorted(seq.request.stop.eos_token_ids),
            "seed": seq.request.seed,
            "cache_scope": seq.request.cache_scope,
            "prediction": seq.request.prediction,
            "output": seq.request.output.name,
        }
        for seq in request.seqs
    ]
    source = grammar.source if isinstance(grammar, Matcher) else None
    images = _images_as_data(request.seqs[0].request.images)
    return {"model": request.model, "settings": request.settings, "grammar": source, "seqs": seqs, "images": images}


def _from_data(data: Json, processor: RequestProcessor) -> EngineRequest:
    matcher = None if data["grammar"] is None else Matcher(data["grammar"], processor.grammars)
    images = _images_from_data(data["images"], data["seqs"][0]["prompt"], processor)
    seqs = []
    for own in data["seqs"]:
        sampling, stop = processor.config_rules(own["prompt"], own["max_new_tokens"], data["settings"])
        biases = tuple(Bias(*bias) for bias in own["sampling"]["biases"])
        request = Request(
            sampling=replace(sampling, **own["sampling"] | {"biases": biases}),
            stop=replace(stop, eos_token_ids=frozenset(own["eos_token_ids"])),
            seed=own["seed"],
            grammar=None if matcher is None else matcher.copy(),
            output=OutputKind[own["output"]],
            prediction=tuple(own["prediction"]),
            cache_scope=own["cache_scope"],
        )
        seq = Sequence(own["prompt"], request.with_images(images))
        seq.id = own["id"]
        seqs.append(seq)
    return EngineRequest(data["model"], seqs, data["settings"])


def _images_as_data(images: PromptImages | None) -> Json | None:
    if images is None:
        return None
    files = []
    for image in images.images:
        content = save({name: tensor.contiguous() for name, tensor in image.tensors.items()})
        files.append((base64.b64encode(content).decode(), image.num_tokens))
    return {"files": files, "has_token_types": images.has_token_types}


def _images_from_data(data: Json | None, prompt: list[int], processor: RequestProcessor) -> PromptImages | None:
    if data is None:
        return None
    assert processor.images is not None
    images = [Image.of(load(base64.b64decode(file)), num_tokens) for file, num_tokens in data["files"]]
    return processor.images.place(prompt, images, data["has_token_types"])
