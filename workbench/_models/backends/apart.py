"""Backends whose framework runs in child processes, because it could crash the server's.

The processes are the Python backend's, so they restart, abort and end with the server as its do.
Requests are stacked and results are split in the server; a child gets one batch of arrays.
"""

import os
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

from workbench._base.errors import LoadError
from workbench._models.backends.apart_runner import Job
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import Backend, Instance, ModelSource, Placement
from workbench._models.backends.python.backend import PythonBackend
from workbench._models.backends.python.failures import as_error, as_load_error
from workbench._models.backends.python.instance import PythonInstance
from workbench._models.backends.python.process import ModelProcess
from workbench._models.backends.python.services import Services
from workbench._models.backends.python.wire import FailureError, pack, unpack
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import Signature, Tensors

_RUNNER = "workbench._models.backends.apart_runner:BackendRunner"


class ApartBackend(Backend):
    """The `_here` methods are called on the class, in a child. Only they import the framework."""

    def __init__(self, python: PythonBackend) -> None:
        super().__init__()
        self._python = python
        self._gpus: Sequence[int] = ()

    @classmethod
    @abstractmethod
    def describe_here(cls, source: ModelSource) -> Signature: ...

    @classmethod
    @abstractmethod
    def load_here(cls, source: ModelSource, placement: Placement) -> ArrayInstance: ...

    @classmethod
    def gpus_here(cls) -> Sequence[int]:
        return ()

    def describe(self, source: ModelSource) -> Signature:
        if os.name != "posix":
            raise LoadError(f"{self.name} models need Linux or macOS; on Windows, use WSL")
        around = self._python.surroundings(source, source.config.name)
        services = Services(source.config, around, self)
        process = ModelProcess(source, services, services.end, runner=_RUNNER)
        try:
            with self._python.stoppable(source, partial(process.kill, "its load was called off")):
                found: tuple[Signature, Sequence[int]] = process.call("describe", self._job(source))
        except FailureError as error:
            raise as_load_error(error.failure) from None
        finally:
            process.wait(0, "its work was done")
        signature, self._gpus = found
        return signature

    def gpus(self) -> Sequence[int]:
        """As the last `describe` found them, which saves starting a process to ask."""
        return self._gpus

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        child = Child(source, placement, self._python.surroundings(source, placement.name))
        child.args = self._job(source, placement)
        self._python.start(source, child)
        return self._instance(source.config, child)

    def stop_loading(self, model: str | None = None) -> None:
        self._python.stop_loading(model)

    def _job(self, source: ModelSource, placement: Placement | None = None) -> Job:
        # The config's class cannot be pickled, since its module has no importable name.
        config = source.config.SerializeToString()
        return Job(type(self), config, source.folder, source.version, source.staged, placement)

    def _instance(self, config: ModelConfig, child: "Child") -> Instance:
        return ApartInstance(config, child)


class Child(PythonInstance):
    runner = _RUNNER

    def evaluate(self, inputs: Tensors) -> Tensors:
        life = self._life or self._wait_for_restart()
        try:
            return unpack(life.process.call("execute", pack(inputs)))
        except FailureError as error:
            raise as_error(error.failure) from None
        finally:
            if self._life is life:
                self._deaths = 0


class ApartInstance(ArrayInstance):
    def __init__(self, config: ModelConfig, child: Child) -> None:
        super().__init__(config)
        self._child = child

    def execute(self, inputs: Tensors) -> Tensors:
        return self._child.evaluate(inputs)

    def why_unavailable(self) -> str:
        return self._child.why_unavailable()

    def close(self) -> None:
        self._child.close()

    def abort(self) -> None:
        self._child.abort()

    def interrupt(self, because: str) -> bool:
        return self._child.interrupt(because)
