"""One child process that runs a model, as the server sees it."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from workbench._base import forks
from workbench._base.cpus import TENSORFLOW_THREADS, thread_limits
from workbench._models.backends.base import ModelSource
from workbench._models.backends.python.channel import Channel
from workbench._models.backends.python.environments import Environment
from workbench._models.backends.python.prints import Prints
from workbench._models.backends.python.wire import Failure, FailureError

# The path is for a workbench that is importable here without being installed.
_PROGRAM = (
    "import sys; sys.path.append(sys.argv.pop(1)); "
    "from workbench._models.backends.python.child import main; main()"
)
PYTHON_RUNNER = "workbench._models.backends.python.runner:Runner"
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[4])
_OWN_PYTHON = [sys.executable, "-P", "-u", "-c", _PROGRAM, _PACKAGE_PARENT]
_ENVIRONMENT = {
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    "PYTHONBREAKPOINT": "0",  # for the processes that a model starts; `child` has its own hook
}
_LAST_LINES = 12
_EXIT_SECONDS = 2


class Reply(Protocol):
    def __call__(self, value: Any, last: bool = True) -> None: ...


class Listener(Protocol):
    """Told, on the process's own threads, of all that it does unasked."""

    def log(self, level: int, text: str) -> None: ...

    def handle(self, service: str, arguments: tuple[Any, ...], reply: Reply) -> None: ...


class ModelProcess:
    def __init__(
        self,
        source: ModelSource,
        listener: Listener,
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
