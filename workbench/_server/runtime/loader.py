"""Loads and unloads one model at a time. A failed load leaves the old model serving."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from workbench._base.errors import LoadError, UnavailableError, WorkbenchError
from workbench._base.frameworks import importing_frameworks
from workbench._models.backends.python.environments import environment_identity
from workbench._models.backends.registry import Backends
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import Plan, plan_model
from workbench._models.repository import ModelFolder
from workbench._server.runtime.cache import ResponseCache
from workbench._server.runtime.draining import Drains
from workbench._server.runtime.ensemble import EnsembleVersion, Route, check_members
from workbench._server.runtime.entry import ModelEntry, State
from workbench._server.runtime.instances import BackendVersion
from workbench._server.runtime.served import Ledger, ServedVersion
from workbench._server.runtime.swap import Swap
from workbench._triton.config import ConfigError, ModelConfig, locate

_log = logging.getLogger("workbench")


@contextmanager
def explained(folder: ModelFolder, text: str | None) -> Iterator[None]:
    """Gives whatever goes wrong in a load its file, line and cause."""
    try:
        with importing_frameworks():
            yield
    except ConfigError as error:
        findings = locate(error.findings, text) if text else error.findings
        raise ConfigError(findings, str(folder.config_path)) from None
    except WorkbenchError:
        raise
    except Exception as error:  # a framework's own, or an unreadable file
        raise LoadError(f"{type(error).__name__}: {error}") from error


class Loader:
    def __init__(self, backends: Backends, options: RuntimeOptions, route: Route) -> None:
        self._backends, self._options, self._route = backends, options, route
        self._cache = ResponseCache(options.cache_bytes) if options.cache_bytes else None
        self._drains = Drains(options.drain_seconds)
        self.stopped = False

    def plan(self, folder: ModelFolder, written: ModelConfig) -> list[Plan]:
        plans = plan_model(folder, written, self._backends, self._options)
        for plan in plans:
            if plan.backend is None:
                check_members(plan.source.config, self._route)
        return [_with_environment(plan) for plan in plans]

    def swap(
        self, entry: ModelEntry, plans: list[Plan], commit: Callable[[], None] = lambda: None
    ) -> str:
        """Serve `plans`. `commit` is the last thing that may fail before they go live."""
        swap, before = Swap(entry), entry.served
        try:
            for plan in plans:
                swap.prepare(plan, lambda plan: self._build(entry, plan))
            if self.stopped:
                raise UnavailableError("the server is stopped; start it again with wb.serve()")
            commit()
        except BaseException:
            swap.discard()
            raise
        summary, replaced = swap.flip()
        if self._cache and entry.served != before:
            self._cache.note_model_change()
        entry.error = ""
        entry.warnings = list(dict.fromkeys(w for plan in plans for w in plan.warnings))
        entry.retired = {n: s for n, s in entry.retired.items() if n not in entry.served}
        self._drains.start(entry, replaced)
        if summary:
            _log.info("model '%s': %s", entry.name, summary)
            for warning in entry.warnings:
                _log.warning("model '%s': %s", entry.name, warning.message)
        return summary

    def unload(self, entry: ModelEntry) -> None:
        """Returns at once; accepted requests are still answered."""
        served = entry.served
        entry.retired |= dict.fromkeys(served, (State.UNLOADING, ""))
        entry.served, entry.error, entry.warnings = {}, "", []
        entry.override = entry.uploaded = None
        if self._cache:
            self._cache.note_model_change()
        self._drains.start(entry, list(served.values()))
        self._drains.limit(entry)

    def stop(self) -> None:
        """No more loads, and the clock starts on what still drains."""
        self.stopped = True
        self._drains.limit_all()

    def wait_until_drained(self, entry: ModelEntry | None = None) -> None:
        self._drains.wait(entry)

    def _build(self, entry: ModelEntry, plan: Plan) -> ServedVersion:
        statistics = entry.statistics[plan.source.version]
        ledger = Ledger(statistics, entry.trace, entry.captures, self._cache)
        if plan.backend is None:
            return EnsembleVersion(plan, ledger, self._route)
        return BackendVersion(plan, ledger, self._options)


def _with_environment(plan: Plan) -> Plan:
    """A Python model also changes with its environment."""
    source = plan.source
    if source.config.backend != "python":
        return plan
    fingerprint = (source.fingerprint, environment_identity(source))
    return replace(plan, source=replace(source, fingerprint=fingerprint))
