"""Nested numbers read as a grid give the same tensor, or the same error, as those read as lists."""

import json
import random

import numpy as np
import pytest

from workbench._base.errors import RequestError
from workbench._triton.protocol import json_values
from workbench._triton.protocol.limits import Limits
from workbench._triton.protocol.v1 import predict
from workbench._triton.protocol.v1.grid import Grid
from workbench._triton.tensors import TensorSpec

LIMITS = Limits(max_json_depth=4, max_tensor_bytes=64)


def outcome(loads, body, datatype):
    try:
        (array,) = predict.decode([TensorSpec("x", datatype, None)], loads(body), LIMITS).values()
    except RequestError as error:
        return str(error)
    return array.dtype, array.shape, array.tolist()


def test_a_picture_is_read_as_a_grid():
    picture = np.arange(24.0).reshape(1, 4, 6, 1)
    body = json.dumps({"signature_name": "s", "instances": picture.tolist()}, indent=1).encode()
    grid = predict.loads(body, Limits())["instances"]
    assert (grid.shape, grid.numbers) == ([1, 4, 6, 1], list(range(24)))


@pytest.mark.parametrize("datatype", ["FP32", "UINT8", "INT64", "FP16", "BOOL", "BYTES"])
def test_mistyped_grids_fare_as_lists_do(datatype):
    rng, grids = random.Random(0), 0
    for _ in range(1500):
        shape = [rng.choice([0, 1, 1, 1, 2, 2, 3]) for _ in range(rng.randint(1, 4))]
        numbers = rng.choices([0, 1, 7, 1.0, -2.5e-7, 300], [9, 9, 9, 1, 1, 1], k=np.prod(shape))
        nested = np.array(numbers, object).reshape(shape).tolist()
        body = bytearray(json.dumps({rng.choice(["instances", "inputs"]): nested}).encode())
        for _ in range(rng.choice([0, 1, 1, 2])):
            moved = body.pop(rng.randrange(10, len(body))) if rng.random() < 0.6 else None
            body.insert(rng.randrange(10, len(body)), moved or rng.choice(b'[],1 -e"'))
        body = bytes(body)
        grids += bool(Grid.of(body[body.find(b"[") : body.rfind(b"]") + 1], 3))
        quick = outcome(lambda text: predict.loads(text, LIMITS), body, datatype)
        assert quick == outcome(lambda text: json_values.loads(text, LIMITS, True), body, datatype)
    assert grids > 200
