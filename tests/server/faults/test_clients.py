"""Clients that flood, stall or never read cost nobody else their answer."""

import socket

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

from tests.server.protocol import rig
from tests.server.protocol.rig import INFER, Wire, call, eventually, pair_request, post, tensor
from tests.server.runtime.models import ROW, Gate, row, submit
from workbench._base.errors import UnavailableError
from workbench._server.frontends import grpc_service
from workbench._triton.client.grpc import encode_request


def others_are_served(server):
    return call(server.http_url, "POST", INFER, pair_request()).status == 200


def batches_of_a_burst(server, name):
    gate = Gate(server, name)
    gate.model.configure(max_batch_size=4, max_queue_delay_microseconds=0)
    accepted = [submit(server, name, row(0))]
    gate.wait_until_entered()
    accepted += [submit(server, name, row(n)) for n in range(1, 11)]
    return gate, accepted


def test_overload_gets_503_and_the_batches_below_the_bound_are_the_same(tmp_path):
    batches = []
    for limit in (1 << 30, 11_000):  # the second holds ten of these requests
        with rig.start(tmp_path, {"max_queued_bytes": limit}) as server:
            gate, accepted = batches_of_a_burst(server, "gate")
            if limit == 11_000:
                body = {"inputs": [tensor("x", [[1, 1]], "FP32")]}
                refused = call(server.http_url, "POST", "/v2/models/gate/infer", body)
                assert refused.status == 503
                assert "10 requests wait" in refused.json["error"]
                with pytest.raises(UnavailableError, match="--max-queued-size"):
                    gate.model.infer(ROW, protocol="grpc")
                metrics = call(server.metrics_url, "GET", "/metrics").body.decode()
                assert 'model="gate",reason="REJECTED",version="1"} 2.0' in metrics
                assert others_are_served(server)
            gate.opened.set()
            assert [each.result(60)["output"][0, 0] for each in accepted] == list(range(11))
            batches.append(list(gate.batches))
            assert gate.model.infer([[7, 7]])["output"].tolist() == [[7, 7]]
    assert batches[0] == batches[1]
    assert max(map(len, batches[0])) == 4


def test_text_counts_by_its_length_and_an_empty_queue_takes_any_request(tmp_path):
    text = {"x": np.array([[b"a" * 6000]], object)}
    with rig.start(tmp_path, {"max_queued_bytes": 5000}) as server:
        model = server.add("text", lambda x: x, example=text["x"])
        model.configure(max_batch_size=4, max_queue_delay_microseconds=60_000_000)
        waiting = submit(server, "text", text)
        with pytest.raises(UnavailableError, match="overloaded"):
            submit(server, "text", {"x": np.array([[b""]], object)})
        model.configure(max_queue_delay_microseconds=0)
        assert waiting.result(60)["output"] == text["x"]


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with rig.start(tmp_path_factory.mktemp("models"), stall_seconds=0.3) as server:
        server.add("big", lambda x: np.zeros((len(x), 1 << 19), np.float32), example=ROW)
        yield server


def test_a_stalled_request_gets_408_and_an_idle_connection_stays(impatient):
    whole = post(INFER, pair_request())
    url = impatient.http_url
    with Wire(url) as idle, Wire(url) as in_head, Wire(url) as in_body:
        in_head.send(whole[:20])
        in_body.send(whole[:-5])
        idle.send(whole)
        assert idle.reply().status == 200
        for wire in (in_head, in_body):
            reply = wire.reply()
            assert reply.status == 408
            assert "stopped arriving for 0.3 s" in reply.json["error"]
            assert wire.file.read() == b""
        idle.send(whole)
        assert idle.reply().status == 200


def test_waiting_for_a_slow_model_is_no_stall(impatient):
    gate = Gate(impatient)
    request = post("/v2/models/gate/infer", {"inputs": [tensor("x", [[1, 1]], "FP32")]})
    with Wire(impatient.http_url) as patient, Wire(impatient.http_url) as stalled:
        patient.send(request)
        gate.wait_until_entered()
        stalled.send(b"GET")
        assert stalled.reply().status == 408
        gate.opened.set()
        assert patient.reply().status == 200


def test_a_client_that_never_reads_is_not_served_further_and_is_dropped(impatient):
    body = {"inputs": [tensor("x", [[1, 1]], "FP32")], "parameters": {"binary_data_output": True}}
    connections = impatient._core._listeners._connections
    eventually(lambda: not connections)
    with Wire(impatient.http_url) as deaf:
        deaf.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.send(post("/v2/models/big/infer", body) * 100)
        eventually(lambda: impatient["big"].statistics()["model_stats"][0]["inference_count"])
        assert others_are_served(impatient)
        impatient._client.close()
        eventually(lambda: not connections)
    assert impatient._core._runtime.route("big", None).statistics.totals().successes < 20


@pytest.mark.parametrize("limit", ["_MAX_UNSENT", "_MAX_UNSENT_BYTES"])
def test_a_stream_that_is_never_read_stops_being_served(impatient, monkeypatch, limit):
    paused = []
    monkeypatch.setattr(grpc_service, limit, 2)
    monkeypatch.setattr(grpc_service._Stream, "read", _noting_pauses(paused))
    statistics = impatient._core._runtime.route("big", None).statistics

    def messages():
        for _ in range(50):  # one at a time, so that only unread replies can pile up
            if paused:
                return
            done = statistics.totals().successes
            yield encode_request("big", "", {"x": ROW})
            eventually(lambda done=done: paused or statistics.totals().successes > done)

    with grpc.insecure_channel(impatient.grpc_url) as channel:
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(messages())
        eventually(lambda: paused)
        assert others_are_served(impatient)
        assert all(reply.infer_response.outputs for reply in replies)


def _noting_pauses(paused):
    read = grpc_service._Stream.read
    return lambda stream: (read(stream), stream._paused and paused.append(stream))
