"""What the protocol can ask for besides inference. Answers have the shape of the HTTP JSON."""

import logging
from collections.abc import Mapping
from importlib.metadata import version as installed_version
from typing import Any

from workbench._base.errors import (
    LoadError,
    NotFoundError,
    RequestError,
    UnavailableError,
    UnsupportedError,
    WorkbenchError,
)
from workbench._server.frontends.overrides import HOW_TO_ALLOW, check_override
from workbench._server.runtime.entry import State
from workbench._server.runtime.runtime import Runtime
from workbench._triton.config import from_json, to_json
from workbench._triton.config.contract import TensorConfig
from workbench._triton.network import NetworkOptions
from workbench._triton.protocol.shared_memory import SharedMemory

Json = dict[str, Any]
_EXTENSIONS = [
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "system_shared_memory",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
]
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
    """The protocol's log settings. As a filter, it passes the records that they ask for."""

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


class _TraceSettings:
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


class Operations:
    def __init__(
        self, runtime: Runtime, options: NetworkOptions, log_settings: LogSettings
    ) -> None:
        self.runtime = runtime
        self.options = options
        self.shared_memory = SharedMemory(options.allow_client_shm)
        self.log_settings = log_settings
        self._trace_settings = _TraceSettings()

    def server_metadata(self) -> Json:
        # Clients such as perf_analyzer go by this name.
        version = installed_version("inference-workbench")
        return {"name": "triton", "version": f"{version}+workbench", "extensions": _EXTENSIONS}

    def model_ready(self, name: str, version: int | None) -> bool:
        try:
            served = self.runtime.route(name, version)
            return not served.why_not_ready() and served.says_ready()
        except WorkbenchError:
            return False

    def model_metadata(self, name: str, version: int | None) -> Json:
        served = self.runtime.route(name, version)
        versions = self.runtime.entry(name).served if version is None else [version]
        return {
            "name": name,
            "versions": [str(number) for number in versions],
            "platform": served.config.platform or served.config.backend,
            "inputs": [_tensor_metadata(tensor) for tensor in served.contract.inputs.values()],
            "outputs": [_tensor_metadata(tensor) for tensor in served.contract.outputs.values()],
        }

    def model_config(self, name: str, version: int | None) -> Json:
        return to_json(self.runtime.route(name, version).config)

    def statistics(self, name: str, version: int | None) -> Json:
        """An empty name means every model."""
        self._check_served(name, version)
        entries = [self.runtime.entry(name)] if name else self.runtime.serving()
        return {
            "model_stats": [
                {"name": entry.name, "version": str(number), **served.statistics.report()}
                for entry in entries
                for number, served in entry.served.items()
                if version in (None, number)
            ]
        }

    def index(self, only_ready: bool) -> list[Json]:
        rows: list[Json] = []
        for entry in self.runtime.entries():
            states = entry.version_states()
            for number, (state, reason, _) in states.items():
                row = {"name": entry.name, "version": str(number), "state": str(state)}
                rows.append(row | ({"reason": reason} if reason else {}))
            if not states:
                failure = {"state": str(State.UNAVAILABLE), "reason": entry.error}
                rows.append({"name": entry.name} | (failure if entry.error else {}))
        return [row for row in rows if not only_ready or row.get("state") == State.READY]

    def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        """`parameters` may hold "config", as JSON text, and "file:PATH", as bytes."""
        self._check_explicit_mode()
        config = parameters.get("config")
        files = {
            key.removeprefix("file:"): content
            for key, content in parameters.items()
            if key.startswith("file:")
        }
        if not isinstance(config, str | None):
            raise RequestError("the parameter 'config' must be the config's JSON as a string")
        if files and not self.options.allow_model_upload:
            raise RequestError(
                "uploading model files is off, since a model can run code; copy them into the "
                f"repository, or {HOW_TO_ALLOW}"
            )
        if files and (config is None or not all(isinstance(c, bytes) for c in files.values())):
            raise RequestError("uploaded files must be bytes, and need the parameter 'config' too")
        try:
            override = from_json(config) if config else None
            if override is not None and not self.options.allow_model_upload:
                check_override(self.runtime, name, override)
            self.runtime.load(name, override, files)
        except NotFoundError as error:
            # NVIDIA's example clients look for both of these phrases.
            phrase = "failed to poll from model repository"
            raise LoadError(f"failed to load '{name}', {phrase}: {error}") from None
        except WorkbenchError as error:
            raise LoadError(f"failed to load '{name}': {error}") from None
        except (OSError, ValueError) as error:  # a name that the file system refuses
            raise LoadError(f"failed to load '{name}': Invalid file path: {error}") from None

    def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        self._check_explicit_mode()
        self.runtime.unload(name, with_members=parameters.get("unload_dependents") is True)

    def trace_settings(self, name: str, changes: Mapping[str, Any]) -> Json:
        self._check_served(name, None)
        return self._trace_settings.update(name, changes)

    def register_cuda_memory(self) -> None:
        raise UnsupportedError(
            "CUDA shared memory is not supported; use system shared memory or send the tensors"
        )

    def _check_served(self, name: str, version: int | None) -> None:
        try:
            if name:
                self.runtime.route(name, version)
        except NotFoundError as error:  # Triton answers 400 to these calls, unlike to others
            raise RequestError(str(error)) from None

    def _check_explicit_mode(self) -> None:
        if (mode := self.runtime.options.control_mode) != "explicit":
            raise UnavailableError(
                "explicit model load / unload is not allowed if polling is enabled or the control "
                f"mode is none; it is {mode}. Start the server with --model-control-mode=explicit"
            )


def _tensor_metadata(tensor: TensorConfig) -> Json:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
