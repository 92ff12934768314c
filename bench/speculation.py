"""What speculation gains on a trained model, for each kind of task. It is on and off in turn, for every prompt.

A ratio is the median over the prompts of a kind, with their range. An answer that has fallen into a loop is left out.
"""

import argparse
import contextlib
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from urllib.request import Request, urlopen

import torch
from race_servers import start
from tasks import TASKS
from transformers import AutoTokenizer

from accelerate_awq import accelerate_awq, load
from accelerate_awq.benchmark.measuring import Clock
from accelerate_awq.custom_ops.runtime.chips import processor_name

Contender = Callable[[list[int]], tuple[list[int], float]]  # from a prompt to its answer, and tokens/s after the first
LABELS = {"on": "accelerate_awq", "off": "accelerate_awq, speculate=False", "llama.cpp": "llama.cpp Q4_0"}


def loops(answer: list[int]) -> bool:
    ending = answer[-64:]
    return len(ending) == 64 and any(answer[-64 - period : -period] == ending for period in range(1, 65))


def llama_server(stack: contextlib.ExitStack, program: str, gguf: str, options: str, settings: dict) -> Contender:
    url = start(stack, program, "-m", gguf, "-t", torch.get_num_threads(), "-np", 1, "-c", 1024, *options.split()).url

    def answer(prompt: list[int]) -> tuple[list[int], float]:
        body = json.dumps({"prompt": prompt, "return_tokens": True, **settings}).encode()
        request = Request(f"{url.removesuffix('/v1')}/completion", body, {"Content-Type": "application/json"})
        with urlopen(request) as response:
            found = json.load(response)
        if "-md" in options.split() and len(found["tokens"]) > 32 and not found["timings"].get("draft_n"):
            raise SystemExit("llama.cpp made no drafts. Check its options.")
        return found["tokens"], found["timings"]["predicted_per_second"]

    return answer


def llama_options(args: argparse.Namespace) -> dict[str, str]:
    if not args.llama_server:
        return {}
    if not args.llama_draft:
        return {"llama.cpp": "", "llama.cpp, n-grams": args.llama_drafts}
    common = f"--spec-type draft-simple -md {args.llama_draft} {args.llama_draft_options}"
    by_depth = {f"llama.cpp, draft {depth}": f"{common} --spec-draft-n-max {depth}" for depth in args.llama_depths}
    return {"llama.cpp": "", **by_depth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a 4-bit checkpoint with a chat template")
    parser.add_argument("--draft", help="a draft model, which is raced against the text's own drafts too")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--kinds", nargs="+", choices=TASKS, default=list(TASKS), help="of task")
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--llama-server", nargs=2, metavar=("PROGRAM", "GGUF"), help="with its drafts off and on")
    parser.add_argument("--llama-drafts", default="--spec-type ngram-simple", help="its options for them")
    parser.add_argument("--llama-draft", metavar="GGUF", help="its draft model, which takes the n-grams' place")
    parser.add_argument("--llama-depths", type=int, nargs="+", default=[4], help="its most draft tokens: a server each")
    parser.add_argument("--llama-draft-options", default="--spec-draft-p-min 0.4", help="its further options for them")
    parser.add_argument("--json", type=Path, metavar="FILE", help="the medians, for the chart of race.py")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a chart of the medians")
    args, medians = parser.parse_args(), {}
    model, tokenizer = load(args.model), AutoTokenizer.from_pretrained(args.model)

    draft = args.draft and load(args.draft, dtype=model.dtype)
    sampling = {"do_sample": False}
    if args.temperature:
        sampling = {"do_sample": True, "temperature": args.temperature, "top_k": 50, "top_p": 1.0}

    def ours(**settings: object) -> Contender:
        def answer(prompt: list[int]) -> tuple[list[int], float]:
            accelerate_awq(model, **settings)
            torch.manual_seed(0)
            ids, clock = torch.tensor([prompt], device=model.device), Clock()
            options = {"attention_mask": torch.ones_like(ids), "streamer": clock, **sampling}
            tokens = model.generate(ids, max_new_tokens=args.tokens, **options)[0, len(prompt) :].tolist()
            return tokens, (len(tokens) - 1) / (clock.times[-1] - clock.times[1])

        return answer

    with contextlib.ExitStack() as stack:
        field = {"on": ours(draft=draft), "off": ours(speculate=False)}
        if draft:
            field["text alone"] = ours()
        settings = {"n_predict": args.tokens, "temperature": args.temperature, "top_k": 50, "top_p": 1, "min_p": 0}
        for name, options in llama_options(args).items():
            field[name] = llama_server(stack, *args.llama_server, options, settings | {"seed": 0})
        for contender in field.values():
            contender(tokenizer.encode("One, two, one, two, one, two. The capital of France is"))
        title = f"{Path(args.model).name} on {processor_name()}, {torch.get_num_threads()} threads"
        print(title)
        for kind in args.kinds:
            chats = ([{"role": "user", "content": text}] for text in TASKS[kind])
            prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
            runs = [{name: run(prompt) for name, run in field.items()} for prompt in prompts * args.rounds]
            if model.device.type == "cpu" and any(run["on"][0] != run["off"][0] for run in runs):
                raise SystemExit("Speculation changed an answer.")
            kept = [run for run in runs if not loops(run["on"][0])]
            for name in field:
                ratios = sorted(run["on"][1] / run[name][1] for run in kept)
                medians.setdefault(name, {})[kind] = statistics.median(run[name][1] for run in kept)
                line = f"{kind:<14}{name:<20}{medians[name][kind]:7.1f} tokens/s"
                ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                print(line, f"  {len(runs) - len(kept)} loops" if name == "on" else f"  {ratio}", flush=True)
    labelled = {LABELS.get(name, name): by_kind for name, by_kind in medians.items() if name != "text alone"}
    if args.json:
        args.json.write_text(json.dumps(labelled, indent=1))
    if args.plot:
        from accelerate_awq.benchmark.chart import draw

        heading = "by task" if args.draft is None else f"with {Path(args.draft).name} as its draft"
        draw(title, {heading: labelled}, args.plot)


if __name__ == "__main__":
    main()
