"""From a checkpoint of sentence-transformers to a running server."""

import os
import socket
from typing import Any, cast

from transformers import MODEL_MAPPING, PreTrainedModel, PreTrainedTokenizerBase

from accelerate_awq.custom_ops.runtime.notices import long_step
from accelerate_awq.model_patches.loading.sentence_config import SentenceConfig
from accelerate_awq.model_patches.loading.settings import read_config
from accelerate_awq.serving.embeddings.batcher import Batcher
from accelerate_awq.serving.embeddings.pooling import Pooler
from accelerate_awq.serving.embeddings.texts import Text, TextEncoder
from accelerate_awq.serving.http import server
from accelerate_awq.serving.http.embeddings_app import EmbeddingModel, create_embeddings_app
from accelerate_awq.serving.startup import ServerConfig

_USUAL_CONTEXT = 8192  # unless more is asked for: a padded batch's mask grows with its square
_WARM_UP_TOKENS = 24


def headless_options(name: str, revision: str | None, trust_remote_code: bool) -> dict[str, Any]:
    """For `load`. Many such checkpoints still name the language model that they were made from."""
    config = read_config(os.path.expanduser(name), {"revision": revision}, trust_remote_code or None)
    base = cast(Any, MODEL_MAPPING).get(type(config), None)
    if not isinstance(base, type) or config.architectures == [base.__name__]:
        return {}
    config.architectures = [base.__name__]
    return {"config": config}


def run(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    sentences: SentenceConfig,
    config: ServerConfig,
    listener: socket.socket,
) -> None:
    """Serve until a signal comes."""
    if model.base_model is not model:
        raise ValueError(f"{config.name} loads only with a head, as {type(model).__name__}, so it gives no embeddings.")
    context = _context(model, tokenizer, sentences, config.max_model_len)
    encoder = TextEncoder(tokenizer, sentences, model.config.get_text_config().vocab_size, context)
    pooler = Pooler(sentences, model.device)
    batcher = Batcher(model, pooler, room=1 + config.max_queue)
    with long_step("Warming up"):
        text = Text([0] * min(_WARM_UP_TOKENS, context))
        batcher.vectors_of([text] * 3)
        dimensions = batcher.vectors_of([text]).shape[1]  # one row is a graph of its own
    served = EmbeddingModel(config.name, encoder, batcher, dimensions, pooler.normalizes)
    app = create_embeddings_app(served, config.access, listener.getsockname()[0])
    abilities = f"a context of {context} tokens and embeddings of {dimensions} dimensions"
    server.listen(listener, app, batcher, config.access, config.name, abilities)


def _context(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sentences: SentenceConfig, wanted: int | None
) -> int:
    """At most the length at which sentence-transformers would cut a text off."""
    own = sentences.transformer.get("max_seq_length") or tokenizer.model_max_length
    longest: int = min(own, getattr(model.config.get_text_config(), "max_position_embeddings", None) or own)
    if wanted is not None and wanted > longest:
        raise ValueError(f"--max-model-len is {wanted}, but the model's context is {longest}. Lower it.")
    return wanted or min(longest, _USUAL_CONTEXT)
