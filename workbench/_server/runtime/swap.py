"""Changing what a model serves without dropping a request.

A `Swap` first builds and warms whatever the new plans need, beside what is serving. It is then
either discarded or flipped; only a flip is seen by clients.
"""

from collections.abc import Callable
from time import perf_counter_ns

from workbench._models.loading.instances import Built, close_instances
from workbench._models.loading.planning import Plan
from workbench._server.runtime.entry import ModelEntry
from workbench._server.runtime.instances import BackendVersion
from workbench._server.runtime.served import ServedVersion
from workbench._server.telemetry import ConfigRecord
from workbench._triton.config import batching_of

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
