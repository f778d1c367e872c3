"""What the server remembers of its work. Serving appends once per batch; views only read."""

from workbench._telemetry.records import BatchRecord, ConfigRecord
from workbench._telemetry.statistics import Statistics
from workbench._telemetry.trace import Activity, Trace

__all__ = ["Activity", "BatchRecord", "ConfigRecord", "Statistics", "Trace"]
