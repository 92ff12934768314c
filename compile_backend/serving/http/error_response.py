"""An error, in the shape of the protocol that the request has used."""

from starlette.responses import JSONResponse

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.protocols import messages

_HEADERS = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}


def error_response(error: APIError, path: str) -> JSONResponse:
    body = messages.error_body(error) if path.startswith("/v1/messages") else {"error": error.error}
    return JSONResponse(body, error.status, _HEADERS.get(error.status))
