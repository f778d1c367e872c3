"""Frameworks that are installed only when they are asked for."""

import importlib.util

from workbench._base.errors import LoadError
from workbench._base.frameworks import install_command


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
