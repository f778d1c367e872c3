"""Clients under a low limit on open files. A hard limit cannot be raised again, hence a child."""

import contextlib
import socket
import subprocess
import sys

import pytest
import tritonclient.grpc

from tests.server.faults.test_access import certify
from tests.server.protocol.rig import call, eventually

resource = pytest.importorskip("resource")

KERNEL = """
import os, resource, sys
folder, soft, hard, tls = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_NOFILE, (int(soft), int(hard)))
import workbench as wb
options = dict(tls_cert=f"{folder}/a.pem", tls_key=f"{folder}/a.key") if tls else {}
with wb.serve(folder, http_port=0, grpc_port=0, metrics_port=0, **options) as server:
    print(server.http_url, server.grpc_url, server.metrics_url, flush=True)
    for cell in sys.stdin:
        print(eval(cell), flush=True)
"""


@contextlib.contextmanager
def kernel(folder, soft, hard, tls=""):
    command = [sys.executable, "-c", KERNEL, folder, str(soft), str(hard), tls]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1) as child:

        def run(cell):
            print(cell, file=child.stdin)
            return child.stdout.readline().strip()

        yield child.stdout.readline().split(), run
    assert child.returncode == 0


@contextlib.contextmanager
def idle_clients(urls, count):
    with contextlib.ExitStack() as stack:
        addresses = [(host, int(port)) for host, port in (url.split(":") for url in urls)]
        yield [
            stack.enter_context(socket.create_connection(address, 60))
            for address in addresses
            for _ in range(count)
        ]


@pytest.fixture(autouse=True)
def room_for_the_clients():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2048:
        pytest.skip("the hard limit on open files is too low for the test's own clients")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))


def test_a_low_soft_limit_is_raised(tmp_path):
    with kernel(tmp_path, 256, 2048) as (urls, run), idle_clients(urls[:1], 400):
        assert call(urls[0], "GET", "/v2").status == 200
        assert run("server.notices") == "[]"


@pytest.mark.parametrize("tls", ["", pytest.param("tls", marks=pytest.mark.slow)])
def test_idle_clients_leave_the_kernel_its_own_and_the_limit_is_named(tmp_path, tls):
    certify(tmp_path, "a")
    with kernel(tmp_path, 256, 256, tls) as (urls, run):
        with idle_clients(urls, 260) as clients:
            for last in clients[259::260]:  # each port has dealt with them all
                while last.recv(1000):
                    pass
            assert run("len([open(os.devnull) for _ in range(48)])") == "48"
            assert "HTTP connections, to keep within its limit of 256 open" in run("server.notices")
            eventually(lambda: "32 gRPC connections" in run("server.notices"))
            if tls:
                return
            refused = call(urls[0], "POST", "/v2/repository/index", {})
            assert refused.status == 503
            assert "256 open files" in refused.json["error"]
        eventually(lambda: int(run("len(os.listdir('/dev/fd'))")) < 50)
        assert call(urls[0], "GET", "/v2").status == 200
        with tritonclient.grpc.InferenceServerClient(urls[1]) as client:
            assert client.is_server_live()
