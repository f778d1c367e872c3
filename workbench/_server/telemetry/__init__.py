"""What the server remembers of its work. Serving appends once per batch; views only read."""

from workbench._server.telemetry.records import BatchRecord, ConfigRecord
from workbench._server.telemetry.statistics import Statistics
from workbench._server.telemetry.trace import Activity, Trace

__all__ = ["Activity", "BatchRecord", "ConfigRecord", "Statistics", "Trace"]
