"""A small Python model with faults that its input chooses."""

import numpy as np
import pytest

import workbench as wb

SHARES = """
import helper

class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            x = pb.get_input_tensor_by_name(request, "X").as_numpy()
            count = int(x[0])
            print("sharing among", count)
            if count == 7:
                breakpoint()
            x[0] = helper.share(count)
            y = x.astype(np.float32) if count == 5 else x
            responses.append(pb.InferenceResponse([pb.Tensor("Z" if count == 5 else "Y", y)]))
        return responses
"""
HELPER = "def share(people):\n    total = 84\n    return total // people\n"


def ints(*values):
    return np.array(values, np.int32)


def fail(model, inputs):
    with pytest.raises(wb.WorkbenchError) as caught:
        model.infer(inputs)
    return str(caught.value)
