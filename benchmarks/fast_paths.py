"""The CPU time that each of the server's caches and fast paths saves, in microseconds a request.

The first table times each one alone, with and without it. The second times whole requests to a tiny
ONNX model, sent from another process, and shows what submitting HTTP requests together saves.
"""

import json
import multiprocessing
import socket
import statistics
import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import onnx.parser
import tritonclient.grpc

import workbench as wb
from workbench._base import accounts
from workbench._server.frontends import http_routes, intake
from workbench._server.frontends.http_connection import AccessCheck, Connection
from workbench._server.scheduling import Batcher, BatchSettings
from workbench._triton.messages import InferRequest
from workbench._triton.network import Listen, NetworkOptions
from workbench._triton.protocol import http_infer, limits
from workbench._triton.protocol.shared_memory import SharedMemory

GRAPH = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[N, 784] x) => (float[N, 1] y) { y = ReduceMean <axes = [1]> (x) }"""
ROW = np.ones((1, 784), np.float32)
TENSOR = {"name": "x", "shape": ROW.shape, "datatype": "FP32"}
JSON = json.dumps({"inputs": [TENSOR | {"parameters": {"binary_data_size": ROW.nbytes}}]}).encode()
BODY, PATH = JSON + ROW.tobytes(), b"/v2/models/m/infer"
REQUEST = (
    b"POST %b HTTP/1.1\r\nHost: localhost\r\nInference-Header-Content-Length: %d\r\n"
    b"Content-Length: %d\r\n\r\n%b" % (PATH, len(JSON), len(BODY), BODY)
)
OPTIONS = NetworkOptions(Listen(0), None, None)
ROUNDS = 15


def microseconds(call):
    return min(timeit.repeat(call, timer=time.thread_time, number=1000, repeat=ROUNDS)) * 1000


def receiving(reuses_heads):
    connection = Connection(lambda exchange: connection.finish(exchange), OPTIONS, set())
    connection.connection_made(SimpleNamespace(is_closing=bool))
    if not reuses_heads:
        connection._remember_head = lambda data: None
    return lambda: connection.data_received(REQUEST)


def batching(joins_at_once):
    batcher, request = Batcher(BatchSettings(max_batch_size=32)), InferRequest("m", None, {})
    batcher._never_waits = joins_at_once
    batcher.release(0, 0)

    def arrive():
        batcher.arrive(request, 0)
        if batcher.waiting == 8:
            batcher.release(0, 0)

    return arrive


def pairs(server):
    """For each fast path, a call that takes it and a call that does not."""
    means, access = (SharedMemory(False), OPTIONS), AccessCheck(OPTIONS.http, OPTIONS)
    decoder, sent = http_infer.Decoder(*means), ("m", None, BODY, len(JSON))
    routes = http_routes.HttpRoutes(server._core._listeners.operations, access, None)
    contract, request = server._core.served("m").contract, InferRequest("m", None, {"x": ROW})
    keyed = InferRequest("m", None, {"x": ROW}, layout=JSON)
    call = SimpleNamespace(headers={b"host": b"localhost"}, authorized=True)
    text = json.dumps({"inputs": [TENSOR | {"data": ROW.tolist()}]}).encode()
    short = json.dumps({"inputs": [TENSOR | {"shape": [1, 16], "data": [0.5] * 16}]}).encode()
    model_fields, output_fields = http_infer._model_fields, http_infer._output_fields
    output = "y", ROW.dtype, ROW.shape
    ends = ("127.0.0.1", 50000), ("127.0.0.1", 8001)
    return {
        "Repeated HTTP head": (receiving(True), receiving(False)),
        "Last good Host": (lambda: access.admits(call), lambda: access._is_own_host("localhost")),
        "Route cache": (lambda: routes._resolve(PATH), lambda: routes._match(PATH)),
        "Layout cache, binary": (
            lambda: decoder.decode(*sent),
            lambda: http_infer.Decoder(*means).decode(*sent),
        ),
        "Layout cache, 16 as JSON": (
            lambda: decoder.decode("m", None, short, None),
            lambda: http_infer.Decoder(*means).decode("m", None, short, None),
        ),
        "Reply's fixed fields": (
            lambda: (model_fields("m", 1), output_fields(*output)),
            lambda: (model_fields.__wrapped__("m", 1), output_fields.__wrapped__(*output)),
        ),
        "Counting JSON brackets": (
            lambda: OPTIONS.check_json(text),
            lambda: limits._nests_deeper_than(OPTIONS.max_json_depth, text),
        ),
        "Contract's layout memo": (
            lambda: contract.accept(request),
            lambda: contract._check_inputs(request.inputs),
        ),
        "Layout's key for that memo": (
            lambda: contract.accept(keyed),
            lambda: contract.accept(request),
        ),
        "Joining the open batch": (batching(True), batching(False)),
        "gRPC owner query": (
            lambda: accounts._query(*ends),
            lambda: accounts._query.__wrapped__(*ends),
        ),
    }


def send_http(url, clients, requests):
    host, port = url.split(":")
    connections = [socket.create_connection((host, int(port))) for _ in range(clients)]
    for _ in range(requests // clients):
        for connection in connections:
            connection.sendall(REQUEST)
        for connection in connections:
            assert connection.recv(1 << 16).startswith(b"HTTP/1.1 200")


def send_grpc(url, requests):
    inputs = [tritonclient.grpc.InferInput("x", ROW.shape, "FP32").set_data_from_numpy(ROW)]
    with tritonclient.grpc.InferenceServerClient(url) as client:
        for _ in range(requests):
            client.infer("m", inputs)


def whole_requests(server, pool):
    """The cases take turns, so that a busy machine slows them alike."""
    hold = intake._LONGEST_HOLD_NS
    cases = {
        "HTTP, 1 client": (hold, send_http, (server.http_url, 1, 500)),
        "HTTP, 16 clients": (hold, send_http, (server.http_url, 16, 1600)),
        "HTTP, 16, submitted singly": (-1, send_http, (server.http_url, 16, 1600)),
        "gRPC, 1 client": (hold, send_grpc, (server.grpc_url, 200)),
    }
    times = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, (hold_ns, send, arguments) in cases.items():
            with patch.object(intake, "_LONGEST_HOLD_NS", hold_ns):
                began = time.process_time()
                pool.apply(send, arguments)
                times[name].append((time.process_time() - began) / arguments[-1] * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


def main():
    with (
        tempfile.TemporaryDirectory() as root,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        Path(root, "m", "1").mkdir(parents=True)
        onnx.save(onnx.parser.parse_model(GRAPH), Path(root, "m", "1", "model.onnx"))
        Path(root, "m", "config.pbtxt").write_text("max_batch_size: 32 dynamic_batching {}")
        with wb.serve(root, http_port=0, grpc_port=0, metrics_port=0) as server:
            print(f"{'Fast path':28}{'with':>8}{'without':>8}{'saved':>8}")
            for name, calls in pairs(server).items():
                fast, slow = map(microseconds, calls)
                print(f"{name:28}{fast:8.2f}{slow:8.2f}{slow - fast:8.2f}")
            print(f"\n{'Whole request':28}{'median':>8}")
            for name, median in whole_requests(server, pool).items():
                print(f"{name:28}{median:8.1f}")


if __name__ == "__main__":
    main()
