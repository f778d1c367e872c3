"""The metrics, the dashboard and `workbench env`, given made-up answers from NVML."""

from types import SimpleNamespace

import pynvml
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.test_serve import parse
from workbench._api import Server
from workbench._base import gpus
from workbench._cli import env, main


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


def report(capsys, monkeypatch, packages, sees="none"):
    monkeypatch.setattr(env, "_installed", lambda names: ", ".join(packages & set(names)))
    monkeypatch.setattr(env, "_ask", lambda runtime: sees)
    assert main(["env"]) == 0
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


@pytest.mark.slow
@pytest.mark.parametrize("runtime", env._RUNTIMES, ids=lambda runtime: runtime.title)
def test_env_can_ask_each_runtime(runtime):
    if runtime.title == "PyTorch":
        pytest.importorskip("torch")
    answer = env._ask(runtime)
    assert answer == "none" or answer.replace(", ", "").isdigit()
