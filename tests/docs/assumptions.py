"""What the Python examples of a page assume that their reader already has."""

import pytest

EXTRAS = {"reference/backends": pytest.mark.extra("sklearn")}
PICTURE = """
import PIL.Image, workbench.mnist
seven = PIL.Image.fromarray((255 * workbench.mnist.sample(8)[7, ..., 0]).astype("uint8"))
seven.save("digit.png")
"""
# What a page takes its reader to have.
GIVEN = {
    "guides/debug-answers": PICTURE,
    "reference/backends": """
import onnx.parser
graph = '<ir_version: 9, opset_import: ["": 17]> net (float[1,4] x) => (float[1,4] y) {y = Relu(x)}'
onnx.save(onnx.parser.parse_model(graph), "model.onnx")
""",
}
# Blocks that are only compiled, each by words that are in it.
NOT_RUN = {
    "wb.serve_on_ray(": "it starts a cluster, which tests/deploy/test_ray.py does",
    "from_pretrained(": "it downloads a model, which notebook 9 does",
    "import mxnet": "it needs MXNet's own Python, which test_mxnet.py has",
    "import cntk": "it needs CNTK's own Python",
    "from caffe2": "it needs Caffe2's own Python",
    "call.exec()": "it is part of a served model's execute",
    "family.Metric(": "it is part of a model's initialize",
}
