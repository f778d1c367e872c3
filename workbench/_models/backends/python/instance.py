"""One instance of a Python model: a child process, and a new one whenever that dies."""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from workbench._base import forks
from workbench._base.cpus import TENSORFLOW_THREADS, thread_limits
from workbench._base.errors import UnavailableError
from workbench._models.backends.base import Instance, ModelSource, Placement
from workbench._models.backends.python.channel import Channel
from workbench._models.backends.python.environments import Environment
from workbench._models.backends.python.messages import Failure, FailureError, ResponseMessage
from workbench._models.backends.python.prints import Prints
from workbench._models.backends.python.services import InstanceContext, Services
from workbench._triton.config import schema, to_json
from workbench._triton.messages import InferRequest, InferResponse

# The path is for a workbench that is importable here without being installed.
_PROGRAM = (
    "import sys; sys.path.append(sys.argv.pop(1)); "
    "from workbench._models.backends.python.stub import main; main()"
)
PYTHON_RUNNER = "workbench._models.backends.python.stub:Runner"
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[4])
_OWN_PYTHON = [sys.executable, "-P", "-u", "-c", _PROGRAM, _PACKAGE_PARENT]
_ENVIRONMENT = {
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    "PYTHONBREAKPOINT": "0",  # for the processes that a model starts; `child` has its own hook
}
_LAST_LINES = 12
_EXIT_SECONDS = 2
# Before each restart in a row. A batch waits out the short ones, and is refused during the rest.
_PAUSES = (0.0, 0.1, 0.5, 2.0, 5.0, 15.0, 30.0)
_SHORT_PAUSE = 0.5
_FINALIZE_SECONDS = 30


class ModelProcess:
    def __init__(
        self,
        source: ModelSource,
        listener: Services,
        on_end: Callable[[Failure], None],
        environment: Environment | None = None,
        runner: str = PYTHON_RUNNER,  # the class in the child whose methods `call` reaches
    ) -> None:
        self._name, self._runner = source.config.name, runner
        self._listener, self._on_end = listener, on_end
        self._output: deque[str] = deque(maxlen=_LAST_LINES)
        self._handled = 0  # how many of the child's service messages
        self._progress = threading.Condition()
        self._calling = threading.Lock()
        self._killed_because = ""
        self.death: Failure | None = None  # set once it has ended, for whatever cause
        self._spawn(source, environment.command if environment else _OWN_PYTHON)
        assert self._child.stdout
        forks.withhold(self._child.stdout)
        self._prints = Prints(self._child.stdout, self._hear)
        self._readers = [self._thread(self._prints.follow), self._thread(self._read_services)]
        self._watcher = self._thread(self._watch)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the child's Runner. One thread at a time; raises FailureError."""
        try:
            with self._calling:
                self._calls.send((method, arguments))
                result, sent = self._calls.receive()
        except EOFError:
            self.wait(_EXIT_SECONDS, "it closed its connection to the server")
            assert self.death
            raise FailureError(self.death) from None
        if self._handled < sent:  # what it logged, counted or sent during the call comes first
            with self._progress:
                self._progress.wait_for(lambda: self._handled >= sent or self.death)
        if isinstance(result, Failure):
            self._prints.catch_up()
            raise FailureError(result)
        return result

    def kill(self, because: str) -> None:
        if self._child.returncode is None:
            self._killed_because = self._killed_because or because
            self._kill_group()

    def wait(self, seconds: float, because: str) -> None:
        """Give it this long to end, then kill it."""
        with self._progress:
            if not self._progress.wait_for(lambda: self.death, seconds):
                self.kill(because)
                self._progress.wait_for(lambda: self.death)

    def _spawn(self, source: ModelSource, command: list[str]) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            channels, descriptors = [], []
            for _ in range(2):
                near, far = socket.socketpair()
                forks.withhold(near, far)
                descriptors.append(theirs.enter_context(far).fileno())
                channels.append(ours.enter_context(contextlib.closing(Channel(near))))
            self._calls, self._services = channels
            lifeline, held = os.pipe()
            theirs.callback(os.close, lifeline)
            forks.withhold(ours.enter_context(os.fdopen(held, "wb", 0)))
            descriptors.append(lifeline)
            model = [self._name, source.folder.absolute(), source.file.absolute(), *descriptors]
            self._child = subprocess.Popen(
                [*command, self._runner, *map(str, model)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ
                | _ENVIRONMENT
                | thread_limits("OMP_NUM_THREADS", *TENSORFLOW_THREADS),
                pass_fds=descriptors,
                start_new_session=True,  # out of reach of Ctrl-C and of a kernel's interrupt
            )
            self._resources = ours.pop_all()

    def _thread(self, loop: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=loop, name=f"workbench-{self._name}", daemon=True)
        thread.start()
        return thread

    def _hear(self, line: str) -> None:
        self._output.append(line[:300])
        self._listener.log(logging.INFO, line)

    def _read_services(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                number, service, arguments = self._services.receive()
                if service == "log":
                    self._prints.catch_up()
                self._listener.handle(service, arguments, partial(self._reply, number))
                del arguments
                with self._progress:
                    self._handled += 1
                    self._progress.notify_all()

    def _reply(self, number: int, value: Any, last: bool = True) -> None:
        if number:
            with contextlib.suppress(EOFError):
                self._services.send((number, value, last))

    def _watch(self) -> None:
        status = self._child.wait()
        self._kill_group()  # whatever the model started
        self._calls.hang_up()
        self._services.hang_up()
        for reader in self._readers:
            reader.join(_EXIT_SECONDS)
        with self._calling:  # a reply that it sent just before it ended is still read
            self._resources.close()
        death = self._describe(status)
        try:
            self._on_end(death)
        finally:
            with self._progress:
                self.death = death
                self._progress.notify_all()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def _describe(self, status: int) -> Failure:
        if self._killed_because:
            cause = f"was stopped because {self._killed_because}"
        elif status >= 0:
            cause = f"exited with code {status}"
        else:
            cause = f"was ended by signal {-status} ({signal.strsignal(-status)})"
            if -status == signal.SIGKILL:
                cause += ", as happens when memory runs out"
        output = "\n".join(self._output.copy())
        told = f"; its last output was:\n{output}" if output else ""
        return Failure(f"the process of model '{self._name}' {cause}{told}", traceback=output)


class _Life(NamedTuple):
    process: ModelProcess
    services: Services


class PythonInstance(Instance):
    runner = PYTHON_RUNNER

    def __init__(self, source: ModelSource, placement: Placement, context: InstanceContext) -> None:
        self._source, self._context = source, context
        self.args: object = initialize_args(source, placement)
        self._changed = threading.Condition()
        self._life: _Life | None = None  # the one that serves
        self._newest: ModelProcess | None = None  # it may still be loading
        self._deaths = 0  # since a batch last came back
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
            answers = [ResponseMessage({}, error.failure)] * len(questions)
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
        self._context.metrics.release(self)
        self._context = replace(self._context, environment=None)  # the last holder deletes it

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
            self._context.log(logging.ERROR, failure.message)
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
