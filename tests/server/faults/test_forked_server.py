"""A forked child shares no socket with its parent's server."""

import contextlib
import multiprocessing
import pickle
import socket
import sys

import numpy as np
import pytest
import tritonclient.grpc

import workbench as wb
from tests.server.faults.test_access import PORTS
from tests.server.protocol.rig import call
from workbench._api import serving

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


def pool():
    return multiprocessing.get_context("fork").Pool(1)


def test_stop_frees_the_ports_and_ends_connections_while_a_child_lives(server, monkeypatch):
    monkeypatch.setattr("workbench._server.frontends.listeners._LAST_REPLIES_SECONDS", 0.05)
    urls = (server.http_url, server.grpc_url, server.metrics_url)
    addresses = [(host, int(port)) for host, port in (url.split(":") for url in urls)]
    greetings = [b"GET /v2 HTTP/1.1\r\n\r\n", HTTP2, b"GET /metrics HTTP/1.1\r\n\r\n"]
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(each, 60)) for each in addresses]
        for client, greeting in zip(clients, greetings, strict=True):
            client.sendall(greeting)
            assert client.recv(1)
        assert stack.enter_context(pool()).apply(abs, [-1]) == 1
        server.stop()
        for client, address in zip(clients, addresses, strict=True):
            with contextlib.suppress(ConnectionResetError):
                while client.recv(65536):  # times out if the child holds it open
                    pass
            socket.create_server(address).close()


def test_a_childs_exit_leaves_the_server_and_its_connections(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        assert client.get_server_metadata().name == "triton"
        with pool() as workers:
            assert workers.apply(serving.running_servers) == []
            workers.close()
            workers.join()
        assert client.get_server_metadata().name == "triton"
    assert call(server.http_url, "GET", "/v2").status == 200


def test_a_pool_can_map_a_models_infer(server):
    model = server.add("twice", lambda x: 2 * x, example=np.zeros((1, 1), "f"))
    with wb.connect(server.http_url) as connection, pool() as workers:
        for each in (model, connection["twice"]):
            results = workers.map_async(each.infer, [[[1]], [[2]]]).get(60)
            assert [result["output"].item() for result in results] == [2, 4]


def test_a_worker_that_did_not_inherit_the_server_is_told_to_connect(tmp_path):
    with pool() as workers, wb.serve(tmp_path, **PORTS) as server:
        model = server.add("twice", lambda x: 2 * x, example=np.zeros((1, 1), "f"))
        for method, argument in ((model.infer, [[1]]), (server.load, "twice")):
            with pytest.raises(wb.WorkbenchError, match=f"wb.connect.'{server.http_url}'"):
                workers.apply_async(method, [argument]).get(60)
        with pytest.raises(wb.WorkbenchError, match=r"wb\.connect"):
            pickle.dumps(model)


def serve_and_ask(repository):
    with wb.serve(repository, **PORTS) as server:
        return server.http_url, call(server.http_url, "GET", "/v2").status


@pytest.mark.slow
def test_a_child_gets_a_server_of_its_own(server):
    with serving._lock, pool() as workers:  # as if another thread were in `serve`
        url, status = workers.apply_async(serve_and_ask, [server.repository]).get(120)
    assert (url != server.http_url, status) == (True, 200)
    assert call(server.http_url, "GET", "/v2").status == 200
