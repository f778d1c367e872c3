"""Loads and unloads one model at a time. A failed load leaves the old model serving."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic, perf_counter_ns

from workbench._base.errors import LoadError, UnavailableError, WorkbenchError
from workbench._base.frameworks import importing_frameworks
from workbench._models.backends.python.environments import environment_identity
from workbench._models.backends.registry import Backends
from workbench._models.loading.instances import Built, close_instances
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import Plan, plan_model
from workbench._models.repository import ModelFolder
from workbench._server.runtime.ensemble import EnsembleVersion, Route, check_members
from workbench._server.runtime.entry import ModelEntry, State
from workbench._server.runtime.model_version import BackendVersion, Ledger, ServedVersion
from workbench._server.runtime.response_cache import ResponseCache
from workbench._server.telemetry import ConfigRecord
from workbench._triton.config import ConfigError, ModelConfig, batching_of, locate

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


_SETTING_NAMES = {
    "max_queue_delay_microseconds": "delay {} µs",
    "preferred_batch_size": "preferred {}",
    "max_batch_size": "max batch {}",
    "instance_count": "instances {}",
}


class Swap:
    def __init__(self, entry: ModelEntry) -> None:
        self._entry = entry
        self._new: dict[int, ServedVersion] = {}
        self._retuned: list[tuple[BackendVersion, Plan, list[Built]]] = []
        self._kept: dict[int, ServedVersion] = {}

    def prepare(self, plan: Plan, build: Callable[[Plan], ServedVersion]) -> None:
        number = plan.source.version
        current = self._entry.served.get(number)
        if current and plan.differs_only_in_batching(current.plan):
            self._kept[number] = current
            if isinstance(current, BackendVersion):
                self._retuned.append((current, plan, current.build_missing(plan)))
        else:
            started = perf_counter_ns()
            self._new[number] = build(plan)
            self._new[number].load_seconds = (perf_counter_ns() - started) / 1e9

    def discard(self) -> None:
        for _, _, built in self._retuned:
            close_instances(built)
        for version in self._new.values():
            version.close()

    def flip(self) -> tuple[str, list[ServedVersion]]:
        """Route to the new plans. Gives a few words on the change, and the copies to drain."""
        entry, before = self._entry, self._entry.served
        old_settings = batching_of(before[max(before)].config) if before else {}
        for running, plan, built in self._retuned:
            running.retune(plan, built)
        for version in self._new.values():
            version.go_live()
        after = entry.served = dict(sorted((self._kept | self._new).items()))
        changes = []
        if after.keys() != before.keys():
            changes.append(f"serving version {', '.join(map(str, after))}")
        elif self._new:
            changes.append("reloaded")
        for name, value in batching_of(after[max(after)].config).items():
            if old_settings.get(name, value) != value:
                changes.append(_SETTING_NAMES[name].format(value))
        summary = ", ".join(changes)
        config, said = after[max(after)].config, summary if before else ""
        entry.trace.note_change(ConfigRecord(perf_counter_ns(), config, said, bool(self._new)))
        replaced = [version for number, version in before.items() if number not in self._kept]
        return summary, replaced


class _Drain:
    def __init__(self, drains: "Drains", entry: ModelEntry, version: ServedVersion) -> None:
        self._drains, self.entry, self._version = drains, entry, version
        self._waiting, self._progress_at = version.waiting, monotonic()
        self.unloaded_at = math.inf
        self.thread = threading.Thread(target=self._run, name="workbench-drain", daemon=True)

    def _run(self) -> None:
        number = self._version.version
        self._version.close(self._out_of_time)
        if not self.entry.served:
            self.entry.captures.clear()
        if self.entry.retired.get(number) == (State.UNLOADING, ""):
            self.entry.retired[number] = (State.UNAVAILABLE, "unloaded")
        self._drains.forget(self)

    def _out_of_time(self) -> bool:
        now = monotonic()
        if self._version.waiting != self._waiting:
            self._waiting, self._progress_at = self._version.waiting, now
        since = min(self._drains.stopped_at, max(self.unloaded_at, self._progress_at))
        return now - since > self._drains.limit_seconds


class Drains:
    """A replaced copy takes as long as it needs. The time limit counts from the server's stop or,
    once its model is unloaded, from the last time that its queue moved.
    """

    def __init__(self, limit_seconds: float) -> None:
        self.limit_seconds = limit_seconds
        self.stopped_at = math.inf
        self._lock = threading.Lock()
        self._drains: list[_Drain] = []

    def start(self, entry: ModelEntry, versions: list[ServedVersion]) -> None:
        with self._lock:
            for version in versions:
                if version.version not in entry.served:
                    entry.retired[version.version] = (State.UNLOADING, "")
                self._drains.append(_Drain(self, entry, version))
                self._drains[-1].thread.start()

    def forget(self, drain: _Drain) -> None:
        """Or it would keep its closed copy in memory."""
        with self._lock:
            self._drains.remove(drain)

    def limit(self, entry: ModelEntry) -> None:
        for drain in self._of(entry):
            drain.unloaded_at = min(drain.unloaded_at, monotonic())

    def limit_all(self) -> None:
        self.stopped_at = min(self.stopped_at, monotonic())

    def wait(self, entry: ModelEntry | None = None) -> None:
        for drain in self._of(entry):
            drain.thread.join()

    def _of(self, entry: ModelEntry | None) -> list[_Drain]:
        with self._lock:
            return [drain for drain in self._drains if entry in (None, drain.entry)]
