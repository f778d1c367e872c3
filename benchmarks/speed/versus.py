"""Throughput as a ratio to a peer: Triton, another backend, or the runtime with no server."""

import itertools
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import models
import numpy as np
import onnxruntime
import psutil
from bench import report, request_for
from clients import perf_analyzer, wrk


def http(bench):
    rows = [
        ("mnist", "JSON", 32, 1.7),
        ("mnist", "binary", 32, 2),
        ("mnist", "binary", 1, 2),
        ("image", "binary", 8, 2),
    ]
    with bench.workbench("mnist", "image") as ours, bench.triton("mnist", "image") as triton:
        for model, encoding, clients, target in rows:
            request = request_for(model, encoding)
            _check_same_answer(model, request, ours, triton)
            sides = (partial(wrk, each.http, model, request, clients) for each in (ours, triton))
            bench.compare(f"HTTP {encoding}, {model}, {clients} clients, wrk", target, *sides)
        for clients in (32, 1):
            _with_perf_analyzer(bench, (ours, triton), "mnist", "http", clients, 2)


def grpc(bench):
    with bench.workbench("mnist") as ours, bench.triton("mnist") as triton:
        for clients, target in ((1, 1.3), (32, 1)):
            _with_perf_analyzer(bench, (ours, triton), "mnist", "grpc", clients, target)


def python(bench):
    """Both servers run the same model.py, so neither has a handicap."""
    rows = [
        ("small", "http", 1, 1.5),
        ("small", "http", 32, 1.5),
        ("ensemble", "http", 1, 1.5),
        ("ensemble", "http", 32, 1.5),
        ("large", "http", 8, 1.5),
        ("large", "grpc", 8, 1),
    ]
    _with_same_models(bench, rows)


def features(bench):
    rows = [
        ("sequence", "http", 16, None),
        ("large_sequence", "http", 8, None),
        ("strings", "http", 32, None, "--string-length=24"),
        ("strings", "http", 8, None, "--string-length=4096"),
        ("small", "http", 32, None, "--shared-memory=system", "--output-shared-memory-size=64"),
        ("large", "http", 8, None, "--shared-memory=system", "--output-shared-memory-size=300000"),
    ]
    _with_same_models(bench, rows, "--allow-client-shm=true")
    # Triton often crashes under a busy stream, so each of these has servers of its own.
    for model, clients in (("large", 8), ("small", 32)):
        _with_same_models(bench, [(model, "grpc", clients, None, "--streaming")])


def _with_same_models(bench, rows, *flags):
    names = dict.fromkeys(name for name, *_ in rows)
    with bench.workbench(*names, flags=flags) as ours, bench.triton(*names) as triton:
        for row in rows:
            _with_perf_analyzer(bench, (ours, triton), *row)


def savedmodel(bench):
    with bench.workbench("mnist", "savedmodel") as server:
        request = request_for("mnist")
        sides = (partial(wrk, server.http, name, request, 32) for name in ("savedmodel", "mnist"))
        bench.compare("SavedModel against ONNX, 32 clients", 0.8, *sides)


def wide(bench):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    file = bench.root / "workbench/wide/1/model.onnx"
    sessions = [onnxruntime.InferenceSession(file, options) for _ in range(2)]
    one_thread = 'parameters { key: "intra_op_thread_count" value: { string_value: "1" } }'
    with (file.parents[1] / "config.pbtxt").open("a") as config:
        config.write(one_thread)
    with bench.workbench("wide") as server:

        def bare(seconds):
            """The same two instances, on the mix of batch sizes that the server has formed."""
            stats = server.call("GET", "/v2/models/wide/stats").json["model_stats"][0]
            counts = {s["batch_size"]: s["compute_infer"]["count"] for s in stats["batch_stats"]}
            sizes = random.Random(0).choices(list(counts), list(counts.values()), k=1000)
            with ThreadPoolExecutor(2) as pool:
                return sum(pool.map(partial(_rows_per_second, sizes, seconds), sessions))

        served = partial(wrk, server.http, "wide", request_for("wide"), 32)
        bench.compare("Wide network against bare ONNX Runtime", 0.85, served, bare)
        # The bare runtime has both cores, but the server shares them with its client.
        sides = ((served, server.process.pid), (bare, os.getpid()))
        by_cpu = (partial(_per_cpu_second, *side) for side in sides)
        bench.compare("The same, for each second of CPU time", None, *by_cpu)


def _per_cpu_second(rate, pid, seconds):
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    return rate(seconds) * seconds / (sum(process.cpu_times()[:2]) - before)


def _rows_per_second(sizes, seconds, session):
    batch, rows, began = np.repeat(models.sample("wide"), 32, axis=0), 0, time.perf_counter()
    for size in itertools.cycle(sizes):
        session.run(None, {"x": batch[:size]})
        rows += size
        if (took := time.perf_counter() - began) > seconds:
            return rows / took


def _with_perf_analyzer(bench, servers, model, protocol, clients, target, *flags):
    measure = partial(perf_analyzer, bench.peers / "bin/perf_analyzer", protocol, flags=flags)
    sides = (partial(measure, getattr(each, protocol), model, clients) for each in servers)
    name = "gRPC" if protocol == "grpc" else "HTTP binary"
    label = f"{name}, {model}, {clients} clients {' '.join(flags[:1])}"
    try:
        bench.compare(label, target, *sides)
    except (RuntimeError, subprocess.TimeoutExpired):
        if (status := servers[1].process.poll()) is None:
            raise
        report(label, f"not measured: Triton ended with status {status}")


def _check_same_answer(model, request, *servers):
    answers = []
    for server in servers:
        reply = server.call("POST", f"/v2/models/{model}/infer", *request)
        if length := reply.headers.get("Inference-Header-Content-Length"):
            answers.append(np.frombuffer(reply.body[int(length) :], np.float32))
        else:
            answers.append(reply.json["outputs"][0]["data"])
    np.testing.assert_allclose(*answers, rtol=1e-5)
