"""The time to a chat's first token through `pipeline`, in the turn that brings a long history and in the next."""

import argparse
import random
import statistics
import time

from tasks import TASKS
from transformers import AutoTokenizer, pipeline

from accelerate_awq import load
from accelerate_awq.benchmark.measuring import Clock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a 4-bit checkpoint with a chat template")
    parser.add_argument("--history", type=int, default=1500, help="in tokens")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chat = pipeline("text-generation", model=load(args.model), tokenizer=tokenizer)

    def turn(messages: list[dict], text: str) -> tuple[list[dict], float]:
        clock, start = Clock(), time.perf_counter()
        result = chat([*messages, {"role": "user", "content": text}], max_new_tokens=32, streamer=clock)
        return result[0]["generated_text"], clock.times[1] - start

    turn([], "Hello!")
    times = []
    for _ in range(args.rounds):
        texts = random.choices([text for kind in TASKS.values() for text in kind], k=args.history // 10)
        messages, first = turn([], tokenizer.decode(tokenizer.encode("\n".join(texts))[: args.history]))
        times.append((first, turn(messages, "Say that again, in one sentence.")[1]))
    first, second = map(statistics.median, zip(*times, strict=True))
    print(f"first turn {first:.2f} s, second {second:.2f} s: {statistics.median(b / a for a, b in times):.3f}")


if __name__ == "__main__":
    main()
