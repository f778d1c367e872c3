"""However a request ends, its tensors are freed without the garbage collector.

A server allocates few objects, so gigabytes can pile up before the collector next runs.
"""

import gc
import tracemalloc
from dataclasses import dataclass

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

from tests.server.protocol import rig
from tests.server.protocol.rig import Wire, call, eventually, post
from workbench._base.errors import OUR_FILES
from workbench._server import telemetry
from workbench._triton.client.grpc import encode_request

SIZE = 500_000
ROUTES = ["infer", "generate", "generate_stream", "predict", "ModelInfer", "ModelStreamInfer"]
TEXT = np.array([[b""]], object)


@dataclass(frozen=True)
class FrozenError(Exception):
    reason: str


def measure(x):
    if x[0, 0].startswith(b"!"):
        raise FrozenError("no")
    return np.zeros((len(x), 1), np.int32)


def count(x):
    yield measure(x)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with rig.start(tmp_path_factory.mktemp("models"), {"max_queued_bytes": SIZE}) as server:
        server.add("plain", measure, example=TEXT)
        server.add("streaming", count, example=TEXT)
        server.add_pipeline("pipeline", ["plain"])
        yield server


@pytest.fixture
def stub(served):
    with grpc.insecure_channel(served.grpc_url) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.fixture(autouse=True)
def no_collector_or_captures(monkeypatch):
    monkeypatch.setattr(telemetry, "KEPT_BYTES", 1000)
    gc.disable()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.enable()


def all_is_freed():
    large = [each for each in tracemalloc.take_snapshot().traces if each.size >= SIZE]
    return not any(each.traceback[0].filename.startswith(OUR_FILES) for each in large)


def http_request(route, model, first):
    text = first.ljust(SIZE)
    if route == "predict":
        return f"/v1/models/{model}:predict", {"instances": [[text]]}
    fields = {"inputs": [rig.tensor("x", [[text]], "BYTES")]} if route == "infer" else {"x": text}
    return f"/v2/models/{model}/{route}", fields


def start_call(stub, route, model, first, shape=(1, 1)):
    message = encode_request(model, "", {"x": np.array([[first.ljust(SIZE).encode()]], object)})
    message.inputs[0].shape[:] = shape
    if route == "ModelInfer":
        return stub.ModelInfer.future(message)
    return stub.ModelStreamInfer(iter([message]))


def error_of(served, stub, route, model, first="", **changes):
    if route.islower():
        reply = call(served.http_url, "POST", *http_request(route, model, first))
        return reply.body.decode() if reply.status != 200 else ""
    pending = start_call(stub, route, model, first, **changes)
    if route == "ModelInfer":
        return pending.details()
    return "".join(reply.error_message for reply in pending)


@pytest.mark.parametrize("route", ROUTES)
def test_after_an_answer_or_a_failure(served, stub, route):
    for model in ["plain", "pipeline", *["streaming"] * ("stream" in route.lower())]:
        assert not error_of(served, stub, route, model)
        assert "FrozenError" in error_of(served, stub, route, model, "!")
    assert "absent" in error_of(served, stub, route, "absent")
    if not route.islower():
        assert "shape" in error_of(served, stub, route, "plain", shape=[1, 2])
    eventually(all_is_freed, 10)


@pytest.mark.parametrize("route", ROUTES)
def test_after_its_client_has_left_or_the_queue_was_full(served, stub, route):
    model = served["plain"]
    model.configure(max_batch_size=4, max_queue_delay_microseconds=60_000_000)
    waiting = served._core._runtime.route("plain", None)._dispatcher._sizes
    with Wire(served.http_url) as wire:
        if route.islower():
            wire.send(post(*http_request(route, "plain", "")))
        else:
            pending = start_call(stub, route, "plain", "")
        eventually(lambda: waiting)
        assert "overloaded" in error_of(served, stub, route, "plain")
        if not route.islower():
            pending.cancel()
    eventually(lambda: next(iter(waiting)).cancelled)
    model.configure(max_queue_delay_microseconds=0)
    eventually(all_is_freed, 10)


def test_after_a_refusal_on_an_open_connection_and_an_upload_that_broke_off(served):
    request = post(*http_request("generate", "absent", ""))
    with Wire(served.http_url) as wire:
        wire.send(request)
        assert wire.reply().status == 404
        eventually(all_is_freed, 10)
        wire.send(request[:-1])
        connections = served._core._listeners._connections
        [chunks] = eventually(lambda: [c._chunks for c in list(connections) if c._chunks])
    eventually(lambda: not chunks, 10)
