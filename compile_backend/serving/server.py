"""The server's life: bind, listen, and at a signal finish what is running."""

import asyncio
import signal
import socket
import sys
from ipaddress import ip_address

import uvicorn

from accelerate_awq.custom_ops.cpu.threads import dismiss_team
from accelerate_awq.engine.session import Session
from accelerate_awq.serving.admission import Served
from accelerate_awq.serving.app import create_app
from accelerate_awq.serving.service import Service
from accelerate_awq.serving.worker import Worker

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer keeps an idle connection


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


def lead(listener: socket.socket, served: Served, session: Session, max_queue: int, api_key: str | None) -> None:
    dismiss_team()
    host, port = listener.getsockname()[:2]
    if obstacle := session.engine.runner.obstacle:
        print(f"Warning: steps run eagerly, because {obstacle}.", file=sys.stderr)
    if not api_key and not ip_address(host).is_loopback:
        print("Warning: other hosts can reach this server, and it has no --api-key.", file=sys.stderr)
    service = Service(session, max_queue)
    options = uvicorn.Config(create_app(served, service, api_key), log_level="warning", lifespan="off", ws="none")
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

    listener.listen(options.backlog)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print(f"Serving {served.name} at {address}/v1, with a context of {served.context} tokens", flush=True)
    asyncio.run(run())
    if service.failure is not None:
        raise service.failure


def follow(session: Session) -> None:
    """Every rank gets a signal, but only the first may act on it: it needs the others to finish its answers."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    worker = Worker(session)
    while worker.step(None) is not None:
        pass
