"""A contract says the same of a model, whether it comes from a config or from metadata."""

import pytest

from workbench._triton.config import parse
from workbench._triton.config.contract import Contract


def metadata(*shapes):
    inputs = [{"name": f"x{n}", "datatype": "FP32", "shape": s} for n, s in enumerate(shapes)]
    return {"name": "m", "inputs": inputs}


def test_a_config_and_its_metadata_give_the_same_inputs():
    text = 'max_batch_size: 4 input { name: "x0" data_type: TYPE_FP32 dims: 3 optional: true }'
    served = {"max_batch_size": 4, "input": [{"name": "x0", "optional": True}]}
    assert Contract.from_metadata(metadata([-1, 3]), served).inputs == Contract(parse(text)).inputs


@pytest.mark.parametrize(
    ("shapes", "config", "batched"),
    [
        ([[-1, 3], [-1]], {}, True),
        ([[-1, 3], [3]], {}, False),
        ([[]], {}, False),
        ([[-1, 3]], {"max_batch_size": 0}, False),
    ],
)
def test_without_a_config_variable_first_axes_mean_batched(shapes, config, batched):
    assert Contract.from_metadata(metadata(*shapes), config).batched == batched


@pytest.mark.extra("sklearn", "pandas")
def test_columns_with_the_default_names_are_matched_by_name():
    import pandas

    frame = pandas.DataFrame({"x1": [2.0], "x0": [1.0]})
    tensors = [{"name": "table", "datatype": "FP32", "shape": [-1, 2]}]
    contract = Contract.from_metadata({"inputs": tensors}, {"backend": "sklearn"})
    assert contract.to_tensors(frame)["table"].tolist() == [[1, 2]]
