"""The loads that nobody calls for: those at start, by polling, and when code is saved."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from workbench._base import progress
from workbench._base.errors import WorkbenchError
from workbench._models.repository.catalog import stamp
from workbench._server.runtime.saves import SaveWatcher

if TYPE_CHECKING:
    from workbench._server.runtime.runtime import Runtime

_LOADS_AT_ONCE = 4


class Keeper:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._options = runtime.options
        self._wanted: list[str] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="workbench-models", daemon=True)

    def start(self) -> None:
        options = self._options
        everything = options.control_mode != "explicit" or "*" in options.startup_models
        self._wanted = self._runtime.catalog.names() if everything else [*options.startup_models]
        for name in self._wanted:
            self._runtime.entry(name).loading = True
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        while self._thread.is_alive() or self._runtime.loading:
            for backend in self._runtime.backends:
                backend.stop_loading()
            for repository in self._runtime.catalog.repositories:
                progress.stop(repository.root)
            time.sleep(0.01)

    def poll(self) -> None:
        """Follow the repository: load what is new or changed, and unload what is gone."""
        runtime = self._runtime
        stored = runtime.catalog.names()
        for entry in runtime.tried():
            if entry.name not in stored:
                runtime.unload(entry.name)
                entry.stamp = None
        changed = False
        for name in stored:
            with contextlib.suppress(OSError, WorkbenchError):  # it is being copied or deleted
                if stamp(runtime.folder(name)) != runtime.entry(name).stamp:
                    self._try_load(name)
                    changed = True
        for name in stored if changed else ():
            if runtime.entry(name).lacks_member:
                self._try_load(name)

    def _keep(self) -> None:
        runtime = self._runtime
        try:
            with ThreadPoolExecutor(_LOADS_AT_ONCE, "workbench-start") as pool:
                pool.map(self._try_load, self._wanted)
        finally:
            runtime.started.set()
        if self._options.reload_on_save:
            watcher = SaveWatcher(runtime.backends.python, runtime.reload_code)
            watcher.run(runtime.tried, self._stopping)
        while self._options.poll_seconds and not self._stopping.wait(self._options.poll_seconds):
            with contextlib.suppress(OSError, WorkbenchError):  # the repository is away for now
                self.poll()

    def _try_load(self, name: str) -> None:
        entry = self._runtime.entry(name)
        try:
            if not self._stopping.is_set():
                self._runtime.load(name)
        except WorkbenchError as error:
            entry.error = self._options.as_given(str(error))
        entry.loading = False
