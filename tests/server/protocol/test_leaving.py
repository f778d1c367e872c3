"""A request whose client has left is not run, and the server goes on."""

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.server.protocol.rig import Wire, call, eventually, post, tensor
from workbench._triton.messages import InferRequest

PATH = "/v2/models/gate/infer"


def body(number):
    return {"inputs": [tensor("x", [[number]])]}


@pytest.mark.parametrize("route", ["infer", "generate_stream", "ModelInfer", "ModelStreamInfer"])
def test_a_queued_request_is_dropped_when_its_client_leaves(fresh, gate, monkeypatch, route):
    submitted, submit = [], fresh._core._runtime.submit

    def noting(request):
        submit(request)
        submitted.append(request)

    monkeypatch.setattr(fresh._core._runtime, "submit", noting)
    with Wire(fresh.http_url) as first:
        first.send(post(PATH, body(1)))
        assert gate.entered.wait(60)
        if route.islower():
            with Wire(fresh.http_url) as leaving:
                leaving.send(
                    post(f"/v2/models/gate/{route}", body(2) if route == "infer" else {"x": 2})
                )
                eventually(lambda: len(submitted) == 2)
        else:
            x = {
                "name": "x",
                "datatype": "INT32",
                "shape": [1, 1],
                "contents": {"int_contents": [2]},
            }
            message = service_pb2.ModelInferRequest(model_name="gate", inputs=[x])
            with grpc.insecure_channel(fresh.grpc_url) as channel:
                stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
                streams = route == "ModelStreamInfer"
                pending = (
                    stub.ModelStreamInfer(iter([message]))
                    if streams
                    else stub.ModelInfer.future(message)
                )
                eventually(lambda: len(submitted) == 2)
                pending.cancel()
        eventually(lambda: submitted[1].cancelled)
        gate.open.set()
        assert first.reply().status == 200
    assert call(fresh.http_url, "POST", PATH, body(3)).status == 200
    assert gate.seen == [1, 3]


def test_the_backlog_of_a_client_that_has_left_is_not_added_up():
    request = InferRequest("model", None, {}, cancelled=True, is_backed_up=pytest.fail)
    request.wait_for_reader()
