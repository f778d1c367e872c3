"""The check that a saved or converted model answers as its original does."""

import numpy as np
import pytest

from workbench._models.loading.agreement import DisagreementError, accepted_inputs, check_agreement
from workbench._triton.tensors import TensorSpec

X = np.float32([[1, 2], [3, 4]])
NAN = np.full_like(X, np.nan)


def compare(expected, actual, **options):
    return check_agreement(
        lambda _: {"y": expected}, lambda _: {"y": actual}, [{"x": X}], **options
    )


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        (X, 1.01 * X, "'y' differs by 0.04 for a batch of 2"),
        (X, X.ravel(), r"has the shape \[4\], not \[2,2\]"),
        (X, NAN, "differs by inf"),
        (NAN, X, "differs by inf"),
        (np.int16([1000]), np.int16([1001]), "differs by 1"),
    ],
)
def test_a_difference_beyond_rounding_is_refused(expected, actual, message):
    with pytest.raises(DisagreementError, match=message):
        compare(expected, actual)


def test_half_precision_and_a_reshape_are_allowed_for():
    assert compare(X, 1.01 * X, half_precision=True).max_difference == pytest.approx(0.04, 1e-3)
    assert compare(np.float16(X), np.float16(1.01 * X)).compared == {"y"}
    assert compare(X, X.ravel(), reshaped=True).compared == {"y"}


def test_random_and_nan_outputs_are_named_and_the_others_still_compared():
    random = np.random.default_rng(0)

    def model(inputs):
        return {"noise": random.random(3), "nan": NAN, "y": inputs["x"]}

    agreement = check_agreement(model, model, [{"x": X}])
    assert (agreement.compared, agreement.unchecked) == ({"y"}, {"noise", "nan"})
    with pytest.raises(DisagreementError, match="'y' differs"):
        check_agreement(model, lambda inputs: model({"x": -inputs["x"]}), [{"x": X}])


def test_a_free_axis_gets_a_size_that_the_model_takes():
    specs = [TensorSpec("x", "FP32", (-1, -1))]
    inputs = accepted_inputs(lambda inputs: {"y": inputs["x"] @ np.ones(224)}, specs, 5)
    assert inputs["x"].shape == (5, 224)
