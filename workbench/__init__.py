"""A Triton-compatible inference server that runs inside a Jupyter kernel.

The names in `__all__` and in `workbench.mnist.__all__` are the public API.
"""

import importlib as _importlib
import logging as _logging
import os as _os
import typing as _typing

from workbench._base.errors import WorkbenchError

if _typing.TYPE_CHECKING:
    from workbench import mnist
    from workbench._api import (
        CostCurve,
        Model,
        Server,
        check_inputs,
        compare,
        compare_answers,
        connect,
        read,
        serve,
        serve_on_ray,
        verify_export,
    )

__all__ = [
    "CostCurve",
    "Model",
    "Server",
    "WorkbenchError",
    "check_inputs",
    "compare",
    "compare_answers",
    "connect",
    "mnist",
    "read",
    "serve",
    "serve_on_ray",
    "verify_export",
]

# Lines from the server's threads would land, in red, in whichever cell ran last.
_logging.getLogger("workbench").addHandler(_logging.NullHandler())
_logging.getLogger("workbench").propagate = False
# Otherwise gRPC logs a line, and may stall, each time a `!command` forks the kernel.
_os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Otherwise training in this kernel takes all of a GPU's memory, and no engine fits beside it.
# Unlike set_memory_growth, this does not start the GPUs or fail once they have started.
_os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def __getattr__(name: str) -> _typing.Any:
    # Imported on first use, so that `%load_ext workbench` is instant.
    if name == "mnist":
        return _importlib.import_module("workbench.mnist")
    if name in __all__:
        return getattr(_importlib.import_module("workbench._api"), name)
    raise AttributeError(f"module 'workbench' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: _typing.Any) -> None:
    _importlib.import_module("workbench._notebook.magics").register(shell)
