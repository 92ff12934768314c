"""The real server, in a process of its own on loopback."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import psutil
import pytest

from support.processes import environment

KEY = "test key"
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def torchrun(ranks):
    return [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]


@contextmanager
def serving(folder, *options, launcher=(), program=("-m", "accelerate_awq"), keys=(KEY,)):
    openai = pytest.importorskip("openai")
    arguments = [*launcher, *program, "serve", folder, "--name", "tiny", "--port", 0]
    arguments += [f"--api-key={key}" for key in keys]
    command = [sys.executable, *map(str, [*arguments, "--device", "cpu", "--dtype", "float32", *options])]
    with (
        tempfile.TemporaryFile("a+") as errors,
        subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):

        def log():
            errors.seek(0)
            return errors.read()

        found = next(filter(None, (re.search(r"http://(127.0.0.1):(\d+)/v1", line) for line in process.stdout)), None)
        assert found, log()
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        try:
            with openai.OpenAI(base_url=found[0], api_key=KEY, max_retries=0, timeout=120) as client:
                address = found[1], int(found[2])
                yield SimpleNamespace(
                    url=found[0], address=address, client=client, process=process, family=family, log=log
                )
        finally:
            for member in filter(psutil.Process.is_running, family):
                member.kill()


def send(server, route, body=None, **headers):
    connection = HTTPConnection(*server.address, timeout=120)
    content = json.dumps({"model": "tiny"} | body) if isinstance(body, dict) else body
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | headers
    connection.request("GET" if body is None else "POST", route, content, headers)
    return connection


def ask(*arguments, **headers):
    response = (connection := send(*arguments, **headers)).getresponse()
    found = response.status, json.load(response)
    connection.close()
    return found


def wait_for(server, **state):
    for _ in range(1200):
        if ask(server, "/health")[1].items() >= state.items():
            return
        time.sleep(0.02)
    raise AssertionError(ask(server, "/health"))
