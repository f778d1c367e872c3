"""The part of `Model` that finds what is wrong with its files."""

import contextlib

from workbench._api.handle import ModelHandle
from workbench._doctor import Depth, Examiner, Report
from workbench._errors import WorkbenchError
from workbench._runtime.catalog import stamp


class Diagnosing(ModelHandle):
    def doctor(self) -> Report:
        """What is wrong with the model as it is stored. The report's `fix()` mends and loads it."""
        self._wait_until_loaded()
        folder = self._runtime.folder(self.name)
        return Report(self._examiner(), [folder], self._depth_to_check, self._load_mended)._run()

    def _examiner(self) -> Examiner:
        runtime = self._runtime
        return Examiner(runtime.backends, runtime.options, runtime.catalog.find)

    def _depth_to_check(self) -> Depth:
        """Files that are being served have been through the rest of a load already."""
        entry = self._entry
        is_served = entry.served and entry.stamp == stamp(self._runtime.folder(self.name))
        return Depth.SERVED if is_served and not entry.error else Depth.LOAD

    def _load_mended(self) -> None:
        if self._server.running and (self._entry.served or self._entry.error):
            with contextlib.suppress(WorkbenchError):  # the next report gives the cause
                self._runtime.load(self.name)
