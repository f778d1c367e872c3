"""The Python backend: completing a config, starting instances, and keeping each model's log."""

import ast
import json
import logging
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from prometheus_client import Metric

from workbench._base.child_process import MAX_LINE_CHARACTERS
from workbench._base.errors import LoadError
from workbench._base.files import file_identity
from workbench._models.backends.base import (
    Autofill,
    Backend,
    Host,
    Instance,
    ModelSource,
    Placement,
)
from workbench._models.backends.python.environments import Environments, environment_identity
from workbench._models.backends.python.instance import (
    PYTHON_RUNNER,
    ModelProcess,
    PythonInstance,
    initialize_args,
)
from workbench._models.backends.python.messages import Failure, FailureError
from workbench._models.backends.python.metrics import CustomMetrics
from workbench._models.backends.python.observer import OBSERVING_RUNNER, RECORDS
from workbench._models.backends.python.outputs import Mismatches
from workbench._models.backends.python.services import InstanceContext, Services, as_load_error
from workbench._triton.config import ConfigError, ModelConfig, from_json, signature_of, to_json
from workbench._triton.config.proto import copy_of
from workbench._triton.tensors import Signature

_LINES = 500
_log = logging.getLogger("workbench")
_REMEMBERED_CONFIGS = 128
SavedCode: TypeAlias = frozenset[tuple[tuple[str, ...], Hashable]]  # each file's path and state


class LogLine(NamedTuple):
    """One line that a Python model printed or logged.

    Attributes:
        time: When it was written, in seconds since the epoch.
        level: Its level, as in the `logging` module. A printed line is INFO.
        instance: The name of the model instance that wrote it.
        text: The line itself.
    """

    time: float
    level: int
    instance: str
    text: str


class ModelLog:
    """A model's latest lines. It outlives the instances, so it also covers a failed load."""

    def __init__(self) -> None:
        self._lines: deque[LogLine] = deque(maxlen=_LINES)

    def write(self, instance: str, level: int, text: str) -> None:
        self._lines.append(LogLine(time.time(), level, instance, text[:MAX_LINE_CHARACTERS]))
        _log.log(level, "%s: %s", instance, text)

    def lines(self) -> list[LogLine]:
        return list(self._lines.copy())


class PythonBackend(Backend):
    name = "python"
    filename = "model.py"
    parameters = None
    graph = False
    reads_config = True

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.host = host
        self.usage_records: Path | None = None
        self._metrics = CustomMetrics()
        self._environments = Environments()
        self._logs: dict[str, ModelLog] = {}
        self._mismatches: WeakValueDictionary[Hashable, Mismatches] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._completed: OrderedDict[Hashable, ModelConfig | Failure] = OrderedDict()
        self._loads: dict[Callable[[], None], str] = {}  # how to stop each one, and its model

    def log(self, model: str) -> ModelLog:
        return self._logs.setdefault(model, ModelLog())

    def complete(self, source: ModelSource, autofill: Autofill) -> ModelConfig:
        if os.name != "posix":
            raise LoadError("Python models need Linux or macOS; on Windows, use WSL")
        environment = environment_identity(source)  # also, a wrong path shows while it is edited
        if not (_may_complete(source.file) and autofill.enabled):
            return source.config
        # The editor asks at each keystroke, and each new answer costs a process.
        key = (source.file, source.fingerprint, environment, _completion_key(source.config))
        if (outcome := self._completed.get(key)) is None:
            outcome = self.auto_complete(source)
            with self._lock:
                self._completed[key] = outcome
                if len(self._completed) > _REMEMBERED_CONFIGS:
                    self._completed.popitem(last=False)
        if isinstance(outcome, Failure):
            raise as_load_error(outcome)
        return _merge_completed(source.config, outcome)

    def describe(self, source: ModelSource) -> Signature:
        return signature_of(self.complete(source, Autofill()))

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        runner, arguments = PYTHON_RUNNER, initialize_args(source, placement)
        if self.usage_records:
            runner, arguments[RECORDS] = OBSERVING_RUNNER, str(self.usage_records)
        return self.start(source, placement, runner, arguments)

    def start(
        self, source: ModelSource, placement: Placement, runner: str, arguments: object
    ) -> PythonInstance:
        context = self._context(source, placement.name)
        context = replace(context, mismatches=self.mismatches(source))
        instance = PythonInstance(source, context, runner, arguments)
        instance.notes = context.mismatches.notices
        try:
            with self._stoppable(source, instance.abort):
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
        """The config as the model completes it, or its conflict with the written config.

        Other failures are raised and not remembered, since a `pip install` may mend them.
        """
        try:
            with self.temporary_process(source, PYTHON_RUNNER) as process:
                process.call("load")
                return from_json(process.call("complete", json.dumps(to_json(source.config))))
        except FailureError as error:
            if error.failure.field:
                return error.failure
            raise as_load_error(error.failure) from None
        except ConfigError as error:
            message = f"auto_complete_config in {source.file} made a config that is not valid"
            raise LoadError(f"{message}: {error}") from None

    @contextmanager
    def temporary_process(self, source: ModelSource, runner: str) -> Iterator[ModelProcess]:
        """A process that only inspects the model, and is killed at the end of the block."""
        owner = object()
        context = self._context(source, source.config.name)
        services = Services(source.config, context, owner)
        process = ModelProcess(source, services, services.end, context.environment, runner)
        try:
            with self._stoppable(source, partial(process.kill, "its load was called off")):
                yield process
        finally:
            process.wait(0, "its work was done")
            self._metrics.release(owner)

    def mismatches(self, source: ModelSource) -> Mismatches:
        """Instances share theirs if they come from the same code, and differ only in batching."""
        config = copy_of(source.config)
        config.ClearField("dynamic_batching")
        config.ClearField("instance_group")
        key = (source.file, saved_code(source.folder), config.SerializeToString(deterministic=True))
        with self._lock:
            return self._mismatches.setdefault(key, Mismatches())

    def _context(self, source: ModelSource, instance: str) -> InstanceContext:
        write = partial(self.log(source.config.name).write, instance)
        environment = self._environments.of(source) if source.config.backend == self.name else None
        return InstanceContext(self.host, self._metrics, write, environment)

    @contextmanager
    def _stoppable(self, source: ModelSource, stop: Callable[[], None]) -> Iterator[None]:
        self._loads[stop] = source.config.name
        try:
            yield
        finally:
            del self._loads[stop]


def _may_complete(file: Path) -> bool:
    """False if the text shows that there is no `auto_complete_config`, which saves a process."""
    if file.suffix != ".py":
        raise LoadError(f"{file} must end in .py; rename it, and change default_model_filename")
    try:
        source = file.read_bytes()
    except OSError as error:
        raise LoadError(
            f"cannot read {file}: {error.strerror}; a Python model's version folder needs "
            "that file, with a class TritonPythonModel"
        ) from None
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return True  # importing it gives the whole story
    is_plain = any(
        isinstance(node, ast.ClassDef)
        and node.name == "TritonPythonModel"
        and not (node.bases or node.keywords or node.decorator_list)
        for node in tree.body
    )
    return not is_plain or b"auto_complete_config" in source


def _completion_key(config: ModelConfig) -> Hashable:
    """Equal for configs that differ only in the queue delay, which a slider changes often."""
    config = copy_of(config)
    if config.HasField("dynamic_batching"):
        config.dynamic_batching.max_queue_delay_microseconds = 0
    key: bytes = config.SerializeToString(deterministic=True)
    return key


def _merge_completed(written: ModelConfig, completed: ModelConfig) -> ModelConfig:
    """The written config with those of the model's changes that Triton takes."""
    config = copy_of(written)
    config.max_batch_size = completed.max_batch_size
    for side in ("input", "output"):
        config.ClearField(side)
        getattr(config, side).extend(getattr(completed, side))
    blocks = ["model_transaction_policy"]
    if not written.WhichOneof("scheduling_choice"):
        blocks += ["dynamic_batching", "sequence_batching"]
    for block in blocks:
        if completed.HasField(block):
            getattr(config, block).CopyFrom(getattr(completed, block))
    return config


def saved_code(folder: Path) -> SavedCode:
    """The state of a model's Python files, which changes when one of them is saved."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        inside = Path(parent).relative_to(folder).parts
        # An editor's checkpoints, backups and lock files cannot be imported, so they do not count.
        folders[:] = [
            name for name in folders if name.isidentifier() or (not inside and name.isdecimal())
        ]
        for name in files:
            if name.endswith(".py") and not name.startswith("."):
                try:
                    status = Path(parent, name).stat()
                except OSError:  # it is being replaced
                    continue
                found.append(((*inside, name), file_identity(status)))
    return frozenset(found)
