"""One instance of a Python model: a child process, and a new one whenever that dies."""

import json
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from workbench._base.errors import UnavailableError
from workbench._models.backends.base import Instance, ModelSource, Placement
from workbench._models.backends.python.process import PYTHON_RUNNER, ModelProcess
from workbench._models.backends.python.services import Services, Surroundings
from workbench._models.backends.python.wire import Answer, Failure, FailureError
from workbench._triton.config import schema, to_json
from workbench._triton.messages import InferRequest, InferResponse

# Before each restart in a row. A batch waits out the short ones, and is refused during the rest.
_PAUSES = (0.0, 0.1, 0.5, 2.0, 5.0, 15.0, 30.0)
_SHORT_PAUSE = 0.5
_FINALIZE_SECONDS = 30
_EXIT_SECONDS = 2


class _Life(NamedTuple):
    process: ModelProcess
    services: Services


class PythonInstance(Instance):
    runner = PYTHON_RUNNER

    def __init__(self, source: ModelSource, placement: Placement, around: Surroundings) -> None:
        self._source, self._around = source, around
        self.args: object = initialize_args(source, placement)
        self._changed = threading.Condition()
        self._life: _Life | None = None  # the one that serves
        self._newest: ModelProcess | None = None  # it may still be loading
        self._deaths = 0  # since a batch last came back
        self._refusal = ""  # why batches are refused for now
        self._closed = False

    def start(self) -> None:
        """Start a process and initialize the model in it, or raise FailureError."""
        services = Services(self._source.config, self._around, self)
        with self._changed:
            if self._closed:
                raise FailureError(Failure("the model was unloaded while it loaded"))
            on_end = partial(self._on_end, services)
            environment = self._around.environment
            process = ModelProcess(self._source, services, on_end, environment, self.runner)
            self._newest = process
        try:
            process.call("load")
            process.call("initialize", self.args)
        except BaseException:
            process.wait(0, "it failed to load")
            raise
        with self._changed:
            if services.death:
                raise FailureError(services.death)
            services.loading = False
            self._life, self._refusal = _Life(process, services), ""
            self._changed.notify_all()

    def gather(self, requests: Sequence[InferRequest]) -> Any:
        life = self._life or self._wait_for_restart()
        return life, [life.services.requests.admit(request) for request in requests]

    def execute(self, gathered: Any) -> Any:
        life, questions = gathered
        try:
            answers = life.process.call("execute", questions)
        except FailureError as error:
            answers = [Answer({}, error.failure)] * len(questions)
            if error.failure is life.process.death:
                return life, questions, answers
            self._report(error.failure)
        if self._life is life:
            self._deaths = 0
        return life, questions, answers

    def split(
        self, result: Any, requests: Sequence[InferRequest]
    ) -> Sequence[InferResponse | None]:
        life: _Life = result[0]
        return life.services.requests.settle(*result[1:])

    def why_unavailable(self) -> str:
        return self._refusal

    def close(self) -> None:
        with self._changed:
            self._closed, life = True, self._life
            self._changed.notify_all()
        if life:
            while life.services.requests.awaited and not life.process.death:
                time.sleep(0.01)
            self._finalize(life.process)
        if self._newest:
            self._newest.wait(_EXIT_SECONDS if life else 0, "its model was unloaded")
        self._around.metrics.release(self)
        self._around = replace(self._around, environment=None)  # the last holder deletes it

    def interrupt(self, because: str) -> bool:
        if self._newest:
            self._newest.kill(because)
        return True

    def abort(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._newest:
            self._newest.kill("it was still busy when its model had to be unloaded")

    def _finalize(self, process: ModelProcess) -> None:
        limit = threading.Timer(_FINALIZE_SECONDS, process.kill, ["finalize did not return"])
        limit.daemon = True
        limit.start()
        try:
            process.call("finalize")
        except FailureError as error:
            self._report(error.failure)
        finally:
            limit.cancel()

    def _wait_for_restart(self) -> _Life:
        with self._changed:
            self._changed.wait_for(lambda: self._life or self._refusal or self._closed)
            if self._life:
                return self._life
            name = self._source.config.name
            raise UnavailableError(self._refusal or f"model '{name}' is being unloaded")

    def _on_end(self, services: Services, death: Failure) -> None:
        with self._changed:
            services.death = death
            was_serving = self._life is not None and self._life.services is services
            if was_serving:
                self._life = None
        services.end(death)
        if was_serving and not self._closed:
            threading.Thread(None, self._restart, "workbench-restart", [death], daemon=True).start()

    def _restart(self, failure: Failure) -> None:
        while True:
            self._around.log(logging.ERROR, failure.message)
            pause = _PAUSES[min(self._deaths, len(_PAUSES) - 1)]
            self._deaths += 1
            with self._changed:
                if pause > _SHORT_PAUSE:
                    self._refusal = (
                        f"model '{self._source.config.name}' has failed {self._deaths} times in a "
                        f"row, and restarts after a pause of {pause:g} s: {failure.message}"
                    )
                    self._changed.notify_all()
                if self._changed.wait_for(lambda: self._closed, pause):
                    return None
            try:
                return self.start()
            except FailureError as error:
                failure = error.failure
            except OSError as error:
                failure = Failure(f"cannot start a process: {error}")

    def _report(self, failure: Failure) -> None:
        self._around.log(logging.ERROR, f"{failure.message}\n{failure.traceback}".rstrip())


def initialize_args(source: ModelSource, placement: Placement) -> dict[str, str]:
    config = source.config
    group_name = placement.name.rpartition("_")[0]
    kind = next(group.kind for group in config.instance_group if group.name == group_name)
    return {
        "model_config": json.dumps(to_json(config)),
        "model_name": config.name,
        "model_version": str(source.version),
        "model_repository": str(source.folder.absolute()),
        "model_instance_name": placement.name,
        "model_instance_kind": schema.ModelInstanceGroup.Kind.Name(kind).removeprefix("KIND_"),
        "model_instance_device_id": str(placement.gpu or 0),
    }
