"""Whatever a client sends, the answer is not the server's own fault."""

import json

import grpc
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.server.protocol.rig import call
from workbench._triton.tensors import DTYPES

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
WORDS = """x output id inputs parameters priority timeout sequence_id sequence_start ready config
    binary_data binary_data_size binary_data_output classification shared_memory_region file:1/a
    trace_level trace_rate log_info log_format key byte_size""".split()  # noqa: SIM905
words = st.sampled_from(WORDS)
sizes = st.sampled_from([0, 1, 3, -1, 2**31, 2**63 - 1])
texts = words | st.sampled_from(["", "\0", "\ud800", "{}", "..", "語"])
scalars = st.none() | st.booleans() | sizes | st.just(10**30) | st.floats() | texts
anything = st.recursive(
    scalars, lambda part: st.lists(part, max_size=3) | st.dictionaries(words, part), max_leaves=4
)
parameters = st.dictionaries(words, scalars, max_size=2)
datatypes = st.sampled_from(list(DTYPES))
shapes = st.just([1, 3]) | st.lists(sizes, max_size=3)


@st.composite
def spoiled_bodies(draw):
    """A valid request with one or two of its fields replaced."""
    datatype = draw(datatypes)
    element = {"BYTES": "a", "BOOL": True}.get(datatype, 1)
    tensor = {"name": "x", "datatype": datatype, "shape": [1, 3], "data": [element] * 3}
    output = {"name": "output"}
    body = {"inputs": [tensor], "outputs": [output]}
    places = [(tensor, key) for key in (*tensor, "parameters")]
    places += [(body, key) for key in (*body, "id", "parameters")] + [(output, "parameters")]
    for owner, key in draw(st.lists(st.sampled_from(places), min_size=1, max_size=2)):
        likely = {"shape": shapes, "data": st.lists(scalars, min_size=3, max_size=3)}
        owner[key] = draw(likely.get(key, parameters) | anything)
    return datatype, body


@settings(seeded, max_examples=400)
@given(spoiled_bodies())
def test_infer_over_http(common, spoiled):
    model, body = spoiled
    reply = call(common.http_url, "POST", f"/v2/models/{model}/infer", body)
    assert reply.status in (200, 400), reply.body


@seeded
@given(datatypes, shapes, st.binary(max_size=24), st.none() | sizes, st.none() | sizes)
def test_binary_over_http(common, datatype, shape, raw, size, length):
    announced = {"binary_data_size": len(raw) if size is None else size}
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "parameters": announced}
    head = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": len(head) if length is None else length}
    reply = call(common.http_url, "POST", f"/v2/models/{datatype}/infer", head + raw, headers)
    assert reply.status in (200, 400), reply.body


ROUTES = """models/FP32/generate models/BYTES/generate_stream repository/index logging
    repository/models/sent/load repository/models/%00/load repository/models/%2e%2e/load
    repository/models/absent/unload trace/setting systemsharedmemory/region/r/register"""


@settings(seeded, max_examples=300)
@given(
    route=st.sampled_from(ROUTES.split()),
    body=st.dictionaries(words, anything, max_size=2) | parameters.map(lambda p: {"parameters": p}),
)
def test_the_other_routes(fresh, route, body):
    reply = call(fresh.http_url, "POST", f"/v2/{route}", body)
    assert reply.status in (200, 400, 404), reply.body


choices = st.sampled_from(
    [
        {},
        {"bool_param": True},
        {"int64_param": -1},
        {"uint64_param": 2**64 - 1},
        {"string_param": ""},
    ]
)
grpc_parameters = st.dictionaries(words, choices, max_size=1)
contents = st.none() | st.sampled_from(
    [{"int_contents": [1, -1, 2**31 - 1]}, {"bytes_contents": [b"", b"\xff", b"a"]}]
)


@settings(seeded, max_examples=200)
@given(datatypes, shapes, contents, st.lists(st.binary(max_size=12), max_size=1), grpc_parameters)
def test_infer_over_grpc(common, datatype, shape, contents, raw, parameters):
    message = service_pb2.ModelInferRequest(
        model_name=datatype,
        inputs=[{"name": "x", "datatype": datatype, "shape": shape, "contents": contents}],
        outputs=[{"name": "output", "parameters": parameters}],
        raw_input_contents=raw,
        parameters=parameters,
    )
    with grpc.insecure_channel(common.grpc_url) as channel:
        outcome = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(message)
        assert outcome.code().name in ("OK", "INVALID_ARGUMENT"), outcome.details()
