"""The runs panel: measurements side by side, to name, overlay, save and open."""

from collections.abc import Hashable
from functools import lru_cache, partial
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from workbench._base.display import Table
from workbench._base.errors import RequestError
from workbench._base.files import file_identity
from workbench._lab.run import KEPT_RUNS, Run, RunHistory, Runs, describe_batching
from workbench._lab.run_file import SUFFIX, holds_runs, read
from workbench._notebook.panels import assets
from workbench._notebook.panels.panel import Panel, State, explain, free_path
from workbench._notebook.panels.panel_load import with_loads_paused

if TYPE_CHECKING:
    from workbench._api import Model
    from workbench._lab.load.jobs import Benchmark

_LEVELS = (1, 4, 16, 64)
_PERCENTS = (0, 1, 2, *range(5, 96, 5), 97, 98, 99, 99.5)
_LISTED_FILES = 50


class RunsPanel(Panel):
    """Shows the given runs, or those that a model keeps and a button to measure more."""

    def __init__(self, subject: "Model | Runs") -> None:
        self._model = None if isinstance(subject, Runs) else subject
        self._history = (
            RunHistory(subject, most=None) if isinstance(subject, Runs) else subject._history
        )
        self._benchmark: Benchmark | None = None
        self._points: WeakKeyDictionary[Run, State] = WeakKeyDictionary()
        super().__init__(self._model._server if self._model else None)

    def _describe(self) -> State:
        model, benchmark = self._model, self._benchmark
        lines = [
            {"name": name, "points": [self._point(run) for run in runs]}
            for name, runs in groupby(self._history.runs, lambda run: run.name)
        ]
        files = sorted(Path.cwd().glob(f"*{SUFFIX}"), reverse=True) if self._watched else []
        return {
            "model": model and {"name": model.name, "state": model.state, "reason": model.reason},
            "levels": _LEVELS,
            "progress": benchmark.progress if benchmark and not benchmark.done else None,
            "stage": benchmark.stage if benchmark and not benchmark.done else None,
            "failure": explain(benchmark.error) if benchmark and benchmark.error else None,
            "lines": lines,
            "percents": _PERCENTS,
            "files": [file.name for file in islice(filter(_can_open, files), _LISTED_FILES)],
            "kept": KEPT_RUNS,
            "dropped": self._history.dropped,
            "plotly": assets.plotly_reference() if lines and self._watched else None,
        }

    def _point(self, run: Run) -> State:
        if run not in self._points:
            latencies = 1000 * (run.finish_times - run.send_times)
            latencies = latencies[np.isfinite(latencies)]
            batching, version = run.settings.batching, run.settings.version
            self._points[run] = {
                "model": run.settings.model + ("" if version is None else f" v{version}"),
                "errors": run.errors,
                "traffic": str(run.settings.traffic),
                "batching": describe_batching(batching) if batching else "",
                "throughput": run.throughput,
                **run.latency_ms,
                "mean_batch_size": run.mean_batch_size,
                "marks": run.marks,
                "notices": run.notices,
                "spread": np.percentile(latencies, _PERCENTS) if len(latencies) else [],
            }
        return self._points[run]

    def _on_measure(self, name: str, seconds: float | None = None) -> None:
        assert self._model
        self._on_stop()
        start = partial(self._model.benchmark, _LEVELS, name=name.strip(), seconds=seconds)
        self._benchmark = with_loads_paused(self._model._server, start)

    def _on_stop(self) -> None:
        if self._benchmark:
            self._benchmark.stop()

    def _on_rename(self, name: str, to: str) -> None:
        self._history.rename(name, to)

    def _on_remove(self, name: str) -> None:
        self._history.remove(name)

    def _on_save(self, kind: str) -> str:
        runs = self._history.runs
        subject = f"{self._model.name}-runs" if self._model else "runs"
        path = free_path(subject, ".csv" if kind == "csv" else SUFFIX)
        (runs.to_csv if kind == "csv" else runs.save)(path)
        return str(path)

    def _on_open(self, name: str) -> int:
        found = read(Path.cwd() / name)
        if not isinstance(found, Run | Runs):
            raise RequestError(f"{name} now holds a recording, not runs; choose another file")
        return self._history.open([found] if isinstance(found, Run) else found)

    def _on_load_model(self) -> None:
        assert self._model
        self._model._server.load(self._model.name)

    def _table(self) -> Table:
        return self._history.runs._table()


def _can_open(path: Path) -> bool:
    return path.is_file() and _holds_runs(path, file_identity(path.stat()))


@lru_cache(maxsize=1024)  # the list is made twice a second
def _holds_runs(path: Path, _identity: Hashable) -> bool:
    return holds_runs(path)
