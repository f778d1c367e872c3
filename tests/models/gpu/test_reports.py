"""The metrics, the dashboard and `workbench env`, given made-up answers from NVML."""

import re
from types import SimpleNamespace

import pynvml
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

import workbench as wb
from tests.cli.test_serve import parse
from tests.models.gpu.fake_device import FakeEngine
from workbench._api import Server
from workbench._base import frameworks, gpus
from workbench._cli import env, main
from workbench._models.doctor.gpu_check import PATHS, check_path


@pytest.fixture
def nvml(monkeypatch):
    """Two GPUs. Like a partitioned one, the second reports only its memory."""
    state = SimpleNamespace(millijoules=7000)

    def first_only(answer):
        def function(gpu):
            if gpu:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answer()

        return function

    answers = {
        "SystemGetDriverVersion": lambda: "575.57",
        "SystemGetCudaDriverVersion": lambda: 12090,
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetUUID": lambda gpu: f"GPU-{gpu}",
        "DeviceGetName": lambda gpu: "Made-up GPU",
        "DeviceGetMemoryInfo": lambda gpu: pynvml.c_nvmlMemory_t(total=8 << 30, used=2 << 30),
        "DeviceGetUtilizationRates": first_only(lambda: pynvml.c_nvmlUtilization_t(gpu=25)),
        "DeviceGetPowerUsage": first_only(lambda: 41_500),
        "DeviceGetPowerManagementLimit": first_only(lambda: 70_000),
        "DeviceGetTotalEnergyConsumption": first_only(lambda: state.millijoules),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.setattr(gpus, "why_no_driver", lambda: "")
    return state


def gpu_metrics(server):
    text = requests.get(f"http://{server.metrics_url}/metrics", timeout=20).text
    return {
        (family.name, sample.labels["gpu_uuid"]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if "gpu_uuid" in sample.labels
    }


def test_the_metrics_have_tritons_names_and_units(nvml, server):
    gpu_metrics(server)
    nvml.millijoules += 3000
    assert gpu_metrics(server) == {
        ("nv_gpu_utilization", "GPU-0"): 0.25,
        ("nv_gpu_power_usage", "GPU-0"): 41.5,
        ("nv_gpu_power_limit", "GPU-0"): 70,
        ("nv_energy_consumption", "GPU-0"): 3,
        **{("nv_gpu_memory_total_bytes", f"GPU-{n}"): 8 << 30 for n in range(2)},
        **{("nv_gpu_memory_used_bytes", f"GPU-{n}"): 2 << 30 for n in range(2)},
    }


@pytest.mark.parametrize(("off", "on"), [("gpu", "cpu"), ("cpu", "gpu")])
def test_a_flag_leaves_out_a_devices_metrics(nvml, tmp_path, off, on):
    ports = "--http-port=0 --allow-grpc=false --metrics-port=0"
    _, options, network, ignored = parse(f"{ports} --allow-{off}-metrics=false")
    with Server([tmp_path], options, network) as server:
        text = requests.get(f"http://{server.metrics_url}/metrics", timeout=20).text
    assert (f"nv_{on}_" in text, f"nv_{off}_" in text, ignored) == (True, False, [])


def report(capsys, monkeypatch, packages, sees="none", flags=(), status=0, extra="gpu"):
    monkeypatch.setattr(frameworks, "gpu_extra", lambda: extra)
    monkeypatch.setattr("workbench._models.backends.tensorrt.library.gpu_extra", lambda: extra)
    monkeypatch.setattr(env, "_installed", lambda names: ", ".join(packages & set(names)))
    monkeypatch.setattr(env, "_ask", lambda runtime: sees)
    assert main(["env", *flags]) == status
    return capsys.readouterr().out


def test_env_says_what_to_install_for_an_idle_gpu(nvml, capsys, monkeypatch):
    text = report(capsys, monkeypatch, {"tensorflow", "onnxruntime"})
    assert "Driver: 575.57, for CUDA up to 12\nGPU 0: Made-up GPU, 2.0 of 8.0 GiB in use" in text
    assert "TensorFlow uses a GPU on Linux" in text
    assert 'install "onnxruntime-gpu[cuda,cudnn]<1.27"' in text


def test_env_finds_packages_that_overwrote_each_other(nvml, capsys, monkeypatch):
    packages = {"tensorrt-cu12", "tensorflow", "onnxruntime-gpu", "nvidia-cudnn-cu12"}
    assert "Every installed runtime can use the GPU" in report(capsys, monkeypatch, packages, "0")
    text = report(capsys, monkeypatch, packages | {"onnxruntime", "nvidia-cudnn-cu13"}, "0")
    assert text.count("have overwritten each other's files") == 2


def test_env_keeps_a_pytorch_user_to_cuda_13(nvml, capsys, monkeypatch):
    text = report(capsys, monkeypatch, {"tensorflow", "torch"}, extra="torch-gpu")
    assert "the torch-gpu extra needs one for CUDA 13" in text
    assert "[gpu]" not in text


def test_the_check_says_what_each_path_needs(no_gpu, capsys, monkeypatch):
    monkeypatch.setattr(gpus, "readings", list)
    text = report(capsys, monkeypatch, {"tensorflow"}, flags=["--check"])
    assert text.count("not run") == len(PATHS)
    assert re.search("PyTorch +not run +it needs a GPU and the torch-gpu extra", text)


@pytest.mark.slow
def test_the_check_fails_a_runtime_that_cannot_use_the_gpu_it_lists(nvml, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    text = report(capsys, monkeypatch, {"onnxruntime"}, "0", ["--check"], status=1)
    assert re.search("ONNX Runtime +FAIL .*sees no GPU", text)
    assert re.search("TensorRT, FP16 +not run +it needs the gpu extra", text)


@pytest.mark.parametrize("title", [title for title in PATHS if "TensorRT" in title])
def test_the_check_passes_a_sound_engine(device, title):
    assert re.fullmatch(r"exactly|to within \de-0\d", check_path(title))


@pytest.mark.extra("test-tensorrt", "tensorrt_rtx_bindings")
def test_the_check_fails_a_wrong_engine_and_does_not_fall_back(fake_gpu, monkeypatch):
    run = FakeEngine._run
    monkeypatch.setattr(FakeEngine, "_run", lambda *given: {"y": -run(*given)["y"]})
    with pytest.raises(wb.WorkbenchError, match="'y' differs by"):
        check_path("TensorRT, FP16")


@pytest.mark.extra("test-tensorrt", "tensorrt_rtx_bindings")
def test_the_check_fails_an_engine_that_answers_without_its_graphs(fake_gpu):
    fake_gpu.failures["cuStreamBeginCapture"] = "STREAM_CAPTURE_UNSUPPORTED"
    with pytest.raises(wb.WorkbenchError, match=r"No CUDA graph .*CAPTURE_UNSUPPORTED"):
        check_path("TensorRT, CUDA graphs")


@pytest.mark.extra("torch")
def test_the_check_fails_pytorch_without_its_graphs():
    with pytest.raises(wb.WorkbenchError, match="No CUDA graph"):
        check_path("PyTorch, CUDA graphs", "kind: KIND_CPU")


@pytest.mark.parametrize(
    "title",
    [
        "ONNX Runtime",
        pytest.param("TensorFlow", marks=pytest.mark.slow),
        pytest.param("PyTorch", marks=pytest.mark.extra("torch")),
    ],
)
def test_the_checks_model_runs_in_each_framework(title):
    assert check_path(title, "kind: KIND_CPU") == "exactly"


@pytest.mark.slow
@pytest.mark.parametrize("runtime", env._RUNTIMES, ids=lambda runtime: runtime.title)
def test_env_can_ask_each_runtime(runtime):
    if runtime.title == "PyTorch":
        pytest.importorskip("torch")
    answer = env._ask(runtime)
    assert answer == "none" or answer.replace(", ", "").isdigit()
