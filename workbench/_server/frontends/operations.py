"""What the protocol can ask for besides inference. Answers have the shape of the HTTP JSON."""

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
from workbench._server.frontends.settings import LogSettings, TraceSettings
from workbench._server.runtime import Runtime, State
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


class Operations:
    def __init__(
        self, runtime: Runtime, options: NetworkOptions, log_settings: LogSettings
    ) -> None:
        self.runtime = runtime
        self.options = options
        self.shared_memory = SharedMemory(options.allow_client_shm)
        self.log_settings = log_settings
        self._trace_settings = TraceSettings()

    def server_metadata(self) -> Json:
        # Clients such as perf_analyzer go by this name.
        version = installed_version("inference-workbench")
        return {"name": "triton", "version": f"{version}+workbench", "extensions": _EXTENSIONS}

    def model_ready(self, name: str, version: int | None) -> bool:
        try:
            return not self.runtime.route(name, version).why_not_ready()
        except WorkbenchError:
            return False

    def model_metadata(self, name: str, version: int | None) -> Json:
        served = self.runtime.route(name, version)
        versions = self.runtime.entry(name).served if version is None else [version]
        return {
            "name": name,
            "versions": [str(number) for number in versions],
            "platform": served.config.platform or served.config.backend,
            "inputs": [_tensor_metadata(port) for port in served.contract.inputs.values()],
            "outputs": [_tensor_metadata(port) for port in served.contract.outputs.values()],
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
            for number, (state, reason) in states.items():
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


def _tensor_metadata(port: TensorConfig) -> Json:
    return {"name": port.name, "datatype": port.datatype, "shape": list(port.shape)}
