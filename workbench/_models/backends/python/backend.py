"""The Python backend as the runtime sees it."""

import json
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from prometheus_client import Metric

from workbench._base.errors import LoadError
from workbench._models.backends.base import (
    Autofill,
    Backend,
    Host,
    Instance,
    ModelSource,
    Placement,
)
from workbench._models.backends.python.completion import may_complete, merged, what_matters
from workbench._models.backends.python.environments import Environments, environment_identity
from workbench._models.backends.python.failures import as_load_error
from workbench._models.backends.python.instance import PythonInstance
from workbench._models.backends.python.metrics import CustomMetrics
from workbench._models.backends.python.model_log import ModelLog
from workbench._models.backends.python.process import ModelProcess
from workbench._models.backends.python.services import Services, Surroundings
from workbench._models.backends.python.wire import Failure, FailureError
from workbench._triton.config import ConfigError, ModelConfig, from_json, signature_of, to_json
from workbench._triton.tensors import Signature

_REMEMBERED_CONFIGS = 128


class PythonBackend(Backend):
    name = "python"
    filename = "model.py"
    parameters = None
    graph = False
    reads_config = True

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.host = host
        self._metrics = CustomMetrics()
        self._environments = Environments()
        self._logs: dict[str, ModelLog] = {}
        self._lock = threading.Lock()
        self._completed: OrderedDict[Hashable, ModelConfig | Failure] = OrderedDict()
        self._loads: dict[Callable[[], None], str] = {}  # how to stop each one, and its model

    def log(self, model: str) -> ModelLog:
        return self._logs.setdefault(model, ModelLog())

    def complete(self, source: ModelSource, autofill: Autofill) -> ModelConfig:
        if os.name != "posix":
            raise LoadError("Python models need Linux or macOS; on Windows, use WSL")
        environment = environment_identity(source)  # also, a wrong path shows while it is edited
        if not (may_complete(source.file) and autofill.enabled):
            return source.config
        # The editor asks at each keystroke, and each new answer costs a process.
        key = (source.file, source.fingerprint, environment, what_matters(source.config))
        if (outcome := self._completed.get(key)) is None:
            outcome = self.auto_complete(source)
            with self._lock:
                self._completed[key] = outcome
                if len(self._completed) > _REMEMBERED_CONFIGS:
                    self._completed.popitem(last=False)
        if isinstance(outcome, Failure):
            raise as_load_error(outcome)
        return merged(source.config, outcome)

    def describe(self, source: ModelSource) -> Signature:
        return signature_of(self.complete(source, Autofill()))

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        instance = PythonInstance(source, placement, self.surroundings(source, placement.name))
        return self.start(source, instance)

    def start(self, source: ModelSource, instance: PythonInstance) -> Instance:
        try:
            with self.stoppable(source, instance.abort):
                instance.start()
        except FailureError as error:
            instance.close()
            raise as_load_error(error.failure) from None
        return instance

    def stop_loading(self, model: str | None = None) -> None:
        for stop, name in self._loads.copy().items():
            if model in (None, name):
                stop()

    def metrics(self) -> Iterable[Metric]:
        for family, samples in self._metrics.samples().items():
            metric = Metric(family.name, family.description, family.kind)
            for sample in samples:
                metric.add_sample(*sample)
            yield metric

    def auto_complete(self, source: ModelSource) -> ModelConfig | Failure:
        """Gives a conflict with the config. Other failures may pass, as after a `pip install`."""
        owner = object()
        around = self.surroundings(source, source.config.name)
        services = Services(source.config, around, owner)
        process = ModelProcess(source, services, services.end, around.environment)
        try:
            with self.stoppable(source, partial(process.kill, "its load was called off")):
                process.call("load")
                return from_json(process.call("complete", json.dumps(to_json(source.config))))
        except FailureError as error:
            if error.failure.field:
                return error.failure
            raise as_load_error(error.failure) from None
        except ConfigError as error:
            message = f"auto_complete_config in {source.file} made a config that is not valid"
            raise LoadError(f"{message}: {error}") from None
        finally:
            process.wait(0, "its work was done")
            self._metrics.release(owner)

    def surroundings(self, source: ModelSource, instance: str) -> Surroundings:
        write = partial(self.log(source.config.name).write, instance)
        environment = self._environments.of(source) if source.config.backend == self.name else None
        return Surroundings(self.host, self._metrics, write, environment)

    @contextmanager
    def stoppable(self, source: ModelSource, stop: Callable[[], None]) -> Iterator[None]:
        self._loads[stop] = source.config.name
        try:
            yield
        finally:
            del self._loads[stop]
