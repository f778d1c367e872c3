import os
import socket
import subprocess
import sys

import pytest

from workbench._api.server import exempt_loopback

LOOPBACK = "localhost,127.0.0.1,::1"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, None),
        ({"HTTPS_PROXY": "p"}, LOOPBACK),
        ({"http_proxy": "p", "NO_PROXY": ".example, localhost"}, f".example,{LOOPBACK}"),
        ({"http_proxy": "p", "no_proxy": "*"}, "*"),
    ],
)
def test_the_users_own_exceptions_stay(given, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    exempt_loopback()
    assert os.environ.get("no_proxy") == expected


def test_ordinary_clients_reach_the_server_past_a_proxy(tmp_path):
    program = """
import requests, tritonclient.grpc, workbench as wb
with wb.serve(".", http_port=0, grpc_port=0, metrics_port=0) as server:
    assert requests.get(f"http://{server.http_url}/v2").ok
    assert tritonclient.grpc.InferenceServerClient(server.grpc_url).is_server_live()
"""
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        variables = {"PATH": os.environ["PATH"], "http_proxy": proxy, "https_proxy": proxy}
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, check=True)
