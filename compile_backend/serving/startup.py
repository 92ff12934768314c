"""From a loaded model to a running server."""

import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from accelerate_awq.engine import Engine, EnginePool, Unsupported
from accelerate_awq.generation.config import ConfigReader
from accelerate_awq.generation.image_prompts import ImagePrompts
from accelerate_awq.model_patches.adapters import BASE
from accelerate_awq.serving.adapters import load_adapters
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
    adapters = load_adapters(model, config.adapters)
    pool: EnginePool = cast(Any, model).generate.engines
    with pool.session() as session:
        try:
            reader.check()
            engine = session.engine
            if adapters and session.adapters is None:
                raise Unsupported(f"its adapters cannot share a batch, because {session.traced_adapters_reason}")
            engine.load_adapters(adapters.values())
            context = engine.warm_up_for_serving(config.max_model_len)
        except Unsupported as error:
            raise ValueError(f"{config.name} cannot be served: {error}. Its `generate` still works.") from error
        models = {config.name: BASE if adapters else None, **adapters}
        processor = RequestProcessor(list(models), tokenizer, reader, engine.vocab_size, context)
        if config.load_image_prompts is not None:
            _open_images(processor, config.load_image_prompts, engine)
        worker = Worker(engine, processor, models)
        if listener is None:
            server.follow(worker)
        else:
            server.lead(listener, processor, worker, config.max_queue, config.access)


def _open_images(processor: RequestProcessor, load: Callable[[], ImagePrompts], engine: Engine) -> None:
    """If that fails, text is still served."""
    try:
        reader = ImageReader(load(), engine)
        reader.warm_up(engine)
    except Unsupported as error:
        processor.no_images_reason = f"The compiled step does not take this model's: {error}."
        print(f"Warning: images will be refused. {processor.no_images_reason}", file=sys.stderr)
    except Exception as error:  # a processor may be the checkpoint's own code, and raise anything
        processor.no_images_reason = "The model's processor or template is at fault, and the server's log says how."
        print(f"Warning: images will be refused. {error}", file=sys.stderr)
    else:
        processor.images = reader
