"""`accelerate-awq serve`."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from accelerate_awq.cli import images, options
from accelerate_awq.cli.model_options import ModelOptions, with_model_options

_KEY = "ACCELERATE_AWQ_API_KEY"


@with_model_options()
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
    image_settings: images.ImageSettingsOption = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Answers that may wait; more get a 429.")] = 256,
    tensor_parallel: Annotated[
        bool, typer.Option("--tensor-parallel", help="Split the model over the ranks of `launch` or torchrun.")
    ] = False,
    embeddings: Annotated[
        bool, typer.Option(help="Serve /v1/embeddings instead, if MODEL has a sentence-transformers config.")
    ] = True,
    *,
    loading: ModelOptions,
) -> None:
    """Answer OpenAI's chat, completions and responses API, with continuous batching."""
    try:
        from accelerate_awq.model_patches.images.prompt import placeholder_id
        from accelerate_awq.model_patches.loading.sentence_config import SentenceConfig
        from accelerate_awq.serving import adapters, embeddings_startup, startup
        from accelerate_awq.serving.http import access, server
    except ImportError as error:
        raise ImportError(f"Serving needs this package's `serve` extra ({error}): pip install '.[serve]'") from error
    keys = tuple(api_key or filter(None, [os.environ.get(_KEY)]))
    if not all(key.strip() for key in keys):
        raise ValueError("The API key is empty. Give one, or leave the option out to serve without.")
    if tensor_parallel and loading.quantize:
        raise ValueError("--tensor-parallel splits a 4-bit checkpoint. Run `accelerate-awq quantize` first.")
    if tensor_parallel and lora:
        raise ValueError("--tensor-parallel cannot split an adapter. Merge it before quantising, or run replicas.")
    origins = access.parse_origins(allowed_origins or [])
    hosts = access.parse_hosts(allowed_hosts or [])
    name = name or model
    config = startup.ServerConfig(
        name=name,
        access=access.Access(host, keys, origins, hosts, share_prefixes),
        max_queue=max_queue,
        max_model_len=max_model_len,
        adapters=adapters.parse_adapters(lora or [], name),
    )
    processing = images.parse_settings(image_settings)
    template = None if chat_template is None else _read_template(chat_template)
    sentences = SentenceConfig.find(model, loading.revision) if embeddings else None
    if sentences is not None:
        if tensor_parallel or lora or template:
            raise ValueError("A model for embeddings takes no --tensor-parallel, --lora or --chat-template.")
        with server.bind(host, port) as own_listener:
            headless = embeddings_startup.headless_options(model, loading.revision, loading.trust_remote_code)
            loaded = loading.load(model, must_generate=False, **headless)
            embeddings_startup.run(loaded, options.need_tokenizer(model, loading.hub), sentences, config, own_listener)
        return

    is_first = not tensor_parallel or os.environ.get("RANK", "0") == "0"
    with server.bind(host, port) if is_first else nullcontext() as listener:
        loaded = loading.load(model, tensor_parallel, must_generate=False)
        if not loaded.can_generate():
            problem = f"{model} is a {type(loaded).__name__}, which does not generate"
            cure = "For /v1/embeddings, give a folder that sentence-transformers has saved, with its modules.json."
            raise ValueError(f"{problem}, and no sentence-transformers config says how to pool its states. {cure}")
        tokenizer = options.need_tokenizer(model, loading.hub)
        tokenizer.chat_template = template or tokenizer.chat_template
        if placeholder_id(loaded) is not None:
            load_prompts = partial(images.image_prompts, model, loading.hub, processing, loaded, tokenizer, template)
            config = replace(config, load_image_prompts=load_prompts)
        startup.run(loaded, tokenizer, config, listener)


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
