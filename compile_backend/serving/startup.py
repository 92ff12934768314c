"""From a loaded model to a running server."""

import socket
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine import Engine, EnginePool, Unsupported
from accelerate_awq.generation.config import ConfigReader
from accelerate_awq.generation.image_prompts import ImagePrompts
from accelerate_awq.serving.adapters import with_adapter
from accelerate_awq.serving.http import server
from accelerate_awq.serving.http.access import Access
from accelerate_awq.serving.processing.image_reader import ImageReader
from accelerate_awq.serving.processing.request_processor import RequestProcessor
from accelerate_awq.serving.worker import Worker


@dataclass(frozen=True)
class ServerConfig:
    name: str  # by which clients ask for the model
    access: Access
    max_queue: int
    max_model_len: int | None = None
    adapters: dict[str, str] = field(default_factory=dict)  # paths by name
    load_image_prompts: Callable[[], ImagePrompts] | None = None  # for a model that takes images


def run(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: ServerConfig, listener: socket.socket | None
) -> None:
    """Serve until a signal comes. Under tensor parallel, only the first rank has a `listener`."""
    reader = ConfigReader(model, tokenizer=tokenizer, num_beams=1)
    with ExitStack() as stack:
        try:
            reader.check()
            engines = _open_engines(model, config, stack)
            contexts = [
                engine.warm_up_for_serving(config.max_model_len, memory_share=1 / (len(engines) - index))
                for index, engine in enumerate(engines.values())
            ]
        except Unsupported as error:
            raise ValueError(f"{config.name} cannot be served: {error}. Its `generate` still works.") from error
        processor = RequestProcessor(list(engines), tokenizer, reader, engines[config.name].vocab_size, min(contexts))
        if config.load_image_prompts is not None:
            _open_images(processor, config.load_image_prompts, engines.values())
        worker = Worker(engines, processor)
        if listener is None:
            server.follow(worker)
        else:
            server.lead(listener, processor, worker, config.max_queue, config.access)


def _open_images(processor: RequestProcessor, load: Callable[[], ImagePrompts], engines: Collection[Engine]) -> None:
    """If that fails, text is still served."""
    try:
        reader = ImageReader(load(), next(iter(engines)))
        for engine in engines:
            reader.warm_up(engine)
    except Unsupported as error:
        processor.no_images_reason = f"The compiled step does not take this model's: {error}."
        print(f"Warning: images will be refused. {processor.no_images_reason}", file=sys.stderr)
    except (ImportError, ValueError) as error:
        processor.no_images_reason = "The model's processor did not load, and the server's log says why."
        print(f"Warning: images will be refused. {error}", file=sys.stderr)
    else:
        processor.images = reader


def _open_engines(model: Any, config: ServerConfig, stack: ExitStack) -> dict[str, Engine]:
    """One for the model and one for each adapter, with equal parts of the cache."""
    base: EnginePool = model.generate.engines
    if base.config.cache_tokens is not None:
        own_tokens = max(ceil_div(base.config.cache_tokens, 1 + len(config.adapters)), 16)
        base.config = replace(base.config, cache_tokens=own_tokens)
    sessions = {config.name: stack.enter_context(base.session())}  # which packs the weights for good
    for name, path in config.adapters.items():
        pool: EnginePool = with_adapter(model, path).generate.engines
        pool.screens = base.screens  # one copy of the head
        sessions[name] = stack.enter_context(pool.session())
    return {name: session.engine for name, session in sessions.items()}
