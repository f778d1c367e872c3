"""The padding step and a pipeline around it, in real Triton."""

import tritonclient.http

import workbench as wb
from tests.api.test_padding import FREE, REQUESTS, assert_right, at_once, wait_for_four
from tests.deploy.models import store
from tests.peers.servers import free_ports, running

# This Triton has only the Python backend.
CONFIG = """backend: "python" max_batch_size: 8
input [ { name: "ids" data_type: TYPE_INT64 dims: -1 },
        { name: "mask" data_type: TYPE_INT64 dims: -1 } ]
output [ { name: "each" data_type: TYPE_FP64 dims: -1 },
         { name: "mean" data_type: TYPE_FP64 dims: 1 } ]"""
CODE = """import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]
    def answer(self, request):
        ids, mask = (pb.get_input_tensor_by_name(request, n).as_numpy() for n in ("ids", "mask"))
        mean = (ids * mask).sum(1, keepdims=True) / mask.sum(1, keepdims=True)
        return pb.InferenceResponse([pb.Tensor("each", ids + mean), pb.Tensor("mean", mean)])
"""


def test_a_pipeline_with_the_step_runs_on_triton(peers, tmp_path):
    store(tmp_path / "models", "encoder", CONFIG, {"1/model.py": CODE})
    with wb.serve(tmp_path / "models", process=True, **FREE) as server:
        wait_for_four(server["encoder"].pad())
        server.add_pipeline("pipeline", ["encoder_padded"])
        exported = server.export(tmp_path / "out", gpu=False)
    command = [peers / "bin/tritonserver", f"--model-repository={exported.repository}"]
    command += ["--exit-timeout-secs=2", "--model-control-mode=explicit", "--load-model=*"]
    with running(command, free_ports(3), tmp_path / "log") as triton:
        triton.wait_until_ready()
        remote = wb.connect(triton.http)
        assert_right(at_once(remote["pipeline"], REQUESTS))
        [statistics] = remote["encoder"].statistics()["model_stats"]
        assert (statistics["execution_count"], statistics["inference_count"]) == (1, 4)

        careless = CODE.replace("mask.sum(1, keepdims=True)", "mask.shape[1]")
        (exported.repository / "encoder/1/model.py").write_text(careless)
        with tritonclient.http.InferenceServerClient(triton.http.removeprefix("http://")) as client:
            client.load_model("encoder")
            assert_right(at_once(remote["pipeline"], REQUESTS))
            client.unload_model("encoder_padded")  # as a restart does
            client.load_model("encoder_padded")
            assert_right(at_once(remote["encoder_padded"], REQUESTS))
    assert "call pad() again" in (tmp_path / "log").read_text()
