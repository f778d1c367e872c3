"""Reloads a Python model when one of its `.py` files is saved."""

import logging
import threading
from collections.abc import Callable, Sequence
from time import perf_counter

from workbench._base.errors import WorkbenchError
from workbench._models.backends.python.backend import PythonBackend, SavedCode, saved_code
from workbench._server.runtime.entry import ModelEntry

_LOOK_SECONDS = 0.2
_SHARE_OF_TIME = 0.02  # a folder with very many files is looked at less often


class SaveWatcher:
    """Each reload has a thread of its own, so that a slow model holds up no other."""

    def __init__(self, python: PythonBackend, reload: Callable[[ModelEntry], None]) -> None:
        self._python, self._reload = python, reload
        self._seen: dict[str, SavedCode] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._loading: set[str] = set()

    def run(self, entries: Callable[[], Sequence[ModelEntry]], stopping: threading.Event) -> None:
        pause = _LOOK_SECONDS
        while not stopping.wait(pause):
            began = perf_counter()
            for entry in entries():
                self._look(entry)
            pause = min(max(_LOOK_SECONDS, (perf_counter() - began) / _SHARE_OF_TIME), 2)
        for thread in self._threads.values():
            thread.join()

    def _look(self, entry: ModelEntry) -> None:
        name, served = entry.name, entry.served.values()
        if entry.code_folder is None or any(each.config.backend != "python" for each in served):
            return
        code = saved_code(entry.code_folder)
        settled, self._seen[name] = self._seen.get(name) == code, code  # not half written
        if not (settled and code and _saved_files(entry, code)):
            return
        if name in self._loading:
            self._python.stop_loading(name)  # that is the save before, which may never load
        elif not ((thread := self._threads.get(name)) and thread.is_alive()):
            thread = threading.Thread(None, self._take_in, "workbench-save", [entry], daemon=True)
            self._threads[name] = thread
            thread.start()

    def _take_in(self, entry: ModelEntry) -> None:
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
                self._reload(entry)
            except WorkbenchError as error:
                log.write("", logging.ERROR, f"{files} changed, but did not load: {error}")
            else:
                log.write("", logging.INFO, f"{files} changed, and the model was reloaded")
            finally:
                self._loading.discard(entry.name)


def _saved_files(entry: ModelEntry, code: SavedCode) -> list[str]:
    """Those that changed since the last load. A version that nobody has loaded does not count."""
    served = set(map(str, entry.served))
    return sorted(
        {
            "/".join(path)
            for path, _ in code ^ entry.code
            if entry.error or path[0] in served or not path[0].isdecimal()
        }
    )
