"""`accelerate-awq serve`."""

import os
from typing import Annotated, Any

import typer

from accelerate_awq.api import load
from accelerate_awq.batching.offline import default_batch
from accelerate_awq.batching.runner import Runner, Unsupported, context_of
from accelerate_awq.batching.scheduler import Scheduler
from accelerate_awq.cli import options
from accelerate_awq.decoding.engine import Engine

_CPU_CACHE_TOKENS = 32768


def serve(
    model: options.ModelName,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other hosts connect.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(envvar="ACCELERATE_AWQ_API_KEY", help="What clients must send as their key.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model.", show_default="MODEL")] = None,
    max_batch: Annotated[
        int | None, typer.Option(min=1, help="Answers in one step.", show_default="32 on a CPU, otherwise 256")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Answers that may wait; more get a 429.")] = 256,
    cache_tokens: Annotated[
        int | None, typer.Option(min=16, help="The cache for all requests together.", show_default="by free memory")
    ] = None,
    tensor_parallel: Annotated[
        bool, typer.Option("--tensor-parallel", help="Split the model over torchrun's processes.")
    ] = False,
    quantize: options.QuantizeFlag = False,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    mode: options.ModeOption = "reduce-overhead",
    activations: options.ActivationsOption = None,
) -> None:
    """Answer OpenAI's chat and completions API, with continuous batching."""
    try:
        from accelerate_awq.serving import server
        from accelerate_awq.serving.admission import Served
    except ImportError as error:
        raise ImportError(f"Serving needs this package's `serve` extra ({error}): pip install '.[serve]'") from error
    if api_key is not None and not api_key.strip():
        raise ValueError("The API key is empty. Give one, or leave the option out to serve without.")
    if tensor_parallel and quantize:
        raise ValueError("--tensor-parallel splits a 4-bit checkpoint. Run `accelerate-awq quantize` first.")

    is_first = not tensor_parallel or os.environ.get("RANK", "0") == "0"
    listener = server.bind(host, port) if is_first else None
    loaded: Any
    if tensor_parallel:
        loaded = load(
            model, tensor_parallel=True, device_map=device, dtype=dtype.value, mode=mode, activations=activations
        )
    else:
        loaded = options.open_model(model, quantize, device, dtype, mode, activations)
    tokenizer, rows = options.need_tokenizer(model), max_batch or default_batch(loaded)
    wanted = rows * context_of(loaded)
    if loaded.device.type == "cpu":
        wanted = min(wanted, _CPU_CACHE_TOKENS)
    engine: Any = Engine.of(loaded)
    try:
        runner = Runner(engine, rows, cache_tokens or wanted, exactly=cache_tokens is not None)
    except Unsupported as error:
        raise ValueError(f"{model} cannot be served: {error}. Its `generate` still works.") from error
    if listener is None:
        server.follow(runner)
        return
    vocabulary = loaded.config.get_text_config(decoder=True).vocab_size
    served = Served(name or model, tokenizer, loaded.generation_config, vocabulary, runner.context)
    server.lead(listener, served, Scheduler(runner, rows), max_queue, api_key)
