"""Valid requests and configs, damaged at random: no fault of the server's own, and no hang.

WORKBENCH_FUZZ_CASES sets how many cases each target gets.
"""

import gzip
import json
import logging
import os
import random
import re
import socket
from functools import partial

import grpc
import numpy as np
import pytest

from tests.server.protocol import rig
from tests.server.protocol.rig import Wire, tensor
from workbench._base.errors import WorkbenchError
from workbench._notebook.panels.config import ConfigPanel
from workbench._triton.client import http
from workbench._triton.client.grpc import encode_request

CASES = int(os.environ.get("WORKBENCH_FUZZ_CASES", "100"))
TYPES = ["FP32", "INT8", "UINT64", "BOOL", "BYTES"]
PIECES = [
    *rb"""0 -1 1.5 1e999 NaN -0 255 65536 2147483647 4294967296 9223372036854775807 null true
    18446744073709551616 [] {} [[ ]] { } < > : , " ' "" \ \ud800 \u0000 \x \777 # .. / % %ff
    FP16 BYTES TYPE_STRING KIND_GPU b64""".split(),
    *(b"\0", b"\xff", b"\r\n", b"\xef\xbb\xbf", b"\xc2\xa0", b"\xc2\xb2", b"9" * 5000, b"[" * 2000),
]
WORD = re.compile(rb"[\w.-]+|[^\w\s]")


def damaged(draw, seeds):
    """Half of the changes replace a whole word, so that many cases get past the parser."""
    data = bytearray(draw.choice(seeds))
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        start = draw.randrange(len(data) + 1)
        end = start + draw.choice([0, 1, 1, 8, 40])
        other = draw.choice(seeds)
        pieces = [draw.choice(PIECES), draw.choice(WORD.findall(other))]
        if draw.random() < 0.5 and (words := list(WORD.finditer(bytes(data)))):
            start, end = draw.choice(words).span()
        else:
            pieces += [b"", draw.randbytes(1), other[draw.randrange(len(other)) :][:30]]
        data[start:end] = draw.choice(pieces)
    return bytes(data)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    rig.store_doubler(repository, config="max_batch_size: 4")
    with rig.start(repository) as server:
        for datatype in TYPES:
            server.add(datatype, lambda x: x, example=rig.sample(datatype))
        yield server


@pytest.fixture
def fuzz(request, caplog):
    def fuzz(seeds, attempt):
        draw, outcomes = random.Random(request.node.name), set()
        for _ in range(CASES):
            case = damaged(draw, seeds)
            try:
                outcomes.add(attempt(case))
                assert not [r for r in caplog.records if r.levelno >= logging.ERROR and r.exc_info]
            except BaseException as error:
                error.add_note(f"the case was {case!r:.3000}")
                raise
        return outcomes

    return fuzz


def json_bodies(route):
    for datatype in TYPES:
        data = [["a", "é", ""]] if datatype == "BYTES" else rig.sample(datatype).tolist()
        asked = [{"name": "output", "parameters": {"classification": 1, "binary_data": True}}]
        options = {"id": "a", "parameters": {"priority": 1, "timeout": 10**9}}
        bodies = {
            "infer": [{"inputs": [tensor("x", data, datatype)], **options}],
            "generate": [{"x": data, **options}],
            ":predict": [
                {"instances": data},
                {"inputs": {"x": data}, "signature_name": "serving_default"},
                {"instances": [{"x": [{"b64": "YQ=="}] * 3}]},
            ],
        }
        bodies["infer"].append(bodies["infer"][0] | {"outputs": asked})
        for body in bodies[route]:
            yield f"{datatype}\n{json.dumps(body)}".encode()


def status_of(wire, path, body, headers=b""):
    head = b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n%s\r\n" % (path, len(body), headers)
    wire.send(head + body)
    reply = wire.reply()
    assert reply.status in (200, 400, 404), reply.body
    assert reply.status == 200 or reply.json["error"]
    return reply.status


def split(case):
    """A case's first line names its model."""
    model, _, rest = case.partition(b"\n")
    return (model if model.decode("latin-1") in TYPES else b"FP32"), rest


@pytest.mark.parametrize("route", ["infer", "generate", ":predict"])
def test_json_bodies(target, fuzz, route):
    path = b"/v1/models/%s:predict" if route == ":predict" else f"/v2/models/%s/{route}".encode()

    def attempt(case):
        model, body = split(case)
        return status_of(wire, path % model, body)

    with Wire(target.http_url) as wire:
        assert fuzz(list(json_bodies(route)), attempt) >= {200, 400}


def test_binary_bodies(target, fuzz):
    def attempt(case):
        model, body = split(case)
        length = b"Inference-Header-Content-Length: %d\r\n" % (body.find(b"true}}") + 6)
        return status_of(wire, b"/v2/models/%s/infer" % model, body, length)

    bodies = {name: http.encode_request({"x": rig.sample(name)}, binary=True)[1] for name in TYPES}
    with Wire(target.http_url) as wire:
        seeds = [b"%s\n%s" % (name.encode(), body) for name, body in bodies.items()]
        assert fuzz(seeds, attempt) >= {200, 400}


def test_whole_http_messages(target, fuzz):
    body = json.dumps(rig.pair_request()).encode()
    packed, start = gzip.compress(body, mtime=0), f"POST {rig.INFER} HTTP/1.1\r\n".encode()
    seeds = [
        rig.post(rig.INFER, rig.pair_request(), "Expect: 100-continue", "Host: localhost:1") * 2,
        rig.post(rig.INFER, {}, "Connection: Upgrade", "Upgrade: h2c", "Accept-Encoding: gzip;q=1"),
        start + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body),
        start + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(packed), packed),
        b"GET /v2/models/pair/versions/1/stats HTTP/1.1\r\nHost: [::1]\r\n\r\n",
        b"GET /v1/models/pair/versions/1/metadata HTTP/1.1\r\n\r\n",
        rig.post("/v2/models/pair/trace/setting", {"trace_rate": "1", "trace_level": ["OFF"]}),
    ]

    def attempt(case):
        with Wire(target.http_url) as wire:
            wire.send(case)
            wire.socket.shutdown(socket.SHUT_WR)
            replies = wire.file.read()
        assert b"HTTP/1.1 500" not in replies, replies
        return replies[9:12]

    assert fuzz(seeds, attempt) >= {b"200", b"400"}


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_grpc_messages(target, fuzz, method):
    messages = [encode_request(name, "1", {"x": rig.sample(name)}) for name in TYPES]
    messages[0].outputs.add(name="output").parameters["classification"].int64_param = 2
    messages[1].ClearField("raw_input_contents")
    messages[1].inputs[0].contents.int_contents.extend([1, 2, 3])
    path = f"/inference.GRPCInferenceService/{method}"

    def attempt(case):
        if method == "ModelStreamInfer":
            (reply,) = channel.stream_stream(path)(iter([case]), timeout=60)
            return "INVALID_ARGUMENT" if reply.startswith(b"\n") else "OK"  # the error's field
        return channel.unary_unary(path).future(case, timeout=60).code().name

    with grpc.insecure_channel(target.grpc_url) as channel:
        seeds = [message.SerializeToString(deterministic=True) for message in messages]
        assert fuzz(seeds, attempt) - {"NOT_FOUND"} == {"OK", "INVALID_ARGUMENT"}


TENSORS = b"""name: "double"  # a comment
backend: "onnxruntime"
max_batch_size: 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ 3 ] reshape { shape: [ 3 ] } } ]
output { name: 'y', data_type: TYPE_FP32, dims: 3 }
"""
CONFIGS = [
    TENSORS + rest
    for rest in (
        b"instance_group [ { count: 2 kind: KIND_CPU } ] version_policy { all {} }",
        b"""dynamic_batching { preferred_batch_size: [ 2, 4 ] max_queue_delay_microseconds: 100
        priority_levels: 2 default_priority_level: 1
        default_queue_policy { max_queue_size: 4 } }""",
        b"""parameters { key: "intra_op_thread_count" value { string_value: "1" } }
        model_warmup { name: "w" batch_size: 1 count: 1
        inputs { key: "x" value { data_type: TYPE_FP32 dims: 3 zero_data: true } } }""",
        b"sequence_batching { oldest { max_candidate_sequences: 4 } } response_cache {}",
    )
]


def test_the_config_editor(target, fuzz):
    """Each action of the panel gives a result or a message, and Apply never costs the model."""
    model = target["double"]
    panel = ConfigPanel(model)

    def attempt(case):
        text, stored = case.decode(errors="replace"), model.config_text
        actions = [
            partial(panel._on_check, text, stored),
            partial(panel._on_words, text),
            partial(panel._on_fix_all, text),
            partial(panel._on_tune, text, {"max_batch_size": 4, "instance_count": 1}),
            partial(panel._on_apply, text, stored, overwrite=False),
        ]
        for action in actions:
            try:
                action()
                applied = True
            except WorkbenchError as error:
                assert error.__cause__ is None or isinstance(error.__cause__, WorkbenchError)
                applied = False
        assert applied or model.config_text == stored
        assert model.state == "READY"
        return applied

    try:
        assert fuzz(CONFIGS, attempt) == {True, False}
    finally:
        panel.close()
    model.apply(CONFIGS[0].decode())
    assert model.infer(np.ones((1, 3), np.float32))["y"].tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(
    ("dims", "count", "phrase"), [(3_000_000_000, 1, "check its dims"), (3, 99_999, "up to 10000")]
)
def test_a_warm_up_beyond_reason_is_refused_before_it_runs(target, dims, count, phrase):
    model = target["FP32"]
    x = f'key: "x" value {{ data_type: TYPE_FP32 dims: {dims} zero_data: true }}'
    sample = f'model_warmup {{ name: "w" batch_size: 1 count: {count} inputs {{ {x} }} }}'
    with pytest.raises(WorkbenchError, match=f"sample 'w'.*{phrase}"):
        model.apply(model.config_text.replace("[ 3 ]", "[ -1 ]") + sample)
