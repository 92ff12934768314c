"""What the kernels' arithmetic costs: a rounded model's perplexity against that of its dequantised float32 twin."""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from accelerate_awq import accelerate_awq, quantize


def perplexity(model: PreTrainedModel, windows: torch.Tensor) -> float:
    with torch.no_grad():
        return float(torch.stack([model(window[None], labels=window[None]).loss for window in windows]).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default the language reference that comes with Python")
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens")
    args = parser.parse_args()

    text = args.text.read_text() if args.text else "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids.unfold(0, 512, max(len(ids) // args.windows, 512))[: args.windows]
    model = quantize(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float16), method="rtn")
    wide = torch.nn.Module.float(copy.deepcopy(model))  # transformers refuses to cast a quantised model
    twin = perplexity(copy.deepcopy(wide).dequantize(torch.float32), windows)
    print(f"{'dequantised float32 twin':<28}{twin:8.4f}")
    for label, candidate, activations in (("float32", wide, None), ("float16", model, None), ("int8", model, "int8")):
        found = perplexity(accelerate_awq(candidate, activations=activations), windows)
        print(f"{label:<28}{found:8.4f} {found / twin - 1:+.3%}")


if __name__ == "__main__":
    main()
