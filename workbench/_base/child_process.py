"""The one way to start and watch a child process.

`ChildProcess("some.module")` starts a Python that calls that module's `main`. Every child:

- talks to its parent over `Channel`s, and has no keyboard;
- has a process group of its own, so Ctrl-C and a kernel's interrupt do not reach it;
- is killed, with all that it started, when its parent ends (see `_die_with_parent`);
- imports this very copy of the workbench, and nothing from the current folder, where a user's
  random.py would replace the real one.

A model's own environment runs this module too, so it must work on Python 3.10.
"""

import codecs
import faulthandler
import importlib
import io
import json
import math
import os
import re
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from workbench._base import forks
from workbench._base.allocator import keep_freed_memory
from workbench._base.channel import Channel, new_shared_file, shared_halves
from workbench._base.errors import OUR_FILES

MAX_LINE_CHARACTERS = 4000  # a longer line of output is passed on in pieces
EXIT_SECONDS = 2  # for a child that has closed its channel to end by itself

# The package is loaded by its path, because the child's Python may not have it installed, and
# must not get the packages that are installed beside it.
_BOOTSTRAP = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util
spec = importlib.util.spec_from_file_location("workbench", sys.argv.pop(1))
sys.modules["workbench"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["workbench"])
importlib.import_module("workbench._base.child_process").run_child()
"""
_PACKAGE = str(Path(__file__).resolve().parents[1] / "__init__.py")
_ENVIRONMENT = {"PYTHONIOENCODING": "utf-8:backslashreplace", "PYTHONBREAKPOINT": "0"}
_READ_BYTES = 64 << 10
_LAST_LINES = 12
# In faulthandler's report of a crash, these lines would push out the user's own.
_CRASH_NOISE = re.compile(
    rf'Extension modules:|  File "({re.escape(OUR_FILES)}|{re.escape(threading.__file__)}).*\d in '
)
# Unlike the default selector, these take no file descriptor of their own.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_Result = TypeVar("_Result")


class ChildProcess:
    """A process that runs `module.main(*channels, *arguments)`. Close it, or use `with`.

    `python` is the command for another interpreter, and `path` replaces the child's `sys.path`.
    `environment` is added to this process's. `on_line` gets each line that the child prints.
    `moves_tensors` gives the first channel shared memory.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        channels: int = 1,
        moves_tensors: bool = False,
        python: Sequence[str] | None = None,
        path: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        on_line: Callable[[str], None] = lambda line: None,
    ) -> None:
        self._on_line = on_line
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._partial_line = ""
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        self._reading = threading.Lock()
        self._killed_because = ""
        self._ended = threading.Event()
        with ExitStack() as child_ends, ExitStack() as on_failure:
            ours, descriptors = [], []
            for _ in range(1 + 2 * channels):
                near, far = socket.socketpair()
                forks.withhold(near, far)
                ours.append(on_failure.enter_context(near))
                descriptors.append(child_ends.enter_context(far).fileno())
            file = new_shared_file() if moves_tensors else None
            setup = json.dumps([descriptors, file, path])
            if file is not None:
                child_ends.callback(os.close, file)
                descriptors.append(file)
            shared = shared_halves(file)
            program = ["-u", "-c", _BOOTSTRAP, _PACKAGE, module, setup]
            self._process = subprocess.Popen(
                [*(python or [sys.executable, "-P"]), *program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, **_ENVIRONMENT, **(environment or {})},
                **_in_own_group(descriptors),
            )
            on_failure.pop_all()
        assert self._process.stdout
        self._lifeline, self._output = ours[0], self._process.stdout
        self.channels = _channels(ours[1::2], ours[2::2], shared)
        forks.withhold(self._output)
        if sys.platform != "win32":
            os.set_blocking(self._output.fileno(), False)
        self._follower = start_thread(self._follow_output)
        start_thread(self._watch)

    def __enter__(self) -> "ChildProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait until it has ended and its output is read. False if the time ran out first."""
        return self._ended.wait(seconds)

    def kill(self, because: str = "") -> None:
        """`because` is a clause for `describe_exit`."""
        if self._process.returncode is None:  # after that, its id may be another process's
            self._killed_because = self._killed_because or because
            self._kill_group()

    def close(self, grace_seconds: float = 0) -> None:
        """Give it this long to end by itself, then kill it, and free its channels."""
        if not self.wait(grace_seconds):
            self.kill("its connection was closed")
            self.wait()
        for channel in self.channels:
            channel.close()

    @property
    def last_output(self) -> str:
        return "\n".join(self._last_lines.copy())

    def describe_exit(self, advice: str = "") -> str:
        """How it ended, such as "exited with code 1", then the advice, then its last output."""
        status = self._process.returncode
        if self._killed_because:
            cause = f"was stopped because {self._killed_because}"
        elif status >= 0:
            cause = f"exited with code {status}"
        else:
            cause = f"was ended by signal {-status} ({signal.strsignal(-status)})"
            if -status == signal.SIGKILL:
                cause += ", as happens when memory runs out"
        output = self.last_output and f"its last output was:\n{self.last_output}"
        return "; ".join(filter(None, [cause, advice, output]))

    def read_output(self) -> bool:
        """Pass on what it has printed so far. False once there can be no more.

        Call this to log its output before a message that followed it. It blocks on Windows.
        """
        with self._reading:
            try:
                chunk = b"" if self._output.closed else os.read(self._output.fileno(), _READ_BYTES)
            except BlockingIOError:
                return True
            text = self._partial_line + self._decoder.decode(chunk, final=not chunk)
            *lines, rest = text.split("\n")
            # A long line is cut at the same places, however it was split on its way here.
            whole = len(rest) // MAX_LINE_CHARACTERS * MAX_LINE_CHARACTERS if chunk else len(rest)
            lines.append(rest[:whole])
            self._partial_line = rest[whole:]
            for line in map(str.rstrip, lines):
                if line and not _CRASH_NOISE.match(line):
                    self._last_lines.append(line[:300])
                for start in range(0, len(line), MAX_LINE_CHARACTERS):
                    self._on_line(line[start : start + MAX_LINE_CHARACTERS])
            return bool(chunk)

    def _follow_output(self) -> None:
        while self.read_output():
            if sys.platform != "win32":
                _wait_readable(self._output)
        with self._reading:
            self._output.close()

    def _watch(self) -> None:
        self._process.wait()
        self._kill_group()  # whatever it started
        self._lifeline.close()
        for channel in self.channels:
            channel.hang_up()
        self._follower.join(EXIT_SECONDS)
        self._ended.set()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)


def _channels(
    incoming: list[socket.socket], outgoing: list[socket.socket], shared: list[memoryview]
) -> list[Channel]:
    return [Channel(incoming[0], outgoing[0], shared), *map(Channel, incoming[1:], outgoing[1:])]


def _in_own_group(descriptors: list[int]) -> dict[str, Any]:
    """Popen's options for a child that leads a process group and inherits only these files."""
    if sys.platform == "win32":
        for handle in descriptors:
            os.set_handle_inheritable(handle, True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": descriptors})
        return {"startupinfo": startup, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"pass_fds": descriptors, "start_new_session": True}


def _wait_readable(file: forks.File, seconds: float | None = None) -> bool:
    with _Selector() as selector:
        selector.register(file, selectors.EVENT_READ)
        return bool(selector.select(seconds))


def start_thread(work: Callable[..., object], *arguments: object) -> threading.Thread:
    """A daemon thread, for the loops that serve a channel."""
    thread = threading.Thread(target=work, args=arguments, name="workbench-child", daemon=True)
    thread.start()
    return thread


class ChildError(Exception):
    """What the function of `call_in_child` raised, or how its process ended."""


def call_in_child(
    function: Callable[..., _Result],
    *arguments: object,
    environment: Mapping[str, str] | None = None,
    timeout: float = math.inf,
    while_waiting: Callable[[], None] = lambda: None,
) -> _Result:
    """Call a module's function in a new process. `while_waiting` may raise to cancel it."""
    deadline = time.monotonic() + timeout
    with ChildProcess(__name__, environment=environment) as child:
        [channel] = child.channels
        try:
            channel.send((function, arguments))
            while not _wait_readable(channel.incoming, 0.05):
                while_waiting()
                if time.monotonic() > deadline:
                    child.kill(f"it gave no answer in {timeout:g} s")
            result: _Result | ChildError = channel.receive()
        except EOFError:
            child.close(EXIT_SECONDS)
            result = ChildError(f"its process {child.describe_exit()}")
    if isinstance(result, ChildError):
        raise result
    return result


def main(channel: Channel) -> None:
    """The child's side of `call_in_child`."""
    function, arguments = channel.receive()
    try:
        channel.send(function(*arguments))
    except Exception as error:
        channel.send(ChildError(" ".join(f"{type(error).__name__}: {error}".split())[:400]))


def run_child() -> None:
    """What every child runs, once `_BOOTSTRAP` has loaded the package."""
    module, setup, *arguments = sys.argv[1:]
    del sys.argv[1:]  # some models parse their command line
    descriptors, file, path = json.loads(setup)
    sys.path[:] = path or sys.path
    lifeline, *connections = [socket.socket(fileno=each) for each in descriptors]
    for each in (lifeline, *connections):
        each.set_inheritable(False)
    _die_with_parent(lifeline)
    keep_freed_memory()
    channels = _channels(connections[1::2], connections[::2], shared_halves(file)[::-1])
    if file is not None:
        os.close(file)
    with suppress(EOFError):
        importlib.import_module(module).main(*channels, *arguments)


def report_crashes(*, all_threads: bool) -> None:
    """Have a crash in native code print the line of Python that led to it."""
    # Since 3.14 the C stack follows, which would push that line out of the last output.
    options = {"c_stack": False} if sys.version_info >= (3, 14) else {}
    faulthandler.enable(all_threads=all_threads, **options)


def _die_with_parent(lifeline: socket.socket) -> None:
    """Nothing is ever sent on the lifeline. It closes when the parent ends, however that ends."""
    if sys.platform == "linux":
        import fcntl

        # Linux then kills the group itself, even if a hung model holds the interpreter's lock.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def wait_for_close() -> None:  # for other systems, and for a parent that has gone already
        _wait_readable(lifeline)  # Linux sends no signal to a process that waits in recv
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    start_thread(wait_for_close)
