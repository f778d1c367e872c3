"""The advice on a tensor that does not fit is followed, and must then work."""

import re

import numpy as np
import pytest
from tritonclient.http import InferInput

from workbench._base.errors import ModelError, RequestError
from workbench._triton.config import parse, set_field
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest


def config(size, dims, backend="python"):
    tensor = f'{{ name: "x" data_type: TYPE_FP32 dims: {dims} }}'
    return f'name: "m" backend: "{backend}" max_batch_size: {size} input {tensor} output {tensor}'


def send(text, x):
    Contract(parse(text)).accept(InferRequest("m", None, {"x": x}))


def refusal(text, x):
    with pytest.raises(RequestError) as failure:
        send(text, x)
    return str(failure.value)


def numbered(shape, dtype=np.float32):
    return np.arange(np.prod(shape), dtype=dtype).reshape(shape)


def followed(text, side, advice):
    """The config, changed as the advice says."""
    field, value = re.search(r"write (\w+): (\[.*?\]|\w+)", advice).groups()
    if field == "max_batch_size":
        return set_field(text, field, int(value))
    text = set_field(text, f"{side}[0].{field}", eval(value) if field == "dims" else value)
    return set_field(text, f"{side}[0].reshape.shape", []) if "shape: [ ]" in advice else text


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("size", "dims", "shape", "meant"),
    [
        (0, [1], (), lambda x: [x]),
        (4, [1], (), lambda x: [[x]]),
        (4, [1], (3,), lambda x: x[:, None]),
        (4, [3], (3,), lambda x: [x]),
        (0, [3], (1, 3), lambda x: x[0]),
        (4, [4, 5, 1], (2, 4, 5), lambda x: x[..., None]),
        (4, [4, 5], (2, 20), lambda x: x.reshape(2, 4, 5)),
        (4, [3, 4, 5], (2, 4, 5, 3), lambda x: np.moveaxis(x, -1, 1)),
        (4, [4, 5, 3], (2, 3, 4, 5), lambda x: np.moveaxis(x, 1, -1)),
        (4, [3, 4, 5], (4, 5, 3), lambda x: [np.moveaxis(x, -1, 0)]),
    ],
)
def test_the_client_line_sends_the_same_values_as_they_are_taken(size, dims, shape, meant, dtype):
    x = numbered(shape, dtype)
    line = refusal(config(size, dims), x).partition("In the client, write: ")[2]
    scope = {"InferInput": InferInput, "np": np, "x": x}
    eval(line, scope)  # tritonclient refuses a shape or a type that is not the array's
    sent = eval(line.partition("set_data_from_numpy")[2], scope)
    send(config(size, dims), sent)
    np.testing.assert_array_equal(sent, meant(x))


@pytest.mark.parametrize("shape", [(2, 5, 4), (2, 2, 10), (2, 4, 6)])
def test_no_line_is_given_that_would_scramble_the_values(shape):
    assert "InferInput" not in refusal(config(4, [4, 5]), numbered(shape))


@pytest.mark.parametrize(
    ("size", "dims", "x"),
    [
        (4, [-1, 3], numbered((2, 3))),
        (4, [1, 3], numbered((2, 3))),
        (4, [4, 3], numbered((2, 3))),
        (0, [3], numbered((20, 3))),
        (0, [1, 3], numbered((2, 3))),
        (0, [3], numbered(3, np.int64)),
    ],
)
def test_the_advised_config_takes_the_request_as_it_was(size, dims, x):
    text = config(size, dims)
    send(followed(text, "input", refusal(text, x)), x)


@pytest.mark.parametrize(("size", "dims"), [(4, [-1, 3]), (0, [3])])
def test_a_config_that_the_model_file_bears_out_is_not_blamed(size, dims):
    advice = refusal(config(size, dims, "onnxruntime"), numbered((2, 3)))
    assert not re.search("write (dims|max_batch_size)", advice)


@pytest.mark.parametrize(
    ("size", "dims", "given"),
    [
        (4, [-1, 3], numbered((2, 3))),
        (4, [1], numbered(2)),
        (0, [3], numbered((1, 3))),
        (0, [1], numbered(())),
        (4, [3], numbered((2, 3), np.int32)),
    ],
)
def test_the_advised_config_takes_the_output_as_it_was(size, dims, given):
    def check(text):
        return Contract(parse(text)).check_outputs({"x": given}, rows=2, required=["x"])

    with pytest.raises(ModelError) as failure:
        check(config(size, dims))
    answer = check(followed(config(size, dims), "output", str(failure.value)))
    assert answer["x"].ravel().tolist() == given.ravel().tolist()
