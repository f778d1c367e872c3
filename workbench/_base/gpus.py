"""What NVIDIA's driver reports of the GPUs. Asking starts no CUDA context and takes no memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Reading:
    """A figure is None where the GPU does not give it, as a partitioned or a laptop's may not."""

    index: int  # as nvidia-smi counts them
    uuid: str
    name: str
    utilization: float | None  # 0 to 1
    memory_used: float | None  # bytes, by every process
    memory_total: float | None
    watts: float | None
    watts_limit: float | None
    joules: float | None  # since the driver was loaded


@functools.cache
def why_no_driver() -> str:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        return "this machine has no NVIDIA GPU, or no driver for it"
    except pynvml.NVMLError as error:
        return f"NVIDIA's driver does not answer ({error})"
    return ""


def driver_versions() -> tuple[str, int]:
    """The driver's own, and the newest major version of CUDA that it runs."""
    return pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion() // 1000


def readings() -> list[Reading]:
    count = 0 if why_no_driver() else _ask(pynvml.nvmlDeviceGetCount) or 0
    return [reading for index in range(count) if (reading := _ask(_read, index))]


def _read(index: int) -> Reading:
    gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, gpu)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, gpu)
    thousandths = [
        _ask(pynvml.nvmlDeviceGetPowerUsage, gpu),
        _ask(pynvml.nvmlDeviceGetPowerManagementLimit, gpu),
        _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, gpu),
    ]
    return Reading(
        index,
        pynvml.nvmlDeviceGetUUID(gpu),
        pynvml.nvmlDeviceGetName(gpu),
        rates and rates.gpu / 100,
        memory and memory.used,
        memory and memory.total,
        *(value and value / 1000 for value in thousandths),
    )


def _ask(question: Callable[..., Any], *arguments: object) -> Any:
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None
