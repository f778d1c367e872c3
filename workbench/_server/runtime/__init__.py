"""Loaded models: their instances, routes and swaps. Nothing here knows of sockets."""

from workbench._models.loading.options import ControlMode, RuntimeOptions
from workbench._server.runtime.entry import ModelEntry, State
from workbench._server.runtime.model_version import ServedVersion
from workbench._server.runtime.runtime import Runtime

__all__ = ["ControlMode", "ModelEntry", "Runtime", "RuntimeOptions", "ServedVersion", "State"]
