"""gRPC messages written by hand, as clients in other languages send them."""

import threading
import time

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.server.protocol.rig import eventually, sample
from workbench._triton.client.grpc import encode_request
from workbench._triton.tensors import to_raw

FIELDS = {
    "bool_contents": "BOOL",
    "int_contents": "INT8 INT16 INT32",
    "int64_contents": "INT64",
    "uint_contents": "UINT8 UINT16 UINT32",
    "uint64_contents": "UINT64",
    "fp32_contents": "FP32",
    "fp64_contents": "FP64",
    "bytes_contents": "BYTES",
}
ONES = {"int_contents": [1, 1, 1]}


@pytest.fixture
def channel(common):
    with grpc.insecure_channel(common.grpc_url) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def request(datatype="INT32", contents=None, shape=(1, 3), raw=(), name="x", **fields):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(
        model_name=datatype, inputs=[tensor], raw_input_contents=raw, **fields
    )


@pytest.mark.parametrize(
    ("field", "datatype"),
    [(field, each) for field, all_ in FIELDS.items() for each in all_.split()],
)
def test_typed_contents_are_answered_raw(stub, field, datatype):
    reply = stub.ModelInfer(request(datatype, {field: sample(datatype).ravel().tolist()}))
    assert reply.raw_output_contents == [to_raw(sample(datatype))]
    assert (reply.outputs[0].datatype, reply.outputs[0].shape) == (datatype, [1, 3])


MISTAKES = {
    "both kinds": (
        request(contents=ONES, raw=[bytes(12)]),
        # NVIDIA's example client matches all of this.
        "contents field must not be specified when using raw_input_contents for 'x' for model "
        "'INT32'",
    ),
    "wrong field": (request("INT64", ONES), "belongs in int64_contents"),
    "no field for the type": (request("FP16", ONES), "must be sent in raw_input_contents"),
    "out of range": (request("INT8", {"int_contents": [1, 2, 300]}), "does not fit INT8"),
    "no data": (request(), "its data has 0"),
    "short data": (request(raw=[bytes(8)]), "takes 12 bytes, got 8"),
    "spare data": (request(raw=[bytes(12)] * 2), "more entries"),
    "negative size": (request(contents=ONES, shape=[-1, 3]), "real sizes"),
    "too many axes": (request(contents=ONES, shape=[2**62] * 500), "real sizes"),
    "version": (request(contents=ONES, model_version="latest"), "whole number"),
    "message past gRPC's limit": (request(contents=ONES, name="語" * 9000), "unexpected inference"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_an_invalid_argument(stub, name):
    message, phrase = MISTAKES[name]
    with pytest.raises(grpc.RpcError) as raised:
        stub.ModelInfer(message)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert phrase in raised.value.details()
    (streamed,) = stub.ModelStreamInfer(iter([message]))
    assert phrase in streamed.error_message


def test_raw_contents_line_up_with_their_tensors(stub):
    tensors = [{"name": name, "datatype": "INT32", "shape": [1, 2]} for name in "ab"]
    reply = stub.ModelInfer(
        service_pb2.ModelInferRequest(
            model_name="pair",
            inputs=tensors,
            raw_input_contents=[np.int32([5, 5]).tobytes(), np.int32([1, 1]).tobytes()],
            outputs=[{"name": "difference"}, {"name": "sum"}],
        )
    )
    outputs = zip(reply.outputs, reply.raw_output_contents, strict=True)
    firsts = {output.name: np.frombuffer(raw, np.int32)[0] for output, raw in outputs}
    assert firsts == {"difference": 4, "sum": 6}


def test_a_repeated_layout_brings_its_own_id_and_data_and_is_still_checked(stub):
    for number in range(3):
        raw, request_id = np.int32([number] * 3).tobytes(), "é" * 100 * number
        reply = stub.ModelInfer(request(raw=[raw], id=request_id))
        assert (reply.id, reply.raw_output_contents) == (request_id, [raw])
    with pytest.raises(grpc.RpcError, match="takes 12 bytes, got 16"):
        stub.ModelInfer(request(raw=[bytes(16)]))


def test_more_calls_at_once_than_are_offered_each_get_their_own_answer(stub):
    raws = [np.int32([number] * 3).tobytes() for number in range(300)]
    calls = [stub.ModelInfer.future(request(raw=[raw])) for raw in raws]
    assert [call.result().raw_output_contents[0] for call in calls] == raws
    streamed = stub.ModelStreamInfer(request(raw=[raw]) for raw in raws)
    assert [each.infer_response.raw_output_contents[0] for each in streamed] == raws


@pytest.mark.parametrize("method", ["ModelInfer", "ServerMetadata", "NoSuchCall"])
def test_a_call_with_no_message_or_no_method_is_unimplemented(channel, method):
    with pytest.raises(grpc.RpcError) as raised:
        channel.stream_unary(f"/inference.GRPCInferenceService/{method}")(iter([]))
    assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_the_standard_health_service(channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING


def test_cuda_shared_memory_is_said_to_be_unsupported(stub):
    with pytest.raises(grpc.RpcError, match="CUDA shared memory is not supported") as raised:
        stub.CudaSharedMemoryRegister(service_pb2.CudaSharedMemoryRegisterRequest(name="r"))
    assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED


BURST = 1500  # past the number of unsent replies at which a stream is no longer read


def read_burst(server, messages, on_sent=lambda: None):
    """The stream stays open meanwhile, since its end would flush whatever had stalled."""
    all_read = threading.Event()

    def sending():
        yield from messages
        on_sent()
        all_read.wait()

    with grpc.insecure_channel(server.grpc_url) as channel:
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
            sending(), timeout=20
        )
        try:
            raws = [next(replies).infer_response.raw_output_contents[0] for _ in range(BURST)]
        finally:
            all_read.set()
        assert list(replies) == []
    return np.frombuffer(b"".join(raws), np.int32).tolist()


def test_a_burst_of_requests_on_a_stream_is_answered_in_order(fresh, gate):
    def release_all_replies_at_once():  # the others wait behind the first
        eventually(lambda: statistics.totals().successes == BURST - 1)
        time.sleep(0.25)  # for gRPC's own pings to end, since any write flushes a stalled reply
        gate.open.set()

    fresh.add("echo", lambda x: x, example=np.int32([[0]]))
    statistics = fresh._core._runtime.route("echo", None).statistics
    messages = [
        encode_request("echo" if n > 1 else "gate", "", {"x": np.int32([[n]])})
        for n in range(1, BURST + 1)
    ]
    assert read_burst(fresh, messages, release_all_replies_at_once) == [*range(1, BURST + 1)]


def test_a_burst_of_responses_on_a_stream_arrives_whole(fresh):
    def count(n):
        yield from np.arange(n.item(), dtype=np.int32)

    fresh.add("count", count, example=np.int32([1]))
    assert read_burst(fresh, [encode_request("count", "", {"n": np.int32([BURST])})]) == [
        *range(BURST)
    ]
