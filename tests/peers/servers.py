"""Starts Triton and the workbench with the same command line."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.server.protocol.rig import call

SERVICES = ("http", "grpc", "metrics")


@dataclass
class Running:
    process: subprocess.Popen
    log: Path
    http: str
    grpc: str
    metrics: str

    def call(self, *request):
        return call(self.http, *request)

    def wait_until_ready(self):
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if self.call("GET", "/v2/health/ready").status == 200:
                    return
            time.sleep(0.1)
        raise AssertionError(f"the server did not get ready:\n{self.log.read_text()}")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


@contextlib.contextmanager
def running(command, ports, log):
    for service, port in zip(SERVICES, ports, strict=True):
        command = [*command, f"--{service}-address=127.0.0.1", f"--{service}-port={port}"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "OPENBLAS_NUM_THREADS": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        yield Running(process, log, *(f"127.0.0.1:{port}" for port in ports))
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


@contextlib.contextmanager
def both(peers, repository, *flags, ours=()):
    """Triton and the workbench, in that order. Only the workbench gets the flags in `ours`."""
    flags = [f"--model-repository={repository}", "--exit-timeout-secs=2", *flags]
    ours = [sys.executable, "-m", "workbench", "serve", "--allow-client-shm=true", *ours]
    ports, logs = free_ports(6), repository.parent
    with (
        running([peers / "bin/tritonserver", *flags], ports[:3], logs / "triton.log") as triton,
        running([*ours, *flags], ports[3:], logs / "workbench.log") as workbench,
    ):
        triton.wait_until_ready()
        workbench.wait_until_ready()
        yield triton, workbench
