"""What the Python examples of a page assume that their reader already has."""

import pytest

EXTRAS = {"tabular-models": pytest.mark.extra("sklearn")}
PICTURE = """
import PIL.Image, workbench.mnist
seven = PIL.Image.fromarray((255 * workbench.mnist.sample(8)[7, ..., 0]).astype("uint8"))
seven.save("seven.jpg")
seven.save("digit.png")
"""
# What a page takes its reader to have.
GIVEN = {
    "api": "%mkdir models",
    "debugging": PICTURE + "x = 255 * wb.mnist.sample(8)",
    "mnist": PICTURE,
    "older-frameworks": """
import onnx.parser
graph = '<ir_version: 9, opset_import: ["": 17]> net (float[1,4] x) => (float[1,4] y) {y = Relu(x)}'
onnx.save(onnx.parser.parse_model(graph), "model.onnx")
""",
    "python-backend": 'words = ["one", "two"]',
    "replay": """
import pytest
with pytest.raises(wb.WorkbenchError, match="IndexError"):
    server.add("crop", lambda x: x[:, x[0]], example=[[0]]).infer([[5]])
server.add("crop", lambda x: x[:, :1], example=[[0]])
""",
}
# Blocks that are only compiled, each by words that are in it.
NOT_RUN = {
    "wb.serve_on_ray(": "it starts a cluster, which tests/deploy/test_ray.py does",
    "import mxnet": "it needs MXNet's own Python, which test_mxnet.py has",
    "import cntk": "it needs CNTK's own Python",
    "from caffe2": "it needs Caffe2's own Python",
    "call.exec()": "it is part of a served model's execute",
    "family.Metric(": "it is part of a model's initialize",
}
