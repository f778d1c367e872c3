"""Whatever a client sends to /v1, the answer is not the server's own fault."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.protocol.rig import call
from tests.server.protocol.test_any_request import seeded
from tests.server.v1.test_simple import picture
from workbench._base.errors import RequestError
from workbench._triton.protocol import json_values
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.v1 import images, values
from workbench._triton.tensors import DTYPES, TensorSpec

words = st.sampled_from(["x", "a", "b", "b64", "", "\0", "\ud800", "語", "aGk=", "serving_default"])
numbers = st.sampled_from([0, 1, -1, 1.0, 0.5, 300, 2**31, 2**64, 10**400, 1e308, float("nan")])
scalars = st.none() | st.booleans() | numbers | words
anything = st.recursive(
    scalars, lambda part: st.lists(part, max_size=3) | st.dictionaries(words, part), max_leaves=5
)
rows = st.lists(scalars, min_size=3, max_size=3) | scalars.map(lambda item: [item] * 3)
tensors = st.lists(rows, max_size=2) | anything
features = st.dictionaries(st.sampled_from("xxab"), rows | anything, max_size=2)


@settings(seeded, max_examples=200)
@given(
    model=st.sampled_from([*DTYPES, "pair", "double", "default"]),
    route=st.sampled_from(["instances", "inputs", "data", "classify", "regress"]),
    content=tensors | features | st.lists(features, max_size=2),
    others=st.dictionaries(
        st.sampled_from(["signature_name", "context", "model_version", "model_name"]),
        anything,
        max_size=1,
    ),
)
def test_any_json(common, model, route, content, others):
    on_examples = route in ("classify", "regress")
    path = "/" if route == "data" else f"/v1/models/{model}:{route if on_examples else 'predict'}"
    body = {"model_name": model, "examples" if on_examples else route: content, **others}
    reply = call(common.http_url, "POST", path, body)
    assert reply.status in (200, 400), reply.body


@settings(seeded, max_examples=150)
@given(
    datatype=st.sampled_from([name for name in DTYPES if "INT" in name]),
    edge=st.sampled_from(["min", "max"]),
    step=st.integers(-2, 2) | st.sampled_from([2**32, 2**64, -(2**64)]),
    spelling=st.sampled_from(["{}", "{}.0", "{}e0"]),
)
def test_an_integer_arrives_exactly_or_is_refused(datatype, edge, step, spelling):
    limits = np.iinfo(DTYPES[datatype])
    number = getattr(limits, edge) + step
    sent = json_values.loads(f'{{"x": [0, {spelling.format(number)}]}}'.encode())["x"]
    try:
        assert values.read(TensorSpec("x", datatype, None), sent, Limits()).tolist() == [0, number]
    except RequestError:
        is_exact = spelling == "{}" or abs(number) < 2**53
        assert not (is_exact and limits.min <= number <= limits.max)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@settings(seeded, max_examples=120)
@given(
    kind=st.sampled_from(["PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "PPM"]),
    damage=st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=2)), max_size=2),
    shape=st.none() | st.lists(st.sampled_from([-1, 1, 2, 3, 5, 6, 30]), max_size=5).map(tuple),
    sizes=st.sampled_from(["", "", "", "0", "90", "1,30", "-1", "x"]),
    count=st.integers(1, 2),
)
def test_any_form(kind, damage, shape, sizes, count):
    head = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    body = bytearray((head + picture(kind=kind) + b"\r\n") * count + b"--b--\r\n")
    for at, written in damage:
        body[at : at + 1] = written
    try:
        _, files = images.read_form(b"multipart/form-data; boundary=b", bytes(body))
        spec = TensorSpec("x", "FP32", shape)
        tensor = images.decode([spec], files, sizes, Limits(max_image_pixels=10_000))["x"]
    except RequestError:
        return
    assert tensor.dtype == np.float32
    assert 0 <= tensor.min() <= tensor.max() <= 255
