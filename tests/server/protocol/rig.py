"""Small models, and plain ways to call a server that hide nothing of the wire."""

import http.client
import json
import socket
import threading
import time
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from workbench._api import Server
from workbench._models.loading.options import RuntimeOptions
from workbench._triton.network import Listen, NetworkOptions
from workbench._triton.tensors import DTYPES

A = np.array([[1, 2], [3, 4]], np.int32)
B = np.array([[10, 20], [30, 40]], np.int32)
INFER = "/v2/models/pair/infer"


def start(repository, runtime=None, **network):
    """A server with `pair`, which adds and subtracts its INT32 inputs `a` and `b`."""
    options = NetworkOptions(Listen(0), Listen(0), Listen(0), **network)
    server = Server([repository], RuntimeOptions(**runtime or {}), options)
    server._wait_until_started()
    server.add("pair", lambda a, b: {"sum": a + b, "difference": a - b}, example={"a": A, "b": B})
    return server


def sample(datatype):
    """One row that reaches the ends of the type's range."""
    if datatype == "BYTES":
        return np.array([[b"", "naïve".encode(), b"null"]], object)
    if datatype == "BOOL":
        return np.array([[True, False, True]])
    if "INT" in datatype:
        limits = np.iinfo(DTYPES[datatype])
        return np.array([[limits.min, 1, limits.max]], DTYPES[datatype])
    return np.array([[0.1, -2.5, 1024]]).astype(DTYPES[datatype])


def onnx_doubler():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "x"], ["y"])], "double", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.checker.check_model(model)
    return model.SerializeToString()


def store_doubler(repository, name="double", config="", version=1):
    (repository / name / str(version)).mkdir(parents=True)
    (repository / name / str(version) / "model.onnx").write_bytes(onnx_doubler())
    (repository / name / "config.pbtxt").write_text(config)
    return repository / name


class Gate:
    """A model that holds each batch until the test lets it go."""

    def __init__(self):
        self.entered, self.open, self.seen = threading.Event(), threading.Event(), []

    def __call__(self, x):
        if x.any():  # the example is zero
            self.seen += x.ravel().tolist()
            self.entered.set()
            assert self.open.wait(60)
        return x


def tensor(name, data, datatype="INT32", shape=None):
    shape = list(np.shape(data)) if shape is None else shape
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def pair_request(**fields):
    return {"inputs": [tensor("a", A.tolist()), tensor("b", B.tolist())], **fields}


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def outputs(self):
        assert self.status == 200, self.body
        return {output["name"]: output["data"] for output in self.json["outputs"]}


def call(url, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(url, timeout=60)
    try:
        encoded = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request(method, path, encoded, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


class Wire:
    """One socket, written by hand."""

    def __init__(self, url):
        host, port = url.split(":")
        self.socket = socket.create_connection((host, int(port)), timeout=60)
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def reply(self):
        status = int(self.file.readline().split()[1])
        headers = http.client.parse_headers(self.file)
        return Reply(status, headers, self.file.read(int(headers.get("Content-Length", 0))))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()


def post(path, fields, *headers, version="1.1"):
    body = json.dumps(fields)
    lines = [f"POST {path} HTTP/{version}", f"Content-Length: {len(body)}", *headers, "", body]
    return "\r\n".join(lines).encode()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result
