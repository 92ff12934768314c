"""The routes of a server whose model has no head."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from fastapi import Depends, FastAPI, Request
from starlette.responses import JSONResponse, Response

from accelerate_awq.serving.embeddings.batcher import Batcher
from accelerate_awq.serving.embeddings.protocol import EmbeddingsRequest, response_body
from accelerate_awq.serving.embeddings.texts import Text, TextEncoder
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.http.access import Access
from accelerate_awq.serving.http.bodies import SMALL_BODY_BYTES, json_body
from accelerate_awq.serving.http.guards import add_guards
from accelerate_awq.serving.request import parse

_SMALL_VECTOR_BYTES = 1 << 20  # a short body can ask for vectors that take seconds to write


@dataclass(frozen=True)
class EmbeddingModel:
    name: str
    encoder: TextEncoder
    batcher: Batcher
    dimensions: int
    normalizes: bool

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise APIError(404, f"This server has only the model {self.name!r}.", "model", "model_not_found")

    def read(self, body: bytes) -> tuple[EmbeddingsRequest, list[Text]]:
        request = parse(EmbeddingsRequest, body)
        self.check_name(request.model)
        if (request.dimensions or 0) > self.dimensions:
            raise APIError(400, f"This model's vectors have {self.dimensions} dimensions. Ask for fewer.", "dimensions")
        return request, self.encoder.encode(request.inputs())


def create_embeddings_app(model: EmbeddingModel, access: Access, address: str) -> FastAPI:
    """For a server that listens on `address`."""

    async def check_key(request: Request) -> None:
        access.check_key(request.headers)

    app = FastAPI(openapi_url=None)
    guarded = [Depends(check_key)]
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "accelerate-awq"}
    card["max_model_len"] = model.encoder.context
    small, large = ThreadPoolExecutor(8), ThreadPoolExecutor(2)  # so that large requests hold up no small one

    @app.post("/v1/embeddings", dependencies=guarded)
    async def embeddings(request: Request) -> Response:
        body = await json_body(request, takes_images=False)
        pool = small if len(body) < SMALL_BODY_BYTES else large
        in_thread = asyncio.get_running_loop().run_in_executor
        with model.batcher.admitting():
            fields, texts = await in_thread(pool, model.read, body)
            vectors = await _unless_hung_up(model.batcher.embed(texts), request)
            num_tokens = sum(len(text.token_ids) for text in texts)
            pool = small if vectors.nbytes < _SMALL_VECTOR_BYTES else large
            content = await in_thread(pool, response_body, fields, model.name, vectors, num_tokens, model.normalizes)
        return Response(content, media_type="application/json")

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def one_model(name: str) -> Response:
        model.check_name(name)
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        if model.batcher.failure is not None:
            raise APIError(503, "The model has failed, and the server is stopping.")
        return JSONResponse({"status": "ok", "requests": model.batcher.load})

    add_guards(app, access, address, "/v1/embeddings")
    return app


async def _unless_hung_up(vectors: asyncio.Future[np.ndarray], request: Request) -> np.ndarray:
    """Once its body has been read, all that can come from a client is the end of its connection."""
    hung_up = asyncio.ensure_future(request.receive())
    hung_up.add_done_callback(lambda _: vectors.cancel())
    try:
        await asyncio.wait([vectors])
    finally:
        hung_up.cancel()
    if vectors.cancelled():
        raise APIError(499, "The client has closed the connection.")
    return vectors.result()
