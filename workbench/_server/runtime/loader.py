"""Changes what a model serves without dropping a request. A failed load leaves the old model.

A load first builds and warms up what the new plans need, beside the versions that are serving.
Requests are then routed to the new versions in one step. Each replaced or unloaded version drains:
it answers the requests that it has accepted, on a thread of its own, and then closes.
"""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic, perf_counter_ns

from workbench._base.errors import LoadError, UnavailableError, WorkbenchError
from workbench._base.frameworks import importing_frameworks
from workbench._models.backends.python.environments import environment_identity
from workbench._models.backends.registry import Backends
from workbench._models.loading.fallbacks import build_or_fall_back
from workbench._models.loading.instances import Built, close_instances
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import Plan, plan_model
from workbench._models.repository import ModelFolder
from workbench._server.runtime.ensemble import EnsembleVersion, Route, check_members
from workbench._server.runtime.entry import ModelEntry, State, VersionState
from workbench._server.runtime.model_version import BackendVersion, ServedVersion
from workbench._server.runtime.response_cache import ResponseCache
from workbench._server.telemetry import ConfigRecord, Telemetry
from workbench._triton.config import ConfigError, ModelConfig, batching_of, locate

_SETTING_NAMES = {
    "max_queue_delay_microseconds": "delay {} µs",
    "preferred_batch_size": "preferred {}",
    "max_batch_size": "max batch {}",
    "instance_count": "instances {}",
}
_CHECKED_BATCHES = 8  # a new engine is checked on one request from each of the last ones
_log = logging.getLogger("workbench")


@contextmanager
def explained(folder: ModelFolder, text: str | None) -> Iterator[None]:
    """Turn any error of a load into one of ours, with the config's file and line if known."""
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


@dataclass
class _Swap:
    """What has been built for a change, before any request is routed to it."""

    new: dict[int, ServedVersion] = field(default_factory=dict)
    kept: dict[int, ServedVersion] = field(default_factory=dict)
    # Kept versions, with their new batching settings and the instances that those add.
    reconfigured: list[tuple[BackendVersion, Plan, list[Built]]] = field(default_factory=list)
    summary: str = ""  # once it is live


@dataclass(eq=False)
class _Drain:
    entry: ModelEntry
    version: ServedVersion
    waiting: int  # the length of its queue at `progress_at`
    progress_at: float
    unloaded_at: float = math.inf


class Loader:
    def __init__(self, backends: Backends, options: RuntimeOptions, route: Route) -> None:
        self._backends, self._options, self._route = backends, options, route
        self._cache = ResponseCache(options.cache_bytes) if options.cache_bytes else None
        self._lock = threading.Lock()
        self._drains: dict[_Drain, threading.Thread] = {}
        self._drain_seconds, self._stopped_at = options.drain_seconds, math.inf

    @property
    def stopped(self) -> bool:
        return self._stopped_at < math.inf

    def plan(self, folder: ModelFolder, written: ModelConfig, text: str, serial: int) -> list[Plan]:
        """What to serve. Under a new `serial`, a Python model or a function is built anew."""
        plans = plan_model(folder, written, self._backends, self._options, text)
        for plan in plans:
            if plan.backend is None:
                check_members(plan.source.config, self._route)
        return [_with_code_identity(plan, serial) for plan in plans]

    def swap(self, entry: ModelEntry, plans: list[Plan]) -> str:
        """Serve `plans`, and return a summary of the change."""
        with self.building(entry, plans) as swap:
            pass
        return swap.summary

    @contextmanager
    def building(self, entry: ModelEntry, plans: list[Plan]) -> Iterator[_Swap]:
        """Build what `plans` need. They go live when the block ends, unless it raises."""
        swap, before = _Swap(), entry.served
        try:
            plans = [self._prepare_or_fall_back(swap, entry, plan) for plan in plans]
            if self.stopped:
                raise UnavailableError("the server is stopped; start it again with wb.serve()")
            yield swap
        except BaseException:
            for _, _, built in swap.reconfigured:
                close_instances(built)
            for version in swap.new.values():
                version.close()
            raise
        summary = swap.summary = _go_live(swap, entry)
        if self._cache and entry.served != before:
            self._cache.note_model_change()
        entry.error, entry.lacks_member = "", False
        entry.warnings = list(dict.fromkeys(w for plan in plans for w in plan.warnings))
        entry.inactive = {n: s for n, s in entry.inactive.items() if n not in entry.served}
        self._start_drains(entry, [each for n, each in before.items() if n not in swap.kept])
        if summary:
            _log.info("model '%s': %s", entry.name, summary)
            for warning in entry.warnings:
                _log.warning("model '%s': %s", entry.name, warning.message)

    def _prepare_or_fall_back(self, swap: _Swap, entry: ModelEntry, plan: Plan) -> Plan:
        """Returns the plan that was built."""
        if "gpu" in plan.accelerators:
            batches = entry.captures.recent()[:_CHECKED_BATCHES]
            plan = replace(plan, recorded=[batch.requests[0][0] for batch in batches])
        current = entry.served.get(plan.source.version)
        prepare = partial(self._prepare, swap, entry)
        return build_or_fall_back(plan, prepare, current.plan if current else None)[0]

    def _prepare(self, swap: _Swap, entry: ModelEntry, plan: Plan) -> None:
        number = plan.source.version
        current = entry.served.get(number)
        if current and plan.differs_only_in_batching(current.plan):
            if isinstance(current, BackendVersion):
                swap.reconfigured.append((current, plan, current.build_missing(plan)))
            swap.kept[number] = current
            return
        started = perf_counter_ns()
        telemetry = Telemetry(entry.statistics[number], entry.trace, entry.captures)
        if plan.backend is None:
            swap.new[number] = EnsembleVersion(plan, telemetry, self._cache, self._route)
        else:
            swap.new[number] = BackendVersion(plan, telemetry, self._cache, self._options)
        swap.new[number].load_seconds = (perf_counter_ns() - started) / 1e9

    def unload(self, entry: ModelEntry) -> None:
        """Returns at once; accepted requests are still answered."""
        served = entry.served
        entry.mark(served, State.UNLOADING)
        entry.served, entry.error, entry.lacks_member, entry.warnings = {}, "", False, []
        entry.override = entry.uploaded = None
        if self._cache:
            self._cache.note_model_change()
        self._start_drains(entry, list(served.values()))
        for drain in self._drains_of(entry):
            drain.unloaded_at = min(drain.unloaded_at, monotonic())

    def stop(self) -> None:
        """Refuse further loads, and start the time limit of every drain."""
        self._stopped_at = min(self._stopped_at, monotonic())

    def wait_until_drained(self, entry: ModelEntry | None = None) -> None:
        for thread in self._drains_of(entry).values():
            thread.join()

    def _drains_of(self, entry: ModelEntry | None) -> dict[_Drain, threading.Thread]:
        with self._lock:
            return {d: thread for d, thread in self._drains.items() if entry in (None, d.entry)}

    def _start_drains(self, entry: ModelEntry, versions: list[ServedVersion]) -> None:
        with self._lock:
            for version in versions:
                if version.version not in entry.served:
                    entry.mark([version.version], State.UNLOADING)
                drain = _Drain(entry, version, version.waiting, monotonic())
                thread = threading.Thread(
                    target=self._drain, args=[drain], name="workbench-drain", daemon=True
                )
                self._drains[drain] = thread
                thread.start()

    def _drain(self, drain: _Drain) -> None:
        entry, number = drain.entry, drain.version.version
        drain.version.close(lambda: self._out_of_time(drain))
        if not entry.served:
            entry.captures.clear()
        if entry.inactive.get(number) == VersionState(State.UNLOADING):
            entry.inactive[number] = VersionState(State.UNAVAILABLE, "unloaded", unloaded=True)
        with self._lock:
            del self._drains[drain]

    def _out_of_time(self, drain: _Drain) -> bool:
        """A replaced version takes as long as it needs.

        The limit counts from the server's stop or, once the model is unloaded, from the last time
        that the version's queue moved.
        """
        now = monotonic()
        if drain.version.waiting != drain.waiting:
            drain.waiting, drain.progress_at = drain.version.waiting, now
        since = min(self._stopped_at, max(drain.unloaded_at, drain.progress_at))
        return now - since > self._drain_seconds


def _with_code_identity(plan: Plan, serial: int) -> Plan:
    """The user's code depends on more than the model's files, so its fingerprint holds more."""
    source = plan.source
    if source.config.backend not in ("python", "function"):
        return plan
    environment = environment_identity(source) if source.config.backend == "python" else None
    fingerprint = (source.fingerprint, environment, serial)
    return replace(plan, source=replace(source, fingerprint=fingerprint))


def _go_live(swap: _Swap, entry: ModelEntry) -> str:
    """Route requests to the swap's versions. Returns a summary of the change."""
    before = entry.served
    old_settings = batching_of(before[max(before)].config) if before else {}
    for running, plan, built in swap.reconfigured:
        running.reconfigure(plan, built)
    for version in swap.new.values():
        version.go_live()
    after = entry.served = dict(sorted((swap.kept | swap.new).items()))
    config, changes = after[max(after)].config, []
    if after.keys() != before.keys():
        changes.append(f"serving version {', '.join(map(str, after))}")
    elif swap.new:
        changes.append("reloaded")
    for name, value in batching_of(config).items():
        if old_settings.get(name, value) != value:
            changes.append(_SETTING_NAMES[name].format(value))
    summary = ", ".join(changes)
    record = ConfigRecord(perf_counter_ns(), config, summary if before else "", bool(swap.new))
    entry.trace.note_change(record)
    return summary
