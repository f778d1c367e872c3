"""The one place that imports TensorRT. Only calls that versions 10 and 11 share are used."""

import functools
import importlib
import logging
import threading
from typing import Any

from workbench._base import gpus
from workbench._base.frameworks import gpu_extra, install_command
from workbench._models.backends.tensorrt import cuda

# The protocol's name for each type that an engine's inputs and outputs may have.
DATATYPES = {"FLOAT": "FP32", "HALF": "FP16"} | {
    name: name for name in ("BF16", "INT8", "INT32", "INT64", "UINT8", "BOOL")
}
_log = logging.getLogger("workbench")
_lock = threading.Lock()


class _Errors(threading.local):
    def __init__(self) -> None:
        self.messages: list[str] = []


_errors = _Errors()


def why_unusable() -> str:
    """Why no engine can run on this machine, if none can."""
    try:
        if not cuda.count_gpus():
            return "CUDA sees no GPU"
        version = tensorrt().__version__
    except ModuleNotFoundError as error:
        missing = f"{error.name} is not installed; run: {install_command(gpu_extra())}"
        return gpus.why_no_driver() or missing
    except cuda.CudaError as error:
        return gpus.why_no_driver() or f"CUDA sees no GPU ({error})"
    except (ImportError, OSError) as error:
        return f"TensorRT cannot be loaded ({error}); run: {install_command(gpu_extra())}"
    if not hasattr(tensorrt().IExecutionContext, "set_device_memory"):
        return f"TensorRT {version} is too old; run: {install_command(gpu_extra())}"
    return ""


def tensorrt() -> Any:
    return importlib.import_module("tensorrt")


def logger() -> Any:
    """TensorRT keeps the first logger that it is given, so there is one for the process."""
    with _lock:
        return _logger()


@functools.cache
def _logger() -> Any:
    trt = tensorrt()

    class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                _errors.messages = [*_errors.messages[-2:], " ".join(message.split())]
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                _log.debug("TensorRT: %s", message)

    made = Logger()
    trt.init_libnvinfer_plugins(made, "")
    return made


def cause() -> str:
    """TensorRT fails by returning None or False, and gives the reason only to its logger."""
    text, _errors.messages = " ".join(_errors.messages), []
    if "outofmemory" in text.lower().replace(" ", ""):
        return f"{cuda.OUT_OF_MEMORY} ({text})"
    return text or "it gave no reason"
