"""The time to the first token of a question about a new picture, and of a second question about the same.

The first is also timed in stock transformers, on the same weights unquantised. Each time includes the processor.
"""

import argparse
import json
import random
import statistics
import time
from typing import Any

from PIL import Image, ImageDraw
from transformers import AutoProcessor

from accelerate_awq import load

_QUESTIONS = ("What shape is in this picture?", "What color is the background?")


def drawing(luck: random.Random) -> Image.Image:
    picture = Image.new("RGB", (512, 384), "white")
    ImageDraw.Draw(picture).ellipse((130, 70, 380, 320), tuple(luck.choices(range(256), k=3)))
    return picture


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a 4-bit checkpoint that takes images")
    parser.add_argument("--dtype", default="auto", help="ours")
    parser.add_argument("--stock-dtypes", default="auto,float32", help="auto is the checkpoint's")
    parser.add_argument("--image-settings", type=json.loads, default={}, help="JSON, for the image processor")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    luck = random.Random(0)
    processor = AutoProcessor.from_pretrained(args.model)
    ours = load(args.model, dtype=args.dtype)
    stock = {}
    for dtype in args.stock_dtypes.split(","):
        twin = load(args.model, dtype=dtype)
        del twin.generate, twin.generate_batch
        stock[str(twin.dtype).removeprefix("torch.")] = twin.dequantize()

    def seconds(model: Any, picture: Image.Image, question: str) -> float:
        before = time.perf_counter()
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=[text], images=[[picture]], return_tensors="pt", **args.image_settings)
        model.generate(**inputs.to(model.device), max_new_tokens=1, do_sample=False).tolist()
        return time.perf_counter() - before

    # On a CPU, stock transformers has nothing to warm up that would show beside its tower.
    for model in [ours] if ours.device.type == "cpu" else [ours, *stock.values()]:
        picture = drawing(luck)
        for question in _QUESTIONS:
            seconds(model, picture, question)
    times: dict[str, list[float]] = {name: [] for name in ("first", "second", *stock)}
    for _ in range(args.rounds):
        picture = drawing(luck)
        for name, question in zip(("first", "second"), _QUESTIONS, strict=True):
            times[name].append(seconds(ours, picture, question))
        for name, model in stock.items():
            times[name].append(seconds(model, picture, _QUESTIONS[0]))

    def ratios(above: str, below: str) -> str:
        return spread([x / y for x, y in zip(times[above], times[below], strict=True)])

    medians = {name: f"{statistics.median(own):.3f} s" for name, own in times.items()}
    print(f"first question    {medians['first']}")
    print(f"second question   {medians['second']}; of the first: {ratios('second', 'first')}")
    for name in stock:
        print(f"stock, {name:<11}{medians[name]}; of our first: {ratios(name, 'first')}")


if __name__ == "__main__":
    main()
