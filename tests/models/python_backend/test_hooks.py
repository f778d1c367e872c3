import ctypes

import numpy as np
import pytest

from tests.models.python_backend.models import log_of, serve
from tests.server.protocol.rig import call
from workbench._base.errors import LoadError
from workbench._models.backends.python.pb_utils import Tensor, TritonModelException, dlpack
from workbench._triton.tensors import DTYPES

MOODY = """
    from pathlib import Path
    from c_python_backend_utils import Tensor
    class TritonPythonModel:
        async def is_ready(self):
            return eval(Path(pb.get_model_dir(), "mood").read_text())
        def execute(self, requests):
            return [pb.InferenceResponse([Tensor("Y", np.int32([pb.is_model_ready("moody")]))])]
"""


def test_is_ready_is_asked_at_each_check_even_during_a_batch(server):
    model = serve(server, "moody", MOODY)
    for mood, ready in {"True": 1, "False": 0, "1 / 0": 0, "'yes'": 0, "not 0": 1}.items():
        (server.repository / "moody/1/mood").write_text(mood)
        assert call(server.http_url, "GET", "/v2/models/moody/ready").status == (400, 200)[ready]
        assert model.infer([0])["Y"] == ready
    logged = "\n".join(log_of(server, "moody"))
    assert "failed in is_ready: ZeroDivisionError" in logged
    assert "return True or False" in logged


def test_a_call_in_initialize_is_refused(server):
    code = """
        class TritonPythonModel:
            def initialize(self, args):
                pb.InferenceRequest(model_name="m", inputs=[], requested_output_names=[]).exec()
            def execute(self, requests): ...
    """
    with pytest.raises(LoadError, match="BLS is only supported during the 'execute' function"):
        serve(server, "early", code)


def test_bf16_crosses_dlpack_as_bf16_and_not_as_numpy():
    values = np.array([1.5, -2], DTYPES["BF16"])
    capsule = dlpack.to_capsule(values)
    header = ctypes.addressof(dlpack._header(capsule))
    assert ctypes.string_at(header + 20, 4) == bytes([4, 16, 1, 0])  # kDLBfloat, 16 bits, 1 lane
    tensor = Tensor.from_dlpack("t", capsule)
    np.testing.assert_array_equal(dlpack.to_array(tensor), values, strict=True)
    with pytest.raises(TritonModelException, match="to_dlpack"):
        tensor.as_numpy()


@pytest.mark.extra("torch")
def test_bf16_reaches_pytorch_and_comes_back():
    import torch

    values = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    assert torch.equal(torch.from_dlpack(Tensor.from_dlpack("t", values)), values)
