"""The server's life: bind, listen, and at a signal finish what is running."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from contextlib import AbstractContextManager
from ipaddress import ip_address
from typing import Protocol

import uvicorn
from fastapi import FastAPI

from accelerate_awq.custom_ops.cpu.threads import release_team
from accelerate_awq.serving.async_engine import AsyncEngine
from accelerate_awq.serving.http import request_log
from accelerate_awq.serving.http.access import Access
from accelerate_awq.serving.http.app import create_app
from accelerate_awq.serving.http.connections import connection_class
from accelerate_awq.serving.processing.request_processor import RequestProcessor
from accelerate_awq.serving.worker import Worker

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer keeps an idle connection
# The engine's thread gives up the GIL in every kernel, and waits this long for it when another thread is busy.
_SWITCH_SECONDS = 0.0002


class Service(Protocol):
    """What runs the model behind the routes."""

    room: int  # for the requests that it takes at a time
    failure: Exception | None

    def running(self) -> AbstractContextManager[None]: ...


def bind(host: str, port: int) -> socket.socket:
    """Early, so that a taken port shows before the model loads. Connections are refused until the server is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        listener.bind(address)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port.") from error
    return listener


def lead(listener: socket.socket, processor: RequestProcessor, worker: Worker, max_queue: int, access: Access) -> None:
    if (reason := worker.engine.eager_reason) is not None:
        print(f"Warning: the steps of {processor.names[0]} run eagerly, because {reason}.", file=sys.stderr)
    service = AsyncEngine(worker, max_queue)
    app = create_app(processor, service, access, listener.getsockname()[0])
    output_format = processor.prompts.output_format
    calls = (
        f"tool calls in the format {output_format.name or 'of its tokenizer'}"
        if output_format.takes_tools
        else "no tool calls"
    )
    images = "" if processor.images is None else ", images"
    abilities = f"a context of {processor.context} tokens{images} and {calls}"
    listen(listener, app, service, access, ", ".join(processor.names), abilities)


def listen(listener: socket.socket, app: FastAPI, service: Service, access: Access, names: str, abilities: str) -> None:
    """Until a signal comes, or the service fails."""
    release_team()
    host, port = listener.getsockname()[:2]
    if not access.api_keys and not ip_address(host).is_loopback:
        print("Warning: other hosts can reach this server, and it has no --api-key.", file=sys.stderr)
    options = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", http=connection_class(service.room))
    options.timeout_keep_alive = _KEEP_ALIVE_SECONDS
    server = uvicorn.Server(options)
    for number in _SIGNALS:  # uvicorn passes a signal on once it has finished
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))

    async def run() -> None:
        with service.running():
            serving = asyncio.ensure_future(server.serve([listener]))
            while not (await asyncio.wait([serving], timeout=0.5))[0]:
                server.should_exit |= service.failure is not None
            serving.result()

    _settle_process()
    listener.listen(options.backlog)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print(f"Serving {names} at {address}/v1, with {abilities}", flush=True)
    asyncio.run(run())
    if service.failure is not None:
        raise service.failure


def follow(worker: Worker) -> None:
    """Every rank gets a signal, but only the first may act on it: it needs the others to finish its answers."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    while worker.step(None) is not None:
        pass


def _settle_process() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    request_log.logger.addHandler(handler)
    request_log.logger.setLevel(logging.INFO)
    request_log.logger.propagate = False
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # a full collection would stop all threads to walk through torch and transformers
