"""Optional frameworks: checking that one is installed, and explaining a failed import."""

import importlib.metadata
import importlib.util
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench._base.errors import LoadError

_CLONE = Path(__file__).resolve().parents[2]
# Each framework's module, and the extra that installs it; "" if every install has it.
_EXTRA_OF = {
    **dict.fromkeys(("tensorflow", "keras", "tf2onnx", "onnx", "onnxruntime"), ""),
    **{name: name for name in ("torch", "openvino", "paddle", "sklearn", "xgboost", "ray")},
    "transformers": "huggingface",
    "joblib": "sklearn",
    "pandas": "sklearn",
    "pypmml": "pmml",
    "jpype": "h2o",
    "nvidia": "dali",
}


@contextmanager
def importing_frameworks() -> Iterator[None]:
    """Replace an error from inside a framework's import with a short one that gives the fix."""
    try:
        yield
    except Exception as error:
        if not (module := _being_imported(error)):
            raise
        cause = str(error).strip().partition("\n")[0][:300]
        raise LoadError(
            f"{module} cannot be imported ({type(error).__name__}: {cause}). To get versions "
            f"that work together, run this and then restart Python: "
            f"{install_command(_EXTRA_OF[module])}"
        ) from error


def _being_imported(error: Exception) -> str | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = [each.f_globals.get("__name__") for each in frames if each.f_code.co_name == "<module>"]
    if isinstance(error, ModuleNotFoundError):
        names.append(error.name)
    packages = (str(name).partition(".")[0] for name in names)
    return next((each for each in packages if each in _EXTRA_OF), None)


def install_command(extra: str = "") -> str:
    """The project is in no package index, so the command cannot ask for it by name."""
    if (_CLONE / "pyproject.toml").is_file():
        wanted = ["-e", f"{_CLONE}[{extra}]" if extra else str(_CLONE)]
    else:  # installed from a clone that may be gone
        listed = importlib.metadata.requires("inference-workbench") or []
        listed = [each.replace('"', "'") for each in listed]
        if extra:
            wanted = [each.partition(";")[0] for each in listed if f"extra == '{extra}'" in each]
        else:
            wanted = [each for each in listed if "extra ==" not in each]
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])


def gpu_extra() -> str:
    """TensorFlow needs CUDA 12 and PyTorch CUDA 13, and an environment can hold only one."""
    has_torch, has_cuda_12 = (
        any(importlib.metadata.distributions(name=name)) for name in ("torch", "nvidia-cudnn-cu12")
    )
    return "torch-gpu" if has_torch and not has_cuda_12 else "gpu"


class MissingExtraError(LoadError):
    """The model may be sound, but its framework is not installed."""


def require(extra: str, *modules: str) -> None:
    """Imports no framework. The extra's `modules` are by default the one with its name."""
    for module in modules or (extra,):
        # The search for a dotted name raises unless its parent is there.
        if not all(map(importlib.util.find_spec, (module.partition(".")[0], module))):
            raise MissingExtraError(
                f"this needs {module}, which is not installed; run: {install_command(extra)}"
            )
