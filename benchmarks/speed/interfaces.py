"""The other ways to call a model, each against the plainest way to make the same call."""

import json
import subprocess
import sys
import time
from functools import partial

import models
import numpy as np
import tritonclient.grpc
import tritonclient.http
from bench import calls_per_second, report
from clients import http_request, wrk

import workbench as wb

_ARRAYS = {"small": np.ones((1, 16), np.float32), "large": np.ones((16, 75_000), np.float32)}
_CLIENTS = {"http": tritonclient.http, "grpc": tritonclient.grpc}


def api(bench):
    """`infer` against tritonclient, calling the same server from one thread."""
    repository = bench.root / "api"
    models.store_python_models(repository)
    for process in (False, True):
        with wb.serve(repository, http_port=0, grpc_port=0, metrics_port=0, process=process) as s:
            calls = [("http", s, "process=True" if process else "local")]
            if not process:
                calls += [("grpc", s, "gRPC"), ("http", wb.connect(s.http_url), "remote")]
            for name, array in _ARRAYS.items():
                for protocol, owner, label in calls:
                    options = {"protocol": protocol} if owner is s else {}
                    ours = partial(owner[name].infer, array, **options)
                    peer = _with_tritonclient(s, protocol, name, array)
                    sides = (partial(calls_per_second, each) for each in (ours, peer))
                    bench.compare(f"infer against tritonclient, {label}, {name}", None, *sides)


def _with_tritonclient(server, protocol, name, array):
    module = _CLIENTS[protocol]
    client = module.InferenceServerClient(getattr(server, f"{protocol}_url"))

    def call():
        tensor = module.InferInput("x", array.shape, "FP32").set_data_from_numpy(array)
        return client.infer(name, [tensor]).as_numpy("y")

    return call


def v1(bench):
    with bench.workbench("mnist", "large") as server:
        for name, tensor, array, clients in (
            ("mnist", "flatten_input", models.sample("mnist"), 32),
            ("large", "x", _ARRAYS["large"][:1], 8),
        ):
            request = json.dumps({"instances": array.tolist()}).encode(), {}
            path = f"/v1/models/{name}:predict"
            ours = partial(wrk, server.http, name, request, clients, path=path)
            peer = partial(wrk, server.http, name, http_request(tensor, array, "JSON"), clients)
            bench.compare(f"/v1 against /v2 JSON, {name}, {clients} clients", None, ours, peer)


def commands(bench):
    repository = bench.root / "workbench"
    for arguments in (
        ["--help"],
        ["env"],
        ["inspect", repository / "mnist"],
        ["inspect", repository / "savedmodel"],
        ["doctor", repository / "mnist"],
        ["doctor", repository / "savedmodel"],
    ):
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "workbench", *arguments], check=True, capture_output=True
        )
        label = " ".join(getattr(each, "name", each) for each in arguments)
        report(f"workbench {label}", f"{time.perf_counter() - began:9.1f} s")
