"""The protocol's log and trace settings."""

import logging
from collections.abc import Mapping
from typing import Any

from workbench._base.errors import RequestError, UnsupportedError

_LOG_LEVELS = {"log_info": logging.INFO, "log_warning": logging.WARNING, "log_error": logging.ERROR}
_TRACE_DEFAULTS: dict[str, Any] = {
    "trace_level": ["OFF"],
    "trace_rate": "1000",
    "trace_count": "-1",
    "log_frequency": "0",
    "trace_file": "",
    "trace_mode": "triton",
}


class LogSettings(logging.Filter):
    """As a filter, it lets through the records that the settings ask for."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {
            "log_file": "",
            "log_info": True,
            "log_warning": True,
            "log_error": True,
            "log_verbose_level": 0,
            "log_format": "default",
        }

    def update(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        for name, value in changes.items():
            if name not in self.values:
                raise RequestError(f"no log setting '{name}'; they are {', '.join(self.values)}")
            if name == "log_file":
                raise UnsupportedError(
                    "log file location can not be updated through network protocol"
                )
            if name == "log_format" and value not in ("default", "ISO8601"):
                raise RequestError(f"log_format must be 'default' or 'ISO8601', got {value!r}")
            out_of_range = type(value) is int and not 0 <= value < 2**32
            if type(value) is not type(self.values[name]) or out_of_range:
                raise RequestError(f"{name} takes a value like {self.values[name]}, got {value!r}")
        self.values |= changes
        return self.values

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.INFO:
            return bool(self.values["log_verbose_level"])
        return all(self.values[name] for name, n in _LOG_LEVELS.items() if n == record.levelno)


class TraceSettings:
    """Kept and reported for clients that set them. Every batch is traced in memory regardless."""

    def __init__(self) -> None:
        self._changes: dict[str, dict[str, Any]] = {}  # by model; "" is the server's

    def update(self, model: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """None clears a setting, so that a model follows the server's again."""
        checked = {name: _trace_value(name, value) for name, value in changes.items()}
        merged = self._changes.get(model, {}) | checked
        self._changes[model] = {name: value for name, value in merged.items() if value is not None}
        return _TRACE_DEFAULTS | self._changes.get("", {}) | self._changes[model]


def _trace_value(name: str, value: Any) -> Any:
    if name in ("trace_file", "trace_mode"):
        raise UnsupportedError(f"{name} can not be updated through network protocol")
    if name not in _TRACE_DEFAULTS:
        raise RequestError(f"no trace setting '{name}'; they are {', '.join(_TRACE_DEFAULTS)}")
    if value is None:
        return None
    if name == "trace_level":
        levels = ("TIMESTAMPS", "TENSORS")
        if value != ["OFF"] and not (isinstance(value, list) and all(v in levels for v in value)):
            raise RequestError(f"trace_level is ['OFF'] or a list out of {levels}, got {value!r}")
        return value
    if not (str(value).isdecimal() or (name == "trace_count" and str(value) == "-1")):
        raise RequestError(f"{name} must be a whole number from 0, got {value!r}")
    return str(value)
