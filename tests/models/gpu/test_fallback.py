"""What a config that asks for a GPU and TensorRT does on a machine with neither."""

import logging
import subprocess
import sys

import pytest

import workbench as wb
from tests.models.gpu.models import accelerated
from tests.server.runtime.models import row, scaling, write_onnx
from workbench._models.backends.onnx import OnnxBackend

pytestmark = pytest.mark.usefixtures("no_gpu")
ON_GPU = "max_batch_size: 4 instance_group { kind: KIND_GPU }"


def test_an_accelerated_model_runs_on_the_cpu_and_says_so(server, caplog):
    write_onnx(server.repository, "m", scaling(2), accelerated(ON_GPU, True, precision_mode="FP16"))
    logger = logging.getLogger("workbench")
    logger.addHandler(caplog.handler)
    try:
        model = server.load("m")
    finally:
        logger.removeHandler(caplog.handler)

    assert model.infer(row(40_000))["y"].tolist() == [[80_000, 80_000]]  # past FP16's largest
    assert model.config["instance_group"][0]["kind"] == "KIND_CPU"
    assert not {"execution_accelerators", "cuda"} & model.config["optimization"].keys()
    for said in (caplog.text, " ".join(server.app()._describe()["cpu_notices"])):
        assert "has no effect, so onnxruntime runs the model on the CPU" in said
        assert "no NVIDIA GPU" in said
        assert "CUDA graphs are not used" in said


def test_strict_devices_fail_only_what_triton_fails(tmp_path):
    write_onnx(tmp_path, "asks", scaling(2), accelerated(ON_GPU))
    write_onnx(tmp_path, "auto", scaling(2), accelerated())
    with wb.serve(
        tmp_path, http_port=0, grpc_port=0, metrics_port=0, strict_devices=True
    ) as server:
        assert "strict devices forbid the CPU" in server["asks"].reason
        assert [server[name].state for name in ("asks", "auto")] == ["UNAVAILABLE", "READY"]


@pytest.mark.parametrize(("strict", "severity"), [(False, "warning"), (True, "error")])
def test_a_gpu_without_tensorrt(tmp_path, monkeypatch, strict, severity):
    write_onnx(tmp_path, "m", scaling(2))
    ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    with wb.serve(tmp_path, **ports, strict_devices=strict) as server:
        monkeypatch.setattr(OnnxBackend, "gpus", lambda self: [0])
        [finding] = server["m"].check(accelerated())
    assert finding.severity == severity
    assert ("cannot be used" if strict else "runs the model on the GPU") in finding.message


def test_the_flag_for_strict_devices_stops_the_server(tmp_path):
    write_onnx(tmp_path, "m", scaling(2), "instance_group { kind: KIND_GPU gpus: 99 }")
    ports = [f"--{service}-port=0" for service in ("http", "grpc", "metrics")]
    command = ["serve", f"--model-repository={tmp_path}", "--strict-devices", *ports]
    done = subprocess.run(
        [sys.executable, "-m", "workbench", *command], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 1
    assert "GPU" in done.stdout + done.stderr


@pytest.mark.parametrize("config", [None, 'platform: "tensorrt_plan"'])
def test_a_plan_fails_with_the_reason(server, config):
    (server.repository / "m" / "1").mkdir(parents=True)
    (server.repository / "m" / "1" / "model.plan").write_bytes(b"ftrt")
    if config:
        (server.repository / "m" / "config.pbtxt").write_text(config)
    with pytest.raises(wb.WorkbenchError, match=r"plan runs only on a GPU, and .* no NVIDIA GPU"):
        server.load("m")


def test_an_export_as_a_plan_is_refused_before_it_writes(tmp_path):
    from workbench._models.adding.sources import export_keras
    from workbench._models.repository import Repository

    with pytest.raises(wb.WorkbenchError, match="runs only on a GPU"):
        export_keras(None, Repository(tmp_path).model("m"), format="plan")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"precision_mode": "fp16"}, 'must be "FP32" or "FP16", not "fp16"'),
        ({"max_workspace_size_bytes": "1GB"}, "must be a number of bytes"),
        ({"max_workspace_size_bytes": "9" * 5000}, "must be a number of bytes"),
        ({"trt_profile_min_shapes": "x:1x2"}, "must all name the same inputs"),
        ({"trt_profile_max_shapes": "x=[4, 2]"}, 'must read like "ids:1x128'),
        ({f"trt_profile_{k}_shapes": "x:2" for k in ("min", "opt", "max")}, "axes of [-1,2]"),
        (
            {
                f"trt_profile_{k}_shapes": f"x:{n}x2"
                for k, n in [("min", 1), ("opt", 8), ("max", 4)]
            },
            "min <= opt <= max",
        ),
    ],
)
def test_a_wrong_parameter_shows_with_no_gpu_too(server, parameters, message):
    write_onnx(server.repository, "m", scaling(2))
    [finding] = server["m"].check(accelerated(**parameters))
    assert (finding.severity, finding.line) == ("error", 2)
    assert message in finding.message


def test_importing_the_package_keeps_tensorflow_from_taking_all_gpu_memory():
    code = "import workbench, os; print(os.environ['TF_FORCE_GPU_ALLOW_GROWTH'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "true\n"
