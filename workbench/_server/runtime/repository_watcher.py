"""Loads models by itself: at start, when the repository changes, and when code is saved."""

import contextlib
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import TYPE_CHECKING

from workbench._base import progress
from workbench._base.errors import WorkbenchError
from workbench._models.backends.python.backend import SavedCode, saved_code
from workbench._models.repository.catalog import stamp
from workbench._server.runtime.entry import ModelEntry

if TYPE_CHECKING:
    from workbench._server.runtime.runtime import Runtime

_LOADS_AT_ONCE = 4
_SAVE_CHECK_SECONDS = 0.2
_SHARE_OF_TIME = 0.02  # spent on checks, so a folder with very many files is checked less often


class RepositoryWatcher:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._options = runtime.options
        self._wanted: list[str] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="workbench-models", daemon=True)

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

    def _run(self) -> None:
        runtime = self._runtime
        try:
            with ThreadPoolExecutor(_LOADS_AT_ONCE, "workbench-start") as pool:
                pool.map(self._try_load, self._wanted)
        finally:
            runtime.started.set()
        if self._options.reload_on_save:
            _SaveWatcher(runtime).run(self._stopping)
        while self._options.poll_seconds and not self._stopping.wait(self._options.poll_seconds):
            with contextlib.suppress(OSError, WorkbenchError):  # the repository is away for now
                self.poll()

    def _try_load(self, name: str) -> None:
        entry = self._runtime.entry(name)
        try:
            if not self._stopping.is_set():
                self._runtime.load(name, rebuild=False)
        except WorkbenchError as error:
            entry.error = self._options.as_given(str(error))
        entry.loading = False


class _SaveWatcher:
    """Reloads a Python model when one of its `.py` files is saved.

    Each reload has a thread of its own, so that a slow model holds up no other.
    """

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._python = runtime, runtime.backends.python
        self._seen: dict[str, SavedCode] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._loading: set[str] = set()

    def run(self, stopping: threading.Event) -> None:
        pause = _SAVE_CHECK_SECONDS
        while not stopping.wait(pause):
            began = perf_counter()
            for entry in self._runtime.tried():
                self._check(entry)
            pause = min(max(_SAVE_CHECK_SECONDS, (perf_counter() - began) / _SHARE_OF_TIME), 2)
        for thread in self._threads.values():
            thread.join()

    def _check(self, entry: ModelEntry) -> None:
        name, served = entry.name, entry.served.values()
        if entry.code_folder is None or any(each.config.backend != "python" for each in served):
            return
        code = saved_code(entry.code_folder)
        settled, self._seen[name] = self._seen.get(name) == code, code  # not half written
        if not (settled and code and _saved_files(entry, code)):
            return
        if name in self._loading:
            self._python.stop_loading(name)  # the previous save, which may never finish loading
        elif not ((thread := self._threads.get(name)) and thread.is_alive()):
            thread = threading.Thread(None, self._reload, "workbench-save", [entry], daemon=True)
            self._threads[name] = thread
            thread.start()

    def _reload(self, entry: ModelEntry) -> None:
        log = self._python.log(entry.name)
        with entry.lock:  # meanwhile it may have been loaded or unloaded by hand
            if not (entry.code_folder and (entry.served or entry.error)):
                return
            code = saved_code(entry.code_folder)
            if not (files := ", ".join(_saved_files(entry, code))):
                return
            entry.code = code
            self._loading.add(entry.name)
            try:
                self._runtime.reload_code(entry)
            except WorkbenchError as error:
                log.write("", logging.ERROR, f"{files} changed, but did not load: {error}")
            else:
                log.write("", logging.INFO, f"{files} changed, and the model was reloaded")
            finally:
                self._loading.discard(entry.name)


def _saved_files(entry: ModelEntry, code: SavedCode) -> list[str]:
    """The files that changed since the last load, except in versions that are not loaded."""
    served = set(map(str, entry.served))
    return sorted(
        {
            "/".join(path)
            for path, _ in code ^ entry.code
            if entry.error or path[0] in served or not path[0].isdecimal()
        }
    )
