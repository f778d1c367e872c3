"""The client against servers that are not ours, and against none."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.triton.client.plain_server import free_port, wait_until
from workbench._base import errors as errors
from workbench._triton.client import Client, Endpoint, InferResult

X = {"x": np.float32([[1.5, 2]])}


def test_a_server_without_binary_tensors_gets_json(plain):
    with Client(plain.endpoint) as client:
        result = client.infer("echo", {**X, "text": ["é", b"b"]})
    assert plain.received[0][1]["inputs"][0]["data"] == [1.5, 2]
    assert result == {**X, "text": np.array(["é".encode(), b"b"], object)}
    assert result.version is None


def test_one_connection_is_kept_and_replaced_when_the_server_closes_it(plain):
    with Client(plain.endpoint) as client:
        client.infer("echo", X)
        client.infer("echo", X)
        assert len(plain.connections) == 1
        plain.hang_up()
        wait_until(lambda: plain.connections[0].fileno() == -1)
        assert client.infer("echo", X) == X
        assert len(plain.connections) == 2
    wait_until(lambda: plain.connections[1].fileno() == -1)
    with pytest.raises(errors.UnavailableError, match="closed"):
        client.infer("echo", X)


def test_a_gateway_path_is_kept_and_a_model_name_stays_one_segment(plain):
    with Client(Endpoint.parse(f"http://{plain.endpoint.http_url}/gate/")) as client:
        client.infer("a/b?c d\r\n", X, version=3)
    assert plain.received[0][0] == "/gate/v2/models/a%2Fb%3Fc%20d%0D%0A/versions/3/infer"


@pytest.mark.parametrize(
    ("status", "body", "kind", "message"),
    [
        (400, {"error": "bad shape"}, errors.RequestError, "^bad shape$"),
        (503, {"error": "queue is full"}, errors.UnavailableError, "^queue is full$"),
        (501, {"error": "no"}, errors.UnsupportedError, "^no$"),
        (502, b"<h1>Bad\ngateway</h1>", errors.UnavailableError, "502: <h1>Bad gateway"),
        (401, b"", errors.RequestError, "HTTP status 401; pass token="),
        (200, b"<html>", errors.WorkbenchError, "does not follow the KServe v2 protocol"),
    ],
)
def test_answers_become_errors(plain, status, body, kind, message):
    plain.answer = lambda request: (status, body)
    with Client(plain.endpoint) as client, pytest.raises(kind, match=message) as raised:
        client.infer("echo", X)
    assert type(raised.value) is kind


def test_a_silent_server_times_out(plain):
    release = threading.Event()
    plain.answer = lambda request: (release.wait(), b"")
    with (
        Client(plain.endpoint, timeout=0.2) as client,
        pytest.raises(errors.UnavailableError, match=r"did not answer within 0\.2 s"),
    ):
        client.infer("echo", X)
    release.set()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_an_inference_may_take_longer_than_a_lookup(server, protocol, monkeypatch):
    monkeypatch.setattr("workbench._triton.client.client._LOOKUP_SECONDS", 1.0)
    model = server.add("slow", lambda x: time.sleep(float(x.min() > 50) * 1.2) or x, example=[[0]])
    assert model.infer([[99]], protocol=protocol)["output"].tolist() == [[99]]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_nothing_listening(protocol):
    url = f"127.0.0.1:{free_port()}"
    with (
        Client(Endpoint.parse(url, protocol)) as client,
        pytest.raises(errors.UnavailableError, match=f"server answers at {url} .*refused"),
    ):
        client.metadata("echo")


@pytest.mark.parametrize(
    ("code", "details", "message"),
    [
        ("UNAVAILABLE", "failed to connect to the database", "^failed to connect to the database$"),
        ("DEADLINE_EXCEEDED", "upstream: Deadline Exceeded", "^upstream: Deadline Exceeded$"),
        (None, "", r"did not answer within 0\.2 s"),
    ],
)
def test_a_grpc_failure_is_not_judged_by_its_words(code, details, message):
    release = threading.Event()

    def answer(request, context):
        return context.abort(grpc.StatusCode[code], details) if code else release.wait()

    methods = {"ModelMetadata": grpc.unary_unary_rpc_method_handler(answer)}
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    other = grpc.server(ThreadPoolExecutor(2), [service])
    endpoint = Endpoint(grpc_url=f"127.0.0.1:{other.add_insecure_port('127.0.0.1:0')}")
    other.start()
    try:
        with (
            Client(endpoint, timeout=None if code else 0.2) as client,
            pytest.raises(errors.UnavailableError, match=message),
        ):
            client.metadata("echo")
    finally:
        release.set()
        other.stop(0).wait()


@pytest.mark.parametrize(
    ("inputs", "version", "message"),
    [
        (np.zeros(2), None, "dict of arrays"),
        ({"x": [[1], [1, 2]]}, None, "'x' is not an array"),
        ({"x": [1j]}, None, "complex128"),
        ({"x": [None]}, None, "has no value at"),
        (X, "latest", "whole number"),
    ],
)
def test_what_cannot_be_sent_is_refused(plain, inputs, version, message):
    with Client(plain.endpoint) as client, pytest.raises(errors.RequestError, match=message):
        client.infer("echo", inputs, version=version)
    assert not plain.received


def test_a_result_shows_names_and_values_as_text():
    outputs = {"<b>": np.arange(12, dtype=np.float32) / 3, "t": np.array([b"<i>"], object)}
    result = InferResult(outputs, "<m>", 2, 1.25)
    assert "<m>, version 2" in repr(result)
    assert "0, 0.3333, 0.6667" in repr(result)
    assert all(f"&lt;{name}&gt;" in result._repr_html_() for name in "bim")
    with pytest.raises(KeyError, match="<b>"):
        result["y"]


def test_importing_the_client_loads_neither_gevent_nor_grpc():
    code = "import sys, workbench._triton.client; print({'gevent', 'grpc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
