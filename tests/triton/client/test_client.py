"""The client against our server, over both protocols."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import workbench as wb
from tests.triton.client.plain_server import free_port, wait_until
from workbench._base import errors as errors
from workbench._triton.client import Client, Endpoint
from workbench._triton.tensors import DTYPES

X = np.float32([[1, 2]])
EVERY_TYPE = {name.lower(): np.array([[0, 1, 100]]).astype(t) for name, t in DTYPES.items()}
EVERY_TYPE["bytes"] = np.array([[b"", b"\xff\x00", "é".encode()]], object)
both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


def double(x):
    if (x < 0).any():
        raise ValueError("no negatives")
    return {"y": x * 2}


def serve(folder, grpc_port=0):
    server = wb.serve(folder, http_port=0, grpc_port=grpc_port, metrics_port=0)
    server.add("double", double, example={"x": X})
    return server


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    server = serve(tmp_path_factory.mktemp("models"))
    server.add("echo", lambda **a: {f"{n}_out": a[n] for n in a}, example=EVERY_TYPE)
    yield Endpoint(server.http_url, server.grpc_url)
    server.stop()


@pytest.fixture
def client(endpoint):
    with Client(endpoint) as client:
        yield client


@both_protocols
def test_every_datatype_goes_there_and_back(client, protocol):
    result = client.infer("echo", EVERY_TYPE, protocol=protocol)
    assert (result.model, result.version) == ("echo", 1)
    assert result.latency_ms > 0
    for name, sent in EVERY_TYPE.items():
        received = result[f"{name}_out"]
        assert (received.dtype, received.tolist()) == (sent.dtype, sent.tolist())
        assert received.flags.writeable
    assert repr(result).count("0, 1, 100") == len(DTYPES) - 2


@both_protocols
def test_byte_order_and_strides_do_not_change_values(client, protocol):
    x = np.array([[1, 3], [2, 4]], ">f4").T
    assert client.infer("double", {"x": x}, protocol=protocol)["y"].tolist() == [[2, 4], [6, 8]]


def test_grpc_alone_describes_a_model_as_http_does(client, endpoint):
    client.infer("double", {"x": X})
    with Client(Endpoint(None, endpoint.grpc_url)) as grpc_only:
        assert grpc_only.metadata("double") == client.metadata("double")
        assert grpc_only.config("double") == client.config("double")
        assert grpc_only.statistics("double") == client.statistics("double")
        assert grpc_only.model_names() == client.model_names() == ["double", "echo"]
        assert grpc_only.infer("double", {"x": X}) == {"y": X * 2}


@both_protocols
@pytest.mark.parametrize(
    ("model", "x", "version", "kind", "message"),
    [
        ("nowhere", X, None, errors.NotFoundError, "unknown model"),
        ("double", X, 7, errors.NotFoundError, "7"),
        ("double", X.astype(np.int32), None, errors.RequestError, "INT32"),
        ("double", -X, None, errors.ModelError, "no negatives"),
    ],
)
def test_server_errors_keep_their_kind_and_message(
    client, protocol, model, x, version, kind, message
):
    with pytest.raises(kind, match=message):
        client.infer(model, {"x": x}, version=version, protocol=protocol)


@both_protocols
def test_threads_get_their_own_answers(client, protocol):
    def ask(number):
        return client.infer("double", {"x": X * number}, protocol=protocol)["y"][0, 0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(64))) == list(range(0, 128, 2))


@both_protocols
def test_proxy_variables_are_ignored(client, protocol, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    assert client.infer("double", {"x": X}, protocol=protocol) == {"y": X * 2}


def test_closing_leaves_no_socket_or_thread(endpoint):
    ports = {endpoint.address(protocol).port for protocol in ("http", "grpc")}

    def sockets():
        connections = psutil.Process().net_connections()
        return {c.laddr for c in connections if c.raddr and c.raddr.port in ports}

    wait_until(lambda: not sockets())
    with Client(endpoint) as client:
        client.infer("double", {"x": X}, protocol="grpc")  # the server may start threads here
    threads = set(threading.enumerate())
    with Client(endpoint) as client:
        client.infer("double", {"x": X})
        client.infer("double", {"x": X}, protocol="grpc")
        assert len(sockets()) >= 2
    wait_until(lambda: not sockets())
    assert set(threading.enumerate()) <= threads


def test_grpc_works_as_soon_as_the_server_is_up(tmp_path):
    port = free_port()
    with Client(Endpoint(None, f"127.0.0.1:{port}")) as client:
        for _ in range(2):
            with pytest.raises(errors.UnavailableError):
                client.infer("double", {"x": X})
            server = serve(tmp_path, port)
            try:
                assert client.infer("double", {"x": X}) == {"y": X * 2}
            finally:
                server.stop()
