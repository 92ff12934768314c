"""Start a server and send it the costliest requests, while one client polls /health and another reads a stream.

The model is tiny and random, with a real tokenizer, so that large answers come quickly and the host is the limit.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import torch
from race_servers import start
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.markup import chat_template

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def requests() -> dict[str, tuple[str, dict]]:
    def chat(text: str = "Hello", turns: int = 1, **fields: object) -> tuple[str, dict]:
        return CHAT, {"messages": [{"role": "user", "content": text}] * turns, "max_tokens": 32} | fields

    def under(schema: dict, **fields: object) -> tuple[str, dict]:
        return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **fields)

    deep: dict = {"type": "string"}
    for _ in range(62):
        deep = {"type": "array", "items": deep}
    wide = {"type": "object", "properties": {f"key{index}": {"type": "string"} for index in range(3600)}}
    arguments = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": f"f{i}", "parameters": arguments}} for i in range(128)]
    long = {"n": 128, "max_tokens": 760, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    return {
        "3.9 MB of text": chat("word " * 780_000),
        "3.9 MB of control tokens": chat("<|im_end|>" * 390_000),
        "3.9 MB in 2,048 turns": chat("word " * 370, 2048),
        "3.9 MB of token ids": (COMPLETE, {"prompt": [1] * 1_300_000}),
        "199,000 brackets": (COMPLETE, {"prompt": [[1]] * 199_000}),
        "a prompt that fills the context": chat("word " * 8000),
        "that prompt, scored": (COMPLETE, {"prompt": [5] * 8000, "echo": True, "logprobs": 20, "max_tokens": 0}),
        "128 choices, 2 million log-probabilities": chat(**long),
        "a schema of 120 KB": under(wide),
        "a schema of 63 levels": under(deep),
        "128 choices under a pattern": under({"type": "string", "pattern": "(\\w{1,9} |a.{3}b)" * 50}, n=128),
        "a schema that dictates 100 MB": under({"type": "string", "pattern": "^[ab](c{10000}){10000}$"}),
        "128 tools": chat(tools=tools, tool_choice="required"),
        "tokenising 130,000 tokens": ("/tokenize", {"prompt": "word " * 130_000}),
        "detokenising them": ("/detokenize", {"tokens": [500] * 130_000}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="the requests whose names have this in them")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    tokenizer.chat_template = chat_template()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, vocab_size=len(tokenizer), max_position_embeddings=8192)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for part in (tokenizer, AutoModelForCausalLM.from_config(config, dtype=torch.float16)):
            part.save_pretrained(folder)
        url = start(stack, sys.executable, "-m", "accelerate_awq", "serve", folder, "--quantize").url
        waits, is_over = {"health": [0.0], "stream": [0.0]}, threading.Event()

        def post(route: str, body: dict) -> Request:
            return Request(url + route, json.dumps(body).encode(), {"Content-Type": "application/json"})

        def poll() -> None:
            while not is_over.wait(0.02):
                begin = time.perf_counter()
                urlopen(f"{url}/health").close()
                waits["health"].append(time.perf_counter() - begin)

        def read() -> None:
            last = time.perf_counter()
            while not is_over.is_set():
                body = {"prompt": "Hello", "max_tokens": 200, "ignore_eos": True, "stream": True}
                with urlopen(post(COMPLETE, body)) as stream:
                    for _ in stream:
                        waits["stream"].append(-last + (last := time.perf_counter()))

        prepared = {name: post(*request) for name, request in requests().items() if args.only in name}
        for work in (poll, read):
            (thread := threading.Thread(target=work)).start()
            stack.callback(thread.join)
        stack.callback(is_over.set)
        print(f"{'':<42}status  seconds  slowest /health  longest pause")
        for name, request in prepared.items():
            begin = time.perf_counter()
            try:
                with urlopen(request) as response:
                    while response.read(1 << 20):
                        pass
                    status = response.status
            except HTTPError as error:
                status = error.code
            seconds = time.perf_counter() - begin
            time.sleep(0.5)
            health, stream = map(max, waits.values())
            print(f"{name:<42}{status:6}{seconds:9.2f}{health:17.2f}{stream:15.2f}", flush=True)
            waits.update(health=[0.0], stream=[0.0])


if __name__ == "__main__":
    main()
