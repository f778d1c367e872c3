import ml_dtypes
import numpy as np
import pytest

from workbench._debug.tensor_display import summary, whole_text
from workbench._triton.client import InferResult


def test_a_short_form_keeps_the_whole_part_of_a_number():
    values = np.float32([12345, -9999.6, 0.123456, 1e20, np.nan])
    shown = "12345, -10000, 0.1235, 1e+20, NaN"
    assert summary(values) == shown
    assert shown in repr(InferResult({"y": values}, "model", 1, 0))


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (np.float32([[0.1, 12345.5], [np.nan, 2]]), "[[0.1, 12345.5],\n [nan, 2.0]]"),
        (np.array([1.5], ml_dtypes.bfloat16), "[1.5]"),
        (np.array(2**63 - 1), "[9223372036854775807]"),
        (np.zeros((0, 3)), "[]"),
        (np.array([[b"two\nlines"]], object), "two\nlines"),
        (np.array(["é".encode(), b'"'], object), '["é", "\\""]'),
    ],
)
def test_the_whole_text_leaves_nothing_out(array, text):
    assert whole_text(array) == text
