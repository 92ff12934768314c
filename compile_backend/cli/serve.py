"""`accelerate-awq serve`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from accelerate_awq.cli import options

_KEY = "ACCELERATE_AWQ_API_KEY"


def serve(
    model: options.ModelName,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other hosts connect.")] = "127.0.0.1",
    api_key: Annotated[
        list[str] | None, typer.Option(help="A key that clients may send. May be repeated.", show_default=f"${_KEY}")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(metavar="ORIGINS", help="Web pages that may call the server, with commas, or *.")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Further names of this server, with commas, or *.")
    ] = None,
    share_prefixes: Annotated[
        bool, typer.Option("--share-prefixes", help="Let all clients use each other's cached prefixes.")
    ] = False,
    name: Annotated[str | None, typer.Option(help="What clients call the model.", show_default="MODEL")] = None,
    lora: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH", help="An adapter, as a further model. May be repeated.")
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="A file with a Jinja template.", show_default="the model's")
    ] = None,
    max_model_len: Annotated[
        int | None, typer.Option(min=2, help="The most tokens in a prompt and its answer.", show_default="the model's")
    ] = None,
    max_batch: Annotated[
        int | None, typer.Option(min=1, help="Answers in one step.", show_default="32 on a CPU, otherwise 256")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Answers that may wait; more get a 429.")] = 256,
    cache_tokens: Annotated[
        int | None, typer.Option(min=16, help="The cache for all requests together.", show_default="by free memory")
    ] = None,
    tensor_parallel: Annotated[
        bool, typer.Option("--tensor-parallel", help="Split the model over the ranks of `launch` or torchrun.")
    ] = False,
    quantize: options.QuantizeFlag = False,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    mode: options.ModeOption = "reduce-overhead",
    activations: options.ActivationsOption = None,
    prefix_cache: options.PrefixCacheFlag = True,
    speculate: options.SpeculateFlag = True,
    revision: options.RevisionOption = None,
    trust_remote_code: options.TrustRemoteCodeFlag = False,
) -> None:
    """Answer OpenAI's chat, completions and responses API, with continuous batching."""
    from accelerate_awq.api import load
    from accelerate_awq.engine.probe import Unsupported
    from accelerate_awq.generation.config import ConfigReader

    try:
        from accelerate_awq.serving import adapters, startup
        from accelerate_awq.serving.http import access, server
        from accelerate_awq.serving.processing.request_processor import RequestProcessor
        from accelerate_awq.serving.worker import Worker
    except ImportError as error:
        raise ImportError(f"Serving needs this package's `serve` extra ({error}): pip install '.[serve]'") from error
    keys = tuple(api_key or filter(None, [os.environ.get(_KEY)]))
    if not all(key.strip() for key in keys):
        raise ValueError("The API key is empty. Give one, or leave the option out to serve without.")
    if tensor_parallel and quantize:
        raise ValueError("--tensor-parallel splits a 4-bit checkpoint. Run `accelerate-awq quantize` first.")
    if tensor_parallel and lora:
        raise ValueError("--tensor-parallel cannot split an adapter. Merge it before quantising, or run replicas.")
    origins, hosts = access.parse_origins(allowed_origins or []), access.parse_hosts(allowed_hosts or [])
    rules = access.Access(host, keys, origins, hosts, share_prefixes)
    paths = adapters.parse_adapters(lora or [], name := name or model)
    template = None if chat_template is None else _read_template(chat_template)

    hub = options.hub(revision, trust_remote_code)
    is_first = not tensor_parallel or os.environ.get("RANK", "0") == "0"
    with ExitStack() as stack:
        listener = stack.enter_context(server.bind(host, port)) if is_first else None
        loaded: Any
        if tensor_parallel:
            settings: dict[str, Any] = {"device_map": device, "dtype": dtype.value, "mode": mode, **hub}
            settings |= {"activations": activations, "prefix_cache": prefix_cache, "speculate": speculate}
            loaded = load(model, tensor_parallel=True, **settings)
        else:
            loaded = options.open_model(model, quantize, device, dtype, mode, activations, prefix_cache, hub, speculate)
        tokenizer = options.need_tokenizer(model, hub)
        tokenizer.chat_template = template or tokenizer.chat_template
        reader = ConfigReader(loaded, tokenizer=tokenizer, num_beams=1)
        sessions = {name: stack.enter_context(loaded.generate.engines.session())}  # which packs the weights for good
        for own_name, path in paths.items():
            sessions[own_name] = stack.enter_context(adapters.with_adapter(loaded, path).generate.engines.session())
        try:
            reader.check()
            context = startup.prepare(list(sessions.values()), max_batch, cache_tokens, max_model_len)
        except Unsupported as error:
            raise ValueError(f"{model} cannot be served: {error}. Its `generate` still works.") from error
        served = RequestProcessor(list(sessions), tokenizer, reader, sessions[name].engine.runner.vocab_size, context)
        if listener is None:
            server.follow(Worker(sessions, served))
        else:
            server.lead(listener, served, Worker(sessions, served), max_queue, rules)


def _read_template(file: Path) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        text = file.expanduser().read_text(encoding="utf-8-sig")
        render_jinja_template([], chat_template=text)
    except (OSError, UnicodeError, TemplateSyntaxError) as error:
        raise ValueError(f"{file} does not read as a chat template ({error}). Give a Jinja file in UTF-8.") from error
    if "messages" not in text or text.lstrip().startswith('{"') or '"chat_template"' in text:
        raise ValueError(f"{file} is not a chat template. Give a file with only the Jinja text.")
    return text
