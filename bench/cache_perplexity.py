"""What a rounded KV cache costs: a model's perplexity through the engine, against that with an unrounded cache."""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer, PreTrainedModel

from accelerate_awq import accelerate_awq, load
from accelerate_awq.engine import OutputKind, Request, Sequence, StopRules


def losses(model: PreTrainedModel, windows: list[list[int]]) -> list[float]:
    """Of each token after a window's first. A prompt's tokens attend to the cache as those of an answer do."""
    request = Request(stop=StopRules(1), output=OutputKind.PROMPT_LOGPROBS)
    seqs = [Sequence(window, request) for window in windows]
    with model.generate.engines.session() as session:
        for seq in seqs:
            session.engine.add([seq])
            session.engine.complete([seq])
    return [-token.logprob for seq in seqs for token in seq.prompt_logprobs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint with a tokenizer")
    parser.add_argument("--text", type=Path, help="by default the language reference that comes with Python")
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--length", type=int, default=2048, help="of a window, in tokens")
    args = parser.parse_args()

    text = args.text.read_text() if args.text else "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids.unfold(0, args.length, max(len(ids) // args.windows, args.length))[: args.windows].tolist()
    model = load(args.model)
    unrounded = losses(model, windows)
    print(f"{'unrounded':<12}{math.exp(statistics.fmean(unrounded)):8.4f} on {len(unrounded)} tokens", flush=True)
    for kv_cache_dtype in ("int8", "int4"):
        rounded = losses(accelerate_awq(model, kv_cache_dtype=kv_cache_dtype), windows)
        rises = [after - before for after, before in zip(rounded, unrounded, strict=True)]
        rise, error = math.expm1(statistics.fmean(rises)), statistics.stdev(rises) / len(rises) ** 0.5
        perplexity = math.exp(statistics.fmean(rounded))
        print(f"{kv_cache_dtype:<12}{perplexity:8.4f} {rise:+.2%}, with a standard error of {error:.2%}", flush=True)


if __name__ == "__main__":
    main()
