"""The same gRPC calls and streams to Triton and to the workbench."""

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.peers.repository import DATATYPES, MODELS
from tests.server.protocol.rig import sample
from workbench._triton.tensors import to_raw


def infer(model, tensors, shape=(1, 2), **fields):
    inputs = [
        {"name": name, "datatype": "INT32", "shape": shape, "contents": {"int_contents": values}}
        for name, values in tensors.items()
    ]
    return "ModelInfer", {"model_name": model, "inputs": inputs, **fields}


def pair(model="pair", a=(1, 2), **fields):
    return infer(model, {"a": a, "b": [3, 4]}, **fields)


def echo(datatype, raw=(), contents=None, **asked):
    return "ModelInfer", {
        "model_name": "echo",
        "inputs": [{"name": datatype, "datatype": datatype, "shape": [3], "contents": contents}],
        "outputs": [{"name": f"{datatype}_out", "parameters": asked}],
        "raw_input_contents": raw,
    }


ANSWERED = {
    **{f"{name} config": ("ModelConfig", {"name": name}) for name in MODELS},
    **{f"{name} metadata": ("ModelMetadata", {"name": name}) for name in MODELS},
    **{f"raw {t}": echo(t, [to_raw(sample(t))]) for t in DATATYPES.split()},
    "live": ("ServerLive", {}),
    "ready": ("ServerReady", {}),
    "model ready": ("ModelReady", {"name": "witness", "version": "3"}),
    "unknown model ready": ("ModelReady", {"name": "absent"}),
    "index of the ready": ("RepositoryIndex", {"ready": True}),
    "log settings": ("LogSettings", {}),
    "trace settings": ("TraceSetting", {}),
    "system regions": ("SystemSharedMemoryStatus", {}),
    "typed": pair(id="7"),
    "typed INT8": echo("INT8", contents={"int_contents": [-128, 0, 127]}),
    "typed BYTES": echo("BYTES", contents={"bytes_contents": [b"", b"\xff", b"a"]}),
    "outputs reversed": pair(outputs=[{"name": "difference"}, {"name": "sum"}]),
    "classes": echo("FP32", [to_raw(sample("FP32"))], classification={"int64_param": 2}),
    "parameters": infer(
        "witness",
        {"x": [1, 2]},
        model_version="1",
        parameters={"s": {"string_param": "t"}, "priority": {"uint64_param": 1}},
    ),
    "ensemble": pair("twice", outputs=[{"name": "sum"}]),  # several come in no set order
}
INVALID = "INVALID_ARGUMENT"
# Each with its code from Triton and from the workbench. Every intended difference is here.
REFUSED = {
    "unknown model": (pair("absent"), "NOT_FOUND", "NOT_FOUND"),
    "unknown version": (pair(model_version="2"), "NOT_FOUND", "NOT_FOUND"),
    "unknown model statistics": (("ModelStatistics", {"name": "absent"}), INVALID, INVALID),
    "version not a number": (pair(model_version="latest"), INVALID, INVALID),
    "unknown output": (pair(outputs=[{"name": "c"}]), INVALID, INVALID),
    "missing input": (infer("pair", {"a": [1, 2]}), INVALID, INVALID),
    "no data": (pair(a=[]), INVALID, INVALID),
    "no batch axis": (pair(shape=[2]), INVALID, INVALID),
    "short data": (echo("INT32", [bytes(8)]), INVALID, INVALID),
    "typed and raw": (pair(raw_input_contents=[bytes(8)] * 2), INVALID, INVALID),
    "wrong field": (echo("INT64", contents={"int_contents": [1, 2, 3]}), INVALID, INVALID),
    "the model refuses": (pair(a=[-1, 0]), INVALID, INVALID),
    "the model raises": (pair(a=[-2, 0]), "INTERNAL", "INTERNAL"),
    "decoupled": (infer("count", {"n": [1]}, [1]), "UNIMPLEMENTED", "UNIMPLEMENTED"),
    "load of an unknown model": (
        ("RepositoryModelLoad", {"model_name": "absent"}),
        "INTERNAL",
        INVALID,
    ),
    "300 for INT8": (echo("INT8", contents={"int_contents": [300, 0, 0]}), "OK", INVALID),
}


@pytest.fixture
def stubs(servers):
    theirs, ours = (grpc.insecure_channel(server.grpc) for server in servers)
    with theirs, ours:
        yield [service_pb2_grpc.GRPCInferenceServiceStub(channel) for channel in (theirs, ours)]


def ask(stub, method, fields):
    message = getattr(service_pb2, f"{method}Request")(**fields)
    return getattr(stub, method).future(message, timeout=60)


@pytest.mark.parametrize("name", ANSWERED)
def test_the_replies_are_equal(stubs, name):
    theirs, ours = (MessageToDict(ask(stub, *ANSWERED[name]).result()) for stub in stubs)
    assert ours == theirs


@pytest.mark.parametrize("name", REFUSED)
def test_the_code_of_a_refusal(stubs, name):
    request, *codes = REFUSED[name]
    outcomes = [ask(stub, *request) for stub in stubs]
    assert [each.code().name for each in outcomes] == codes, [each.details() for each in outcomes]


def count(n, **fields):
    return infer("count", {"n": [n]}, [1], model_version="1", id=f"count to {n}", **fields)


def in_sequence(model, key, place):
    parameters = {
        "sequence_id": {"int64_param": key},
        "sequence_start": {"bool_param": "start" in place},
        "sequence_end": {"bool_param": "end" in place},
    }
    return infer(model, {"x": [len(place)]}, [1, 1], id=f"{key} {place}", parameters=parameters)


def interleaved(model, one, two, three):
    places = [(one, "start"), (two, "start"), (one, ""), (three, "start end"), (two, "end")]
    return [in_sequence(model, *place) for place in [*places, (one, "end")]]


WITH_FLAG = {"parameters": {"triton_enable_empty_final_response": {"bool_param": True}}}
STREAMS = {
    "plain": [pair(id="1"), pair("twice", outputs=[{"name": "sum"}]), pair(id="3")],
    "errors between answers": [pair(id="1"), pair("absent"), pair(a=[-1, 0]), pair(id="4")],
    "decoupled": [count(3)],
    "decoupled with its final flag": [count(2, **WITH_FLAG)],
    "decoupled with no response": [count(0, **WITH_FLAG)],
    "decoupled error": [count(-1)],
    "direct sequences": interleaved("direct", 1, 2, 3),
    "oldest sequences": interleaved("oldest", 4, 5, 6),
}


@pytest.mark.parametrize("name", STREAMS)
def test_the_streams_are_equal(stubs, name):
    messages = [service_pb2.ModelInferRequest(**fields) for _, fields in STREAMS[name]]
    theirs, ours = (
        [
            "an error" if reply.error_message else MessageToDict(reply)
            for reply in stub.ModelStreamInfer(iter(messages), timeout=60)
        ]
        for stub in stubs
    )
    assert ours == theirs
    assert ours
