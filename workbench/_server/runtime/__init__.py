"""Loaded models: their instances, routes and swaps. Nothing here knows of sockets."""

from workbench._models.loading.options import ControlMode, RuntimeOptions
from workbench._server.runtime.entry import ModelEntry, State
from workbench._server.runtime.runtime import Runtime
from workbench._server.runtime.served import ServedVersion

__all__ = ["ControlMode", "ModelEntry", "Runtime", "RuntimeOptions", "ServedVersion", "State"]
