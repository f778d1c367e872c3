"""Base classes for a backend whose framework could crash the server, so runs in child processes.

The processes are the Python backend's, so they restart, abort and end with the server in the same
way. Requests are stacked and results are split in the server; a child gets one batch of arrays.
"""

import os
import traceback
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from workbench._base import cuda_context
from workbench._base.errors import LoadError, WorkbenchError
from workbench._base.frameworks import importing_frameworks
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import Backend, Instance, ModelSource, Placement
from workbench._models.backends.python.backend import PythonBackend
from workbench._models.backends.python.instance import PythonInstance
from workbench._models.backends.python.messages import Failure, FailureError, Packed, pack, unpack
from workbench._models.backends.python.services import as_error, as_failure, as_load_error
from workbench._models.backends.tensorrt import cuda
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import Signature, Tensors

_RUNNER = "workbench._models.backends.out_of_process:BackendRunner"


class BackendRunner:
    """The child's side. It calls a backend as the server would, and reports its errors."""

    _instance: ArrayInstance

    def __init__(self, name: str, *_paths: str) -> None:
        self._name = name

    def load(self) -> None:
        """The framework is imported by the first call that needs it."""

    def describe(self, backend: Any, source: ModelSource) -> tuple[Signature, Sequence[int]]:
        with self._reporting_errors():
            return backend.describe_in_child(_parsed(source)), tuple(backend.gpus_in_child())

    def initialize(self, arguments: tuple[Any, ModelSource, Placement]) -> None:
        backend, source, placement = arguments
        with self._reporting_errors():
            self._instance = backend.load_in_child(_parsed(source), placement)
        self._gpu = placement.gpu

    def execute(self, inputs: Packed) -> Packed:
        with self._reporting_errors():
            return pack(self._instance.execute(unpack(inputs)))

    def has_lost_cuda(self) -> bool:
        if self._gpu is not None:
            cuda.probe(self._gpu)
        return bool(cuda_context.why_lost())

    def count_cuda_graphs(self) -> int:
        return self._instance.count_cuda_graphs()

    def finalize(self) -> None:
        with self._reporting_errors():
            self._instance.close()

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            with importing_frameworks():
                yield
        except WorkbenchError as error:
            raise FailureError(as_failure(error)) from None
        except Exception as error:
            message = f"model '{self._name}' failed: {type(error).__name__}: {error}"
            raise FailureError(Failure(message, traceback=traceback.format_exc())) from None


def _serialized(source: ModelSource) -> ModelSource:
    """A config cannot be pickled, since its class's module has no importable name."""
    return replace(source, config=source.config.SerializeToString(), fingerprint=None)


def _parsed(source: ModelSource) -> ModelSource:
    return replace(source, config=ModelConfig.FromString(source.config))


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
        try:
            with self._python.temporary_process(source, _RUNNER) as process:
                signature, self._gpus = process.call("describe", type(self), _serialized(source))
        except FailureError as error:
            raise as_load_error(error.failure) from None
        return cast(Signature, signature)

    def gpus(self) -> Sequence[int]:
        """As the last `describe` found them, which saves starting a process to ask."""
        return self._gpus

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        arguments = type(self), _serialized(source), placement
        child = self._python.start(source, placement, _RUNNER, arguments)
        return self._instance(source.config, child)

    def stop_loading(self, model: str | None = None) -> None:
        self._python.stop_loading(model)

    def _instance(self, config: ModelConfig, child: PythonInstance) -> Instance:
        return OutOfProcessInstance(config, child)


class OutOfProcessInstance(ArrayInstance):
    def __init__(self, config: ModelConfig, child: PythonInstance) -> None:
        super().__init__(config)
        self._child = child

    def execute(self, inputs: Tensors) -> Tensors:
        try:
            return unpack(self._child.call("execute", pack(inputs)))
        except FailureError as error:
            self._child.restart_if_cuda_is_lost(error.failure)
            raise as_error(error.failure) from None

    def count_cuda_graphs(self) -> int:
        return int(self._child.call("count_cuda_graphs"))

    def why_unavailable(self) -> str:
        return self._child.why_unavailable()

    def close(self) -> None:
        self._child.close()

    def abort(self) -> None:
        self._child.abort()

    def interrupt(self, because: str) -> bool:
        return self._child.interrupt(because)
