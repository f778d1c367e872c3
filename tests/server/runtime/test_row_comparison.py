"""The comparison of rows alone and together: neither blind to a leak nor startled by rounding."""

import itertools

import numpy as np
import pytest

from workbench._base.errors import ModelError
from workbench._models.loading.row_check import Rows, compare_rows
from workbench._triton.tensors import TensorSpec

WEIGHTS = np.random.default_rng(0).normal(size=(6, 5))


def verdict(function, datatype="FP32", shape=(-1, 6), example=None, names="x"):
    def run(rows):
        try:
            with np.errstate(all="ignore"):
                y = function(*(np.concatenate([row[name] for row in rows]) for name in names))
        except (ValueError, IndexError) as error:
            raise ModelError(str(error)) from error
        return [{"y": y[index : index + 1]} for index in range(len(rows))]

    return compare_rows(run, [TensorSpec(name, datatype, shape) for name in names], example)


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def quantised(x):
    step = np.abs(x).max() / 127
    return np.round(x / step) * step


def rounded_by_size(x):
    """As a runtime that has another kernel for each size of batch."""
    return (x @ WEIGHTS * (1 + 20 * np.finfo(x.dtype).eps * (len(x) > 1))).astype(x.dtype)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(),
        lambda x: softmax(x, 0),
        lambda x: np.cumsum(x, 0),
        lambda x: np.cumsum(x[::-1], 0)[::-1],
        lambda x: np.sort(x, 0),
        lambda x: x / len(x),
        lambda x: x + np.arange(len(x))[:, None],
        lambda x: x / 255 if x.max() > 1 else x,  # only beside a row of another range
        lambda x: x / 255 if x.max() > 200 else x,
        lambda x: np.where(np.isnan(x), np.nanmean(x), x),
        lambda x: np.zeros_like(x) if np.isnan(x).any() else x,
        lambda x: x + 1e-5 * x.mean(0),  # far less than rounding may be across sizes
        lambda x: 1e5 + x - x.mean(),
        lambda x: 1e-12 * (x - x.mean()),
        lambda x: np.tanh(50 * (x + x.mean(0))),  # saturates on most rows
        lambda x: np.log(x - x.mean()),  # often NaN
        lambda x: (x > x.mean()).astype(np.int64),
        quantised,
    ],
)
def test_rows_that_affect_each_other_are_found(function):
    assert verdict(function).rows is Rows.DEPENDENT


@pytest.mark.parametrize(
    ("function", "datatype"),
    [
        (lambda x: softmax(x @ WEIGHTS, 1), "FP32"),
        (lambda x: (x @ WEIGHTS).argmax(1), "FP32"),
        (lambda x: x - x.mean(1, keepdims=True), "FP64"),
        (np.log, "FP32"),
        (np.asarray_chkfinite, "FP32"),  # refuses a NaN, alone too
        (np.exp, "FP16"),  # overflows on some
        (rounded_by_size, "FP32"),
        (rounded_by_size, "FP16"),
        (lambda x: x * 2, "BF16"),
        (lambda ids: WEIGHTS[:2][ids], "INT64"),  # takes only 0 and 1
        (np.logical_not, "BOOL"),
        (lambda x: x + b"!", "BYTES"),
    ],
)
def test_independent_rows_pass(function, datatype):
    assert verdict(function, datatype).rows is Rows.INDEPENDENT


def test_ids_text_and_a_second_input_show_a_leak():
    assert verdict(lambda ids: np.cumsum(WEIGHTS[:2][ids], 0), "INT32").rows is Rows.DEPENDENT
    assert verdict(lambda x: x // 2 if x.max() > 200 else x, "UINT8").rows is Rows.DEPENDENT
    assert verdict(lambda x: x + x[:1], "BYTES").rows is Rows.DEPENDENT
    assert verdict(lambda x, z: x + z.max(0), names="xz").rows is Rows.DEPENDENT


def test_other_sizes_are_tried_for_a_variable_axis():
    assert verdict(lambda x: x.reshape(len(x), 14, 16), shape=(-1, -1)).independent


def test_an_example_lets_a_particular_model_be_tested():
    def lookup(x):
        return np.array([[b"cat", b"dog"].index(word) for word in x[:, 0]])

    assert verdict(lookup, "BYTES", (-1, 1)).rows is Rows.UNTESTED
    example = {"x": np.array([[b"cat"], [b"dog"]], object)}
    assert verdict(lookup, "BYTES", (-1, 1), example).independent


def test_what_cannot_be_told_is_not_called_independent():
    random, count = np.random.default_rng(0), itertools.count()
    assert verdict(lambda x: x + random.random(x.shape)).rows is Rows.UNSTEADY
    assert verdict(lambda x: x * 0 + next(count)).rows is Rows.UNSTEADY
    assert verdict(lambda x: x.reshape(1, 6)).rows is Rows.FAIL_TOGETHER
    for blind in (np.zeros_like, lambda x: x * np.nan, lambda x: x[:, 9]):
        assert verdict(blind).rows is Rows.UNTESTED


def test_a_huge_row_is_never_made():
    assert "over 32 MiB" in verdict(np.negative, shape=(-1, 1 << 40)).reason
