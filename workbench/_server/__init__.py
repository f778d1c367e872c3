"""The server. `ServerCore` is the only way into it, and the other names here are its plain data."""

from workbench._models.loading.options import RuntimeOptions
from workbench._server.core import ServerCore
from workbench._server.frontends.operations import LogSettings
from workbench._server.process import STOPPED, ServerProcess
from workbench._server.results import BatchTimes, ModelStatus, Reply, ServedModel
from workbench._server.runtime.changes import Applied, Stored
from workbench._server.runtime.ensemble import Visit
from workbench._server.runtime.review import BreakingChangeError
from workbench._server.telemetry import (
    ENSEMBLE,
    KEPT_BATCHES,
    KEPT_BYTES,
    Activity,
    ConfigRecord,
    KeptBatch,
)
from workbench._server.trace_columns import TraceColumns

__all__ = [
    "ENSEMBLE",
    "KEPT_BATCHES",
    "KEPT_BYTES",
    "STOPPED",
    "Activity",
    "Applied",
    "BatchTimes",
    "BreakingChangeError",
    "ConfigRecord",
    "KeptBatch",
    "LogSettings",
    "ModelStatus",
    "Reply",
    "RuntimeOptions",
    "ServedModel",
    "ServerCore",
    "ServerProcess",
    "Stored",
    "TraceColumns",
    "Visit",
]
