"""One instance of a Python model: a child process, and a new one whenever that dies."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from workbench._base.child_process import EXIT_SECONDS, ChildProcess, start_thread
from workbench._base.cpus import TENSORFLOW_THREADS, thread_limits
from workbench._base.errors import UnavailableError
from workbench._models.backends.base import Instance, Launch, ModelSource, Placement
from workbench._models.backends.python.environments import Environment
from workbench._models.backends.python.messages import Failure, FailureError, ResponseMessage
from workbench._models.backends.python.services import InstanceContext, Services
from workbench._triton.config import schema, to_json
from workbench._triton.messages import InferRequest, InferResponse

_STUB = "workbench._models.backends.python.stub"
PYTHON_RUNNER = f"{_STUB}:Runner"
# Before each restart in a row. A batch waits out the short ones, and is refused during the rest.
_PAUSES = (0.0, 0.1, 0.5, 2.0, 5.0, 15.0, 30.0)
_SHORT_PAUSE = 0.5
_FINALIZE_SECONDS = 30


class ModelProcess:
    """One child process that runs a model. `services` answers what the model asks of the server."""

    def __init__(
        self,
        source: ModelSource,
        services: Services,
        on_end: Callable[[Failure], None],
        environment: Environment | None,
        runner: str,  # the class in the child whose methods `call` reaches
    ) -> None:
        self._name, self.services, self._on_end = source.config.name, services, on_end
        self._handled = 0  # how many of the child's service messages
        self._progress = threading.Condition()
        self._calling = threading.Lock()
        self.death: Failure | None = None  # set once it has ended, for whatever cause
        self._child = ChildProcess(
            _STUB,
            runner,
            self._name,
            str(source.folder.absolute()),
            str(source.file.absolute()),
            channels=2,
            moves_tensors=True,
            python=environment.command if environment else None,
            environment=thread_limits("OMP_NUM_THREADS", *TENSORFLOW_THREADS),
            on_line=partial(services.log, logging.INFO),
        )
        self._calls, self._service_calls = self._child.channels
        start_thread(self._watch, start_thread(self._read_services))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the child's Runner. One thread at a time; raises FailureError."""
        self.begin(method, *arguments)
        return self.result()

    def begin(self, method: str, *arguments: Any) -> None:
        """The first half of `call`. Any thread may then wait for the `result`."""
        self._calling.acquire()
        try:
            self._calls.send((method, arguments))
        except EOFError:  # `result` finds that out too
            self._calls.hang_up()
        except BaseException:
            self._calling.release()
            raise

    def result(self) -> Any:
        try:
            try:
                result, sent = self._calls.receive()
            finally:
                self._calling.release()
        except EOFError:
            self.wait(EXIT_SECONDS, "it closed its connection to the server")
            assert self.death
            raise FailureError(self.death) from None
        if self._handled < sent:  # what it logged, counted or sent during the call comes first
            with self._progress:
                self._progress.wait_for(lambda: self._handled >= sent or self.death)
        if isinstance(result, Failure):
            self._child.read_output()
            raise FailureError(result)
        return result

    def kill(self, because: str) -> None:
        self._child.kill(because)

    def wait(self, seconds: float, because: str) -> None:
        """Give it this long to end, then kill it."""
        with self._progress:
            if not self._progress.wait_for(lambda: self.death, seconds):
                self.kill(because)
                self._progress.wait_for(lambda: self.death)

    def _read_services(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                call_id, service, arguments = self._service_calls.receive()
                if service == "log":
                    self._child.read_output()
                self.services.handle(service, arguments, partial(self._reply, call_id))
                del arguments
                with self._progress:
                    self._handled += 1
                    self._progress.notify_all()

    def _reply(self, call_id: int, value: Any, last: bool = True) -> None:
        if call_id:
            with contextlib.suppress(EOFError):
                self._service_calls.send((call_id, value, last))

    def _watch(self, reader: threading.Thread) -> None:
        self._child.wait()
        reader.join(EXIT_SECONDS)
        with self._calling:  # a reply that it sent just before it ended is still read
            self._child.close()
        message = f"the process of model '{self._name}' {self._child.describe_exit()}"
        death = Failure(message, traceback=self._child.last_output)
        try:
            self._on_end(death)
        finally:
            with self._progress:
                self.death = death
                self._progress.notify_all()


class PythonInstance(Instance):
    """`arguments` go to `initialize` of the class `runner` in each process."""

    may_be_pinned = True  # only the thread that feeds the process; a restart has its own thread

    def __init__(
        self, source: ModelSource, context: InstanceContext, runner: str, arguments: object
    ) -> None:
        self._source, self._context = source, context
        self._runner, self._arguments = runner, arguments
        self._changed = threading.Condition()
        self._serving: ModelProcess | None = None
        self._newest: ModelProcess | None = None  # it may still be loading
        self._crashes = 0  # since a batch last came back
        self._refusal = ""  # why batches are refused for now
        self._closed = False

    def start(self) -> None:
        """Start a process and initialize the model in it, or raise FailureError."""
        services = Services(self._source.config, self._context, self)
        with self._changed:
            if self._closed:
                raise FailureError(Failure("the model was unloaded while it loaded"))
            on_end = partial(self._on_end, services)
            environment = self._context.environment
            process = ModelProcess(self._source, services, on_end, environment, self._runner)
            self._newest = process
        try:
            process.call("load")
            process.call("initialize", self._arguments)
        except BaseException:
            process.wait(0, "it failed to load")
            raise
        with self._changed:
            if services.death:
                raise FailureError(services.death)
            services.loading = False
            self._serving, self._refusal = process, ""
            self._changed.notify_all()

    def gather(self, requests: Sequence[InferRequest]) -> Any:
        process = self._serving or self._wait_for_restart()
        return process, list(map(process.services.requests.add, requests)), False

    def launch(self, requests: Sequence[InferRequest]) -> Launch | None:
        if (process := self._serving) is None:
            return None
        gathering = time.perf_counter_ns()
        messages = list(map(process.services.requests.add, requests))
        executing = time.perf_counter_ns()
        process.begin("execute", messages)
        return (process, messages, True), gathering, executing

    def execute(self, gathered: Any) -> Any:
        process, messages, is_launched = gathered
        try:
            responses = process.result() if is_launched else process.call("execute", messages)
        except FailureError as error:
            responses = [ResponseMessage([], error.failure)] * len(messages)
            if error.failure is process.death:
                return process, messages, responses
            self._report(error.failure)
        if self._serving is process:
            self._crashes = 0
        return process, messages, responses

    def split(
        self, result: Any, requests: Sequence[InferRequest]
    ) -> Sequence[InferResponse | None]:
        process: ModelProcess = result[0]
        messages, answers = result[1:]
        responses = process.services.requests.finish_batch(messages, answers)
        for answer in answers:
            if answer and (failure := answer[1]):
                self.restart_if_cuda_is_lost(failure)
                break
        return responses

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the runner in the process that serves now. Raises FailureError."""
        process = self._serving or self._wait_for_restart()
        try:
            return process.call(method, *arguments)
        finally:
            if self._serving is process:
                self._crashes = 0

    def why_unavailable(self) -> str:
        return self._refusal

    def says_ready(self) -> bool:
        process = self._serving
        return not process or process.services.readiness.check()

    def close(self) -> None:
        with self._changed:
            self._closed, process = True, self._serving
            self._changed.notify_all()
        if process:
            while process.services.requests.awaited and not process.death:
                time.sleep(0.01)
            self._finalize(process)
        if self._newest:
            self._newest.wait(EXIT_SECONDS if process else 0, "its model was unloaded")
        self._context.metrics.release(self)
        self._context = replace(self._context, environment=None)  # the last holder deletes it

    def interrupt(self, because: str) -> bool:
        if self._newest:
            self._newest.kill(because)
        return True

    def restart_if_cuda_is_lost(self, failure: Failure) -> None:
        """After a fault on the GPU, the process would fail every batch. The next gets a new one."""
        with contextlib.suppress(FailureError):  # it has ended anyway
            if (process := self._serving) and process.call("has_lost_cuda"):
                process.wait(0, f"it lost the GPU: {failure.message}")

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

    def _wait_for_restart(self) -> ModelProcess:
        with self._changed:
            self._changed.wait_for(lambda: self._serving or self._refusal or self._closed)
            if self._serving:
                return self._serving
            name = self._source.config.name
            raise UnavailableError(self._refusal or f"model '{name}' is being unloaded")

    def _on_end(self, services: Services, death: Failure) -> None:
        with self._changed:
            services.death = death
            was_serving = self._serving is not None and self._serving.services is services
            if was_serving:
                self._serving = None
        services.end(death)
        if was_serving and not self._closed:
            threading.Thread(None, self._restart, "workbench-restart", [death], daemon=True).start()

    def _restart(self, failure: Failure) -> None:
        while True:
            self._context.log(logging.ERROR, failure.message)
            pause = _PAUSES[min(self._crashes, len(_PAUSES) - 1)]
            self._crashes += 1
            with self._changed:
                if pause > _SHORT_PAUSE:
                    self._refusal = (
                        f"model '{self._source.config.name}' has failed {self._crashes} times in a "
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
        self._context.log(logging.ERROR, f"{failure.message}\n{failure.traceback}".rstrip())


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
