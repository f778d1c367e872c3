"""The server. `ServerCore` is the only way into it, and the other names here are its plain data."""

from workbench._frontends.options import Listen, NetworkOptions, Tls
from workbench._frontends.settings import LogSettings
from workbench._runtime.ensemble import Visit
from workbench._runtime.options import RuntimeOptions
from workbench._server.core import ServerCore
from workbench._server.process import STOPPED, ServerProcess
from workbench._server.results import Applied, BatchTimes, ModelStatus, Reply, ServedModel
from workbench._telemetry import Activity, ConfigRecord
from workbench._telemetry.captures import KEPT_BATCHES, KEPT_BYTES, KeptBatch
from workbench._telemetry.trace import TraceColumns

__all__ = [
    "KEPT_BATCHES",
    "KEPT_BYTES",
    "STOPPED",
    "Activity",
    "Applied",
    "BatchTimes",
    "ConfigRecord",
    "KeptBatch",
    "Listen",
    "LogSettings",
    "ModelStatus",
    "NetworkOptions",
    "Reply",
    "RuntimeOptions",
    "ServedModel",
    "ServerCore",
    "ServerProcess",
    "Tls",
    "TraceColumns",
    "Visit",
]
