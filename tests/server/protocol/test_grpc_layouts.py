"""A remembered gRPC request must decode exactly as it would the first time."""

from multiprocessing import shared_memory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import ModelInferRequest

from workbench._base.errors import WorkbenchError
from workbench._triton.protocol import grpc_infer
from workbench._triton.protocol.grpc_layouts import Layouts
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.shared_memory import SharedMemory


def tensor(name, datatype, shape, **fields):
    return {"name": name, "datatype": datatype, "shape": shape, **fields}


PAIR = [tensor("a", "INT16", [1, 2]), tensor("b", "UINT8", [2, 2])]
TOP_THREE = {"name": "y", "parameters": {"classification": {"int64_param": 3}}}
FIELDS = [
    {"inputs": PAIR},
    {"inputs": PAIR, "parameters": {"priority": {"int64_param": 2}}},
    {"inputs": PAIR, "outputs": [TOP_THREE]},
    {"inputs": PAIR, "model_name": "other", "model_version": "2"},
    {"inputs": [tensor("a", "BF16", [2]), tensor("b", "FP32", [])]},
    {"inputs": [tensor("empty", "FP32", [0, 3]), tensor("b", "INT64", [1])]},
    {"inputs": [tensor("a", "INT8", [1], contents={"int_contents": [7]})]},
    {"inputs": [tensor("text", "BYTES", [1])]},
]
RAWS = [[b"abcd", b"efgh"], [bytes(4)] * 2, [b"", bytes(8)], [bytes(4)] * 3, [b"\4\0\0\0text"], []]
requests = st.tuples(*map(st.sampled_from, (["", "1", "é"], FIELDS, RAWS)))


def message(request_id, fields, raws):
    return ModelInferRequest(id=request_id, raw_input_contents=raws, **fields)


def outcome(decode, *arguments):
    try:
        request = decode(*arguments)
    except WorkbenchError as error:
        return str(error)
    inputs = {name: (x.dtype, x.shape, x.tolist()) for name, x in request.inputs.items()}
    return request.model, request.version, inputs, request.id, request.outputs, request.parameters


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(requests, min_size=10, max_size=30))
def test_any_series_of_requests_decodes_as_each_would_alone(series):
    means = SharedMemory(False), Limits()
    layouts = Layouts(*means)
    for sent in series * 2:
        alone = outcome(grpc_infer.decode, message(*sent), sent[2], *means)
        assert outcome(layouts.decode, message(*sent)) == alone


def test_a_new_id_and_new_tensors_need_no_checking(monkeypatch):
    layouts = Layouts(SharedMemory(False), Limits())
    layouts.decode(message("1", FIELDS[1], [bytes(4)] * 2)).parameters.clear()
    monkeypatch.delattr(grpc_infer, "decode")
    second = layouts.decode(message("22", FIELDS[1], [b"\0\1\2\3", b"\4\5\6\7"]))
    assert (second.id, second.parameters) == ("22", {"priority": 2})
    np.testing.assert_array_equal(second.inputs["a"], [[0x100, 0x302]])
    np.testing.assert_array_equal(second.inputs["b"], [[4, 5], [6, 7]])


def test_a_region_is_looked_up_each_time():
    shared, region = SharedMemory(True), shared_memory.SharedMemory(create=True, size=8)
    try:
        shared.register("out", f"/{region.name}", 0, 8)
    finally:
        region.close()
        region.unlink()
    place = {
        "shared_memory_region": {"string_param": "out"},
        "shared_memory_byte_size": {"int64_param": 8},
    }
    sent = "", {"inputs": PAIR, "outputs": [{"name": "y", "parameters": place}]}, RAWS[0]
    layouts = Layouts(shared, Limits())
    layouts.decode(message(*sent))
    shared.unregister("out")
    with pytest.raises(WorkbenchError, match="'out'"):
        layouts.decode(message(*sent))
