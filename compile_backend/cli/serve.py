"""`accelerate-awq serve`."""

import os
from typing import Annotated, Any

import typer

from accelerate_awq.api import load
from accelerate_awq.cli import options
from accelerate_awq.engine.probe import Unsupported
from accelerate_awq.generation.config import ConfigReader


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
    prefix_cache: options.PrefixCacheFlag = True,
) -> None:
    """Answer OpenAI's chat and completions API, with continuous batching."""
    try:
        from accelerate_awq.serving import server, worker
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
            model,
            tensor_parallel=True,
            device_map=device,
            dtype=dtype.value,
            mode=mode,
            activations=activations,
            prefix_cache=prefix_cache,
        )
    else:
        loaded = options.open_model(model, quantize, device, dtype, mode, activations, prefix_cache)
    tokenizer = options.need_tokenizer(model)
    reader = ConfigReader(loaded, tokenizer=tokenizer, num_beams=1)
    with loaded.generate.engines.session() as session:
        try:
            reader.check()
            context = worker.prepare(session, max_batch, cache_tokens)
        except Unsupported as error:
            raise ValueError(f"{model} cannot be served: {error}. Its `generate` still works.") from error
        if listener is None:
            server.follow(session)
        else:
            served = Served(name or model, tokenizer, reader, session.engine.runner.vocab_size, context)
            server.lead(listener, served, session, max_queue, api_key)
