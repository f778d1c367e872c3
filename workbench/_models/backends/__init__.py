"""The model runtimes."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench._models.backends.choice import Backends

__all__ = ["Backends"]


def __getattr__(name: str) -> Any:
    # On first use, because a Python model's process imports this package and must start quickly.
    if name == "Backends":
        return importlib.import_module("workbench._models.backends.choice").Backends
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
