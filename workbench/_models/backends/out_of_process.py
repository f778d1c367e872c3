"""Base classes for a backend whose framework could crash the server, so runs in child processes.

The processes are the Python backend's, so they restart, abort and end with the server in the same
way. Requests are stacked and results are split in the server; a child gets one batch of arrays.
"""

import os
import traceback
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from workbench._base.errors import LoadError, WorkbenchError
from workbench._base.frameworks import importing_frameworks
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import Backend, Instance, ModelSource, Placement
from workbench._models.backends.python.backend import PythonBackend
from workbench._models.backends.python.instance import ModelProcess, PythonInstance
from workbench._models.backends.python.messages import Failure, FailureError, Packed, pack, unpack
from workbench._models.backends.python.services import Services, as_error, as_failure, as_load_error
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import Signature, Tensors

_RUNNER = "workbench._models.backends.out_of_process:BackendRunner"


class LoadArguments(NamedTuple):
    backend: Any  # a subclass of OutOfProcessBackend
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

    def describe(self, arguments: LoadArguments) -> Any:
        backend, source = arguments.backend, arguments.source()
        return self._guarded(
            lambda: (backend.describe_in_child(source), tuple(backend.gpus_in_child()))
        )

    def initialize(self, arguments: LoadArguments) -> None:
        self._instance = self._guarded(
            lambda: arguments.backend.load_in_child(arguments.source(), arguments.placement)
        )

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


class OutOfProcessBackend(Backend):
    """Only the `_in_child` methods, which run in a child process, may import the framework."""

    def __init__(self, python: PythonBackend) -> None:
        super().__init__()
        self._python = python
        self._gpus: Sequence[int] = ()

    @classmethod
    @abstractmethod
    def describe_in_child(cls, source: ModelSource) -> Signature: ...

    @classmethod
    @abstractmethod
    def load_in_child(cls, source: ModelSource, placement: Placement) -> ArrayInstance: ...

    @classmethod
    def gpus_in_child(cls) -> Sequence[int]:
        return ()

    def describe(self, source: ModelSource) -> Signature:
        if os.name != "posix":
            raise LoadError(f"{self.name} models need Linux or macOS; on Windows, use WSL")
        context = self._python.context_for(source, source.config.name)
        services = Services(source.config, context, self)
        process = ModelProcess(source, services, services.end, runner=_RUNNER)
        try:
            with self._python.stoppable(source, partial(process.kill, "its load was called off")):
                found: tuple[Signature, Sequence[int]] = process.call(
                    "describe", self._arguments(source)
                )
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
        child = ChildInstance(source, placement, self._python.context_for(source, placement.name))
        child.args = self._arguments(source, placement)
        self._python.start(source, child)
        return self._instance(source.config, child)

    def stop_loading(self, model: str | None = None) -> None:
        self._python.stop_loading(model)

    def _arguments(self, source: ModelSource, placement: Placement | None = None) -> LoadArguments:
        # The config's class cannot be pickled, since its module has no importable name.
        config = source.config.SerializeToString()
        return LoadArguments(
            type(self), config, source.folder, source.version, source.staged, placement
        )

    def _instance(self, config: ModelConfig, child: "ChildInstance") -> Instance:
        return OutOfProcessInstance(config, child)


class ChildInstance(PythonInstance):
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


class OutOfProcessInstance(ArrayInstance):
    def __init__(self, config: ModelConfig, child: ChildInstance) -> None:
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
