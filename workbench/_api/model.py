"""A model on a running server."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

from workbench._api.comparing import Comparing
from workbench._api.diagnosing import Diagnosing
from workbench._api.inputs import as_inputs
from workbench._api.observing import Observing
from workbench._api.panels import Panels
from workbench._api.predicting import Predicting
from workbench._api.replaying import Replaying
from workbench._api.results import Change, diff_of
from workbench._client import InferResult
from workbench._client.arguments import version_number
from workbench._client.description import describe
from workbench._config import Finding, batching_of, edit_batching, locate, parse
from workbench._config.template import with_batch_axis
from workbench._errors import RequestError, UnavailableError
from workbench._runtime import State
from workbench._tables import ShownAsTable, Table
from workbench._tensors import format_shape


class Model(Observing, Predicting, Diagnosing, Comparing, Replaying, Panels, ShownAsTable):
    """Made by `server[name]`. It follows the name through new versions and reloads."""

    @property
    def state(self) -> str:
        """READY, LOADING, UNLOADING or UNAVAILABLE."""
        return str(State.UNAVAILABLE if self._server._why_ended else self._entry.state[0])

    @property
    def reason(self) -> str:
        """Why it is unavailable, or why its last load failed."""
        return self._server._why_ended or self._entry.state[1]

    @property
    def versions(self) -> list[int]:
        """Those being served."""
        return [] if self._server._why_ended else list(self._entry.served)

    @property
    def notices(self) -> list[str]:
        """Where what runs differs from the config, and what the last export or build did."""
        exported = self._server._export_notes.get(self.name, [])
        warnings = [_sentence(warning.message) for warning in self._entry.warnings]
        return [*exported, *self._runtime.notes(self.name), *warnings]

    @property
    def config(self) -> dict[str, Any]:
        """The config being served, completed, as the protocol gives it."""
        if self._server._is_inherited:
            return self._server._client.config(self.name)
        return self._operations.model_config(self.name, None)

    @property
    def config_text(self) -> str:
        """config.pbtxt as it is on disk."""
        return self._runtime.folder(self.name).read_config() or ""

    def metadata(self) -> dict[str, Any]:
        if self._server._is_inherited:
            return self._server._client.metadata(self.name)
        return self._operations.model_metadata(self.name, None)

    def statistics(self) -> dict[str, Any]:
        """The protocol's statistics: `model_stats` has an entry for each version served."""
        if self._server._is_inherited:
            return self._server._client.statistics(self.name)
        return self._operations.statistics(self.name, None)

    def infer(
        self,
        inputs: Mapping[str, Any] | Any,
        *,
        version: int | None = None,
        protocol: str = "http",
    ) -> InferResult:
        """Send one real request: an array, a dict of arrays by input name, or a data frame."""
        client = self._server._client
        if self._server._is_inherited:
            described = describe(client, self.name, version)
            tensors = as_inputs(
                self.name, described.inputs, inputs, described.columns, described.config["backend"]
            )
            return client.infer(self.name, tensors, version=version, protocol=protocol)
        self._wait_until_loaded()
        served = self._runtime.route(self.name, version_number(version))
        tensors = as_inputs(
            self.name,
            served.contract.inputs.values(),
            inputs,
            served.columns,
            served.config.backend,
        )
        try:
            return client.infer(self.name, tensors, version=version, protocol=protocol)
        except UnavailableError:
            if process := self._server._process:
                process.link.call(int)  # raises the cause, if the process has ended
            raise

    def check(self, text: str) -> list[Finding]:
        """The errors and warnings that applying this config would give. It changes nothing."""
        return self._runtime.check(self.name, _as_text(text))

    def apply(self, text: str, *, base: str | None = None, overwrite: bool = False) -> Change:
        """Serve this config and save it as config.pbtxt, dropping no request.

        A bad config changes neither. Unless `overwrite` is set, the file must still read as
        `base`, the text that was edited; by default that is what the server last read.
        """
        self._wait_until_loaded()
        text, started = _as_text(text), perf_counter()
        with self._entry.lock:
            before = self.config_text
            if base is None:
                base = self._entry.config_text
            summary = self._runtime.apply(self.name, text, None if overwrite else base)
            warnings = locate(self._entry.warnings, text)
        summary = summary or "what is served did not change"
        return Change(summary, diff_of(before, text), perf_counter() - started, warnings)

    def configure(
        self,
        *,
        max_queue_delay_microseconds: int | None = None,
        preferred_batch_size: Sequence[int] | None = None,
        max_batch_size: int | None = None,
        instance_count: int | None = None,
    ) -> Change:
        """Change batching settings in config.pbtxt, keeping its comments, and apply it."""
        self._wait_until_loaded()
        with self._entry.lock:
            base = self.config_text
            text = self._with_batching(
                base,
                max_queue_delay_microseconds=max_queue_delay_microseconds,
                preferred_batch_size=preferred_batch_size,
                max_batch_size=max_batch_size,
                instance_count=instance_count,
            )
            return self.apply(text, base=base)

    def _with_batching(self, text: str, **settings: Any) -> str:
        """Preferred sizes need a written maximum, so one that was only completed is written in."""
        sizes, maximum = settings.get("preferred_batch_size"), settings.get("max_batch_size")
        needs_maximum = sizes is not None and maximum is None
        if needs_maximum and self._entry.served and not parse(text).max_batch_size:
            settings["max_batch_size"] = self.config["max_batch_size"] or None
        if settings.get("max_batch_size") and (served := self._entry.served):
            config = served[max(served)].config
            # A model.py and an ensemble have only the axes that their author wrote.
            if not config.max_batch_size and config.backend not in ("", "python"):
                text = with_batch_axis(text)
        return edit_batching(text, **settings)

    def _table(self) -> Table:
        if self._server._why_ended:
            return Table([self.name, self.state], [], notes=[self.reason])
        rows: list[tuple[str, object]] = []
        if served := self._entry.served:
            newest = served[max(served)]
            config, contract = newest.config, newest.contract
            rows.append(("versions", ", ".join(map(str, served))))
            rows.append(("platform", config.platform or config.backend))
            for kind, ports in (("input", contract.inputs), ("output", contract.outputs)):
                rows += [
                    (kind, f"{port.name} {port.datatype} {format_shape(port.shape)}")
                    for port in ports.values()
                ]
            rows += batching_of(config).items()
        notes = [text for text in (self.reason, *self.notices) if text]
        return Table([self.name, self.state], rows, notes=notes)


def _as_text(config: object) -> str:
    if not isinstance(config, str):
        raise RequestError(
            f"give the config as text, as config_text has it, not as a {type(config).__name__}"
        )
    return config


def _sentence(message: str) -> str:
    if message.startswith("the "):  # any other first word may be a field's name
        message = "T" + message[1:]
    return message.removesuffix(".") + "."
