"""What stands around the routes of any server."""

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.http.access import Access, HostCheck
from accelerate_awq.serving.http.bodies import BodyBudget
from accelerate_awq.serving.http.error_response import error_response
from accelerate_awq.serving.http.request_log import RequestLog


def add_guards(app: FastAPI, access: Access, address: str, routes: str, takes_images: bool = False) -> None:
    """A client that asks for an unknown route is told of `routes`."""

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = APIError(error.status_code, f"{error.detail}. POST to {routes}.")
        if not isinstance(error, APIError):
            error = APIError(500, "The server failed; its log says why.")
        return error_response(error, request.scope["path"])

    for kind in (APIError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(BodyBudget, takes_images=takes_images)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    app.add_middleware(HostCheck, access=access, address=address)
    app.add_middleware(RequestLog)
