"""Who may call the server, and whose cached prefixes a request may use."""

import hashlib
import hmac
import json
import re
import socket
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.http.error_response import error_response
from accelerate_awq.serving.request import SamplingFields

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]*)?")


@dataclass(frozen=True)
class Access:
    host: str  # as the operator has named it
    api_keys: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    shares_prefixes: bool = False

    def check_key(self, headers: Headers) -> None:
        given = [key.encode("latin-1") for key in _keys(headers)]
        matches = [hmac.compare_digest(one, key.encode()) for one in given for key in self.api_keys]
        if matches and not any(matches):
            problem = "Send the server's API key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise APIError(401, problem, code="invalid_api_key")

    def cache_scope(self, headers: Headers, request: SamplingFields) -> str:
        if self.shares_prefixes:
            return ""
        owner = [*_keys(headers), request.user, request.safety_identifier, request.cache_salt]
        return hashlib.sha256(json.dumps(owner).encode()).hexdigest()

    def answers_to(self, header: str, address: str) -> bool:
        """Whether a `Host` header names this server, which listens on `address`.

        A web page can point its own name at any address, and so call a server that needs no key.
        """
        if "*" in self.allowed_hosts or (self.api_keys and not self.allowed_hosts):
            return True
        name, own = _host_name(header), ip_address(address)
        if name is None:
            return False
        if name in (*self.allowed_hosts, self.host.lower()):
            return True
        if name == "localhost":
            return own.is_loopback or own.is_unspecified
        try:
            named = ip_address(name)
        except ValueError:
            return not own.is_loopback and name == socket.gethostname().lower()
        return own.is_unspecified or named == own or (named.is_loopback and own.is_loopback)


class HostCheck:
    def __init__(self, app: ASGIApp, access: Access, address: str) -> None:
        self._app = app
        self._access = access
        self._address = address

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        header = Headers(scope=scope).get("host")  # a browser always sends one
        if header is None or self._access.answers_to(header, self._address):
            await self._app(scope, receive, send)
            return
        error = APIError(421, "This server does not answer to that host name. Start it with --allowed-hosts NAME.")
        await error_response(error, scope["path"])(scope, receive, send)


def parse_origins(options: list[str]) -> tuple[str, ...]:
    origins = [origin.strip().rstrip("/").lower() for option in options for origin in option.split(",")]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s\"]+", origin):
            raise ValueError(f"--allowed-origins has {origin!r}. Give origins such as https://example.com, or *.")
    return tuple(origins)


def parse_hosts(options: list[str]) -> tuple[str, ...]:
    names = []
    for given in (part.strip() for option in options for part in option.split(",")):
        name = given if given == "*" else _host_name(given)
        if name is None:
            raise ValueError(f"--allowed-hosts has {given!r}. Give names such as llm.example.com, or *.")
        names.append(name)
    return tuple(names)


def _host_name(text: str) -> str | None:
    """Without its port, its brackets or a final dot."""
    match = _HOST.fullmatch(text.lower())
    return None if match is None else match[1] or match[2]


def _keys(headers: Headers) -> tuple[str, str]:
    """As OpenAI's clients send one, and as Anthropic's do."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
