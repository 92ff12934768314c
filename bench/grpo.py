"""The time that `generate` takes within steps of TRL's GRPOTrainer with LoRA: ours in 4 bits, and stock float32."""

import argparse
import statistics
import tempfile
import time
from typing import Any

import datasets
import peft
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback

from accelerate_awq import accelerate_awq, explain, quantize

PROMPTS = [f"Write a sentence about {topic}." for topic in ("rivers", "bread", "chess", "bees")]


def reward(completions: list[str], **_: object) -> list[float]:
    return [float(len(text)) for text in completions]


def timed_trainer(model: Any, args: argparse.Namespace, folder: str, seconds: list[float]) -> Any:
    """Each `train` is one step, whose answers all have the same length. Most CPUs would only emulate bfloat16."""
    settings = trl.GRPOConfig(
        folder,
        max_steps=1,
        per_device_train_batch_size=args.generations,
        num_generations=args.generations,
        max_completion_length=args.tokens,
        generation_kwargs={"min_new_tokens": args.tokens},
        bf16=False,
        use_cpu=not torch.accelerator.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS})
    adapter = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    trainer = trl.GRPOTrainer(model, reward, settings, rows, processing_class=tokenizer, peft_config=adapter)
    trainer.remove_callback(PrinterCallback)
    generate = trainer.model.generate

    def timed(*inputs: Any, **options: Any) -> Any:
        start = time.perf_counter()
        output = generate(*inputs, **options)
        seconds.append(time.perf_counter() - start)
        return output

    trainer.model.generate = timed
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="an unquantised one")
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = accelerate_awq(quantize(AutoModelForCausalLM.from_pretrained(args.model), method="rtn"))
    ours: list[float] = []
    theirs: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        trainers = [timed_trainer(model, args, folder, ours), timed_trainer(stock, args, folder, theirs)]
        for turn in range(1 + args.rounds):
            for trainer in reversed(trainers) if turn % 2 else trainers:
                trainer.train()
    ratios = sorted(a / b for a, b in zip(ours[1:], theirs[1:], strict=True))
    print(
        f"{args.generations} answers of {args.tokens} tokens: {statistics.median(ours[1:]):.2f} s against "
        f"{statistics.median(theirs[1:]):.2f} s: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )
    print(f"The first step, which compiles: {ours[0]:.1f} s")
    print(next(line for line in explain(model).splitlines() if line.startswith("last request")))


if __name__ == "__main__":
    main()
