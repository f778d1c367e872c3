"""The child's side of `apart`: it calls a backend as the server would, and reports its errors."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from workbench._base.errors import WorkbenchError
from workbench._base.frameworks import importing_frameworks
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import ModelSource, Placement
from workbench._models.backends.python.failures import as_failure
from workbench._models.backends.python.wire import Failure, FailureError, Packed, pack, unpack
from workbench._triton.config import ModelConfig


class Job(NamedTuple):
    backend: Any  # a subclass of ApartBackend
    config: bytes
    folder: Path
    version: int
    staged: Path | None
    placement: Placement | None

    def source(self) -> ModelSource:
        config = ModelConfig.FromString(self.config)
        return ModelSource(self.folder, self.version, config, staged=self.staged)


class BackendRunner:
    _instance: ArrayInstance

    def __init__(self, name: str, *_paths: str) -> None:
        self._name = name

    def load(self) -> None:
        """The framework is imported by the first call that needs it."""

    def describe(self, job: Job) -> Any:
        backend, source = job.backend, job.source()
        return self._guarded(lambda: (backend.describe_here(source), tuple(backend.gpus_here())))

    def initialize(self, job: Job) -> None:
        self._instance = self._guarded(lambda: job.backend.load_here(job.source(), job.placement))

    def execute(self, inputs: Packed) -> Any:
        return self._guarded(lambda: pack(self._instance.execute(unpack(inputs))))

    def finalize(self) -> None:
        self._guarded(self._instance.close)

    def _guarded(self, work: Callable[[], Any]) -> Any:
        try:
            with importing_frameworks():
                return work()
        except WorkbenchError as error:
            raise FailureError(as_failure(error)) from None
        except Exception as error:
            message = f"model '{self._name}' failed: {type(error).__name__}: {error}"
            raise FailureError(Failure(message, traceback=traceback.format_exc())) from None
