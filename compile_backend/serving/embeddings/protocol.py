"""OpenAI's request for embeddings, and its answer."""

import base64
import json
from collections.abc import Sequence
from typing import Annotated, Literal, cast

import numpy as np
from pydantic import Field

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.request import Body, Count, Items

MAX_INPUTS = 2048  # as at OpenAI
_MIN_NORM = 1e-12  # as in torch's `normalize`

_TokenIds = Items[Annotated[int, Field(strict=True)]]


class EmbeddingsRequest(Body):
    input: str | Items[str] | _TokenIds | Items[_TokenIds]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None

    def inputs(self) -> Sequence[str | list[int]]:
        given = self.input
        if isinstance(given, str):
            return [given]
        if given and isinstance(given[0], int):
            return [given]
        if not 0 < len(given) <= MAX_INPUTS:
            raise APIError(400, f"A request must have 1 to {MAX_INPUTS} inputs, and this has {len(given)}.", "input")
        return cast(Sequence[str | list[int]], given)


def response_body(
    request: EmbeddingsRequest, model: str, vectors: np.ndarray, num_tokens: int, normalizes: bool
) -> bytes:
    """Written row by row: `json.dumps` would keep all other threads waiting until it had finished."""
    if not np.isfinite(vectors).all():
        raise APIError(500, "The model's states are not finite. Start the server with --dtype bfloat16 or float32.")
    if request.dimensions is not None:
        vectors = vectors[:, : request.dimensions]
        if normalizes:
            vectors = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=_MIN_NORM)
    items = []
    for index, vector in enumerate(vectors.astype("<f4")):
        is_base64 = request.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()
        items.append(json.dumps({"object": "embedding", "index": index, "embedding": embedding}).encode())
    usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
    head = json.dumps({"object": "list", "model": model, "usage": usage}).removesuffix("}")
    return b"".join((head.encode(), b', "data": [', b", ".join(items), b"]}"))
