"""The other ways to call a model, each against the plainest way to make the same call."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import models
import numpy as np
import tritonclient.grpc
import tritonclient.http
from bench import calls_per_second, report
from clients import http_request, wrk

import workbench as wb
from workbench._base.tensorflow import import_tensorflow

_ARRAYS = {"small": np.ones((1, 16), np.float32), "large": np.ones((16, 75_000), np.float32)}
_EXAMPLES = Path(__file__).parents[2] / "model_repository"
_RESPONSES = 50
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


def streams(bench):
    """`stream` against tritonclient's gRPC stream, on a function that repeats its input."""
    repository = bench.root / "streams"
    repository.mkdir()
    with wb.serve(repository, http_port=0, grpc_port=0, metrics_port=0, process=True) as server:
        client, arrived = tritonclient.grpc.InferenceServerClient(server.grpc_url), SimpleQueue()
        client.start_stream(lambda result, error: arrived.put(error or result.as_numpy("y")))

        def peer(name, array):
            tensor = tritonclient.grpc.InferInput("x", array.shape, "FP32")
            client.async_stream_infer(name, [tensor.set_data_from_numpy(array)])
            assert all(arrived.get().size == array.size for _ in range(_RESPONSES))

        def ours(model, array):
            assert sum(each["y"].size == array.size for each in model.stream(array)) == _RESPONSES

        def repeat(x):
            for _ in range(_RESPONSES):
                yield {"y": x}

        for name, array in _ARRAYS.items():
            model = server.add(name, repeat, example=(row := array[:1]))
            calls = (partial(ours, model, row), partial(peer, name, row))
            sides = (partial(calls_per_second, each) for each in calls)
            bench.compare(f"stream of {_RESPONSES} against tritonclient, {name}", None, *sides)
        client.stop_stream()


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
    """The time and peak memory of each. No command can be quicker than importing its runtime."""
    (bench.root / "commands").mkdir()
    run = partial(_run, bench.root / "commands")
    for runtime in ("onnxruntime", "tensorflow"):
        run("python -c", f"import {runtime}")
    run("workbench --help")
    run("workbench env")
    for name in ("mnist", "wide", "savedmodel"):
        run(f"workbench inspect ../workbench/{name}")
        run(f"workbench doctor ../workbench/{name}")
    shutil.copytree(_EXAMPLES, bench.root / "commands/examples")
    run("workbench doctor examples")
    for name, widths in (("mnist", [128]), ("wide", [2048, 2048])):
        _save_keras(bench.root / f"commands/{name}.keras", widths)
        run(f"workbench convert {name}.keras converted/{name} --format onnx")
        run(f"workbench simulate ../workbench/{name} --concurrency 8")
        run(f"workbench export {name} --model {name} --model-repository ../workbench")
        began = time.perf_counter()
        with bench.workbench(name) as server:
            report(f"workbench serve, until {name} is ready", _seconds_since(began))
            run(f"workbench verify {name} {server.http}")
            run(f"workbench perf -m {name} -p 1000 -u {server.http}")


def _save_keras(file, widths):
    keras = import_tensorflow().keras
    hidden = [keras.layers.Dense(width, "relu") for width in widths]
    keras.Sequential([keras.Input([784]), *hidden, keras.layers.Dense(10)]).save(file)


def _run(folder, words, *more):
    command = [sys.executable, *f"-m {words}".removeprefix("-m python").split(), *more]
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        while process.poll() is None:  # the peak that wait4 gives would include this process's
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.02)
        log.seek(0)
        if process.returncode:
            raise RuntimeError(f"{words} failed:\n{log.read().decode()}")
    report(f"{' '.join([words, *more]):.53}", f"{_seconds_since(began)}{peak / 1024:9,.0f} MB")


def _seconds_since(began):
    return f"{time.perf_counter() - began:9.1f} s"
