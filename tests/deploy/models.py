"""Small stored models."""

import shutil
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "model_repository"
ECHO_CODE = (Path(__file__).parents[1] / "peers/models/echo.py").read_text()
ECHO = """backend: "python"
max_batch_size: 16
input [ { name: "x" data_type: TYPE_FP32 dims: [ 3 ] } ]
output [ { name: "x_out" data_type: TYPE_FP32 dims: [ 3 ] } ]
"""
BATCHING = "dynamic_batching { preferred_batch_size: [ 8 ] max_queue_delay_microseconds: 20000 }\n"


def store(root, name, config=ECHO, files=None):
    """`files` maps paths in the model's folder to their text."""
    (root / name / "1").mkdir(parents=True)
    for path, text in {"config.pbtxt": config, **(files or {"1/model.py": ECHO_CODE})}.items():
        (root / name / path).parent.mkdir(parents=True, exist_ok=True)
        (root / name / path).write_bytes(text.encode())
    return root / name


def python_model(expression, setup=""):
    """A model.py for ECHO, which answers `expression` of its input `x`."""
    return f"""import json, pickle, sys
from pathlib import Path
import numpy as np, triton_python_backend_utils as pb
HERE = Path(__file__).parent
{setup}
class TritonPythonModel:
    def execute(self, requests):
        inputs = [each.inputs()[0].as_numpy() for each in requests]
        answers = [np.float32({expression}) for x in inputs]
        return [pb.InferenceResponse([pb.Tensor("x_out", each)]) for each in answers]
"""


RUNNING_TOTAL = """import triton_python_backend_utils as pb
class TritonPythonModel:
    totals = {}
    def execute(self, requests):
        [request] = requests
        key, x = request.correlation_id(), pb.get_input_tensor_by_name(request, "x")
        self.totals[key] = self.totals.get(key, 0) + x.as_numpy()
        response = pb.InferenceResponse([pb.Tensor("x_out", self.totals[key])])
        request.get_response_sender().send(response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def store_sequences(root, id_type="TYPE_STRING"):
    """Models that need a sequence id. Returns their names."""
    single = ECHO.replace("16", "1")
    files = {"1/model.py": RUNNING_TOTAL}
    store(root, "summed", single + "sequence_batching {}", files)
    streamed = """model_transaction_policy { decoupled: true } sequence_batching { control_input {
        name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: %s } } }"""
    store(root, "streamed", single + streamed % id_type, files)
    steps = """ensemble_scheduling { step { model_name: "summed" model_version: -1
        input_map { key: "x" value: "x" } output_map { key: "x_out" value: "x_out" } } }"""
    ensemble = single.replace('backend: "python"', 'platform: "ensemble"')
    store(root, "around", ensemble + steps, {"1/.keep": ""})
    return ["summed", "streamed", "around"]


def examples(root, *names):
    for name in names:
        shutil.copytree(EXAMPLES / name, root / name)
    return root


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }
