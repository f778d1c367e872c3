"""Large tensors are used where they lie: in their message, and in a model's shared memory."""

import numpy as np
import pytest

from tests.models.backends.serving import tensor, version_folder
from workbench._models.backends.arrays import ArrayInstance
from workbench._triton.config import ModelConfig
from workbench._triton.messages import InferRequest

SIZE = 100_000
KEEPS_INPUTS = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    kept = []

    def execute(self, requests):
        x = pb_utils.get_input_tensor_by_name(requests[0], "x").as_numpy()
        x += 1
        self.kept.append(x)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", sum(self.kept))])]
"""


def answer(triton, client, model, x, request_id=""):
    return client.infer(model, triton.inputs(x=x), request_id=request_id).as_numpy("y")


def test_a_python_model_may_change_and_keep_its_inputs(fresh, triton):
    tensors = tensor("input", "x", SIZE, "INT32") + tensor("output", "y", SIZE, "INT32")
    config = f'backend: "python" instance_group {{ kind: KIND_CPU count: 1 }} {tensors}'
    (version_folder(fresh, config) / "model.py").write_text(KEEPS_INPUTS)
    fresh.load("m")
    client, total = triton(fresh), 0
    for turn in range(50):  # more than the shared memory lends
        x = np.arange(turn, turn + SIZE, dtype=np.int32)
        total += x + 1
        np.testing.assert_array_equal(answer(triton, client, "m", x, "a" * (turn % 4)), total)


@pytest.mark.parametrize("offset", range(4))
def test_a_runtime_gets_aligned_inputs(offset):
    class Echo(ArrayInstance):
        def execute(self, inputs):
            return inputs

    x = np.frombuffer(bytes(offset) + np.arange(8, dtype=np.int32).tobytes(), np.int32, -1, offset)
    gathered = Echo(ModelConfig()).gather([InferRequest("m", None, {"x": x})])["x"]
    assert gathered.flags.aligned
    assert gathered.tolist() == list(range(8))
