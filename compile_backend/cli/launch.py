"""`accelerate-awq launch`."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from accelerate_awq.custom_ops.cpu.cores import usable_cores

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # for the others to report and end, once a rank has failed


def launch(
    ranks: Annotated[int, typer.Argument(min=1, metavar="RANKS", help="How many processes: one for each GPU.")],
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="What each runs, with its arguments.")],
) -> None:
    """Run the ranks of tensor parallel on this host. They meet through a private file, and talk over loopback."""
    processes: list[subprocess.Popen[bytes]] = []

    def forward(number: int, _: object) -> None:
        for process in processes:
            process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, forward)
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                variables = _environment(rank, ranks, Path(folder, "store"))
                # In a session of its own, a rank does not get the terminal's Ctrl-C as well as ours.
                processes.append(subprocess.Popen(command, env=variables, start_new_session=True))
            status = _wait(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    raise typer.Exit(status)


def _environment(rank: int, ranks: int, store: Path) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    threads = {"OMP_NUM_THREADS": str(max(usable_cores().count // ranks, 1))}
    group = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    network = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "ACCELERATE_AWQ_RENDEZVOUS": str(store)}
    return threads | dict(os.environ) | group | network


def _wait(processes: list[subprocess.Popen[bytes]]) -> int:
    """Until all have ended, or soon after one has failed. Returns the status of the first failure, as a shell does."""
    failure, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        if not failure and any(statuses):
            failure = next(filter(None, statuses))
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in statuses:
            break
        time.sleep(_POLL_SECONDS)
    return failure if failure >= 0 else 128 - failure
