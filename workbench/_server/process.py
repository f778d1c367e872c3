"""A server in a process of its own, as the kernel sees it."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from workbench._base import forks
from workbench._base.errors import OUR_FILES
from workbench._models.backends.python.channel import Channel
from workbench._models.loading.options import RuntimeOptions
from workbench._server.core import ServerCore
from workbench._server.pipe import Caller
from workbench._triton.network import NetworkOptions

STOPPED = "this server is stopped; start another with wb.serve()"

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[5:]; from workbench._server.child import main; main()"
)
_LAST_LINES = 12
# In the report of a crash, these would push out the user's own line.
_NOISE = ("Extension modules:", f'File "{OUR_FILES}', f'File "{threading.__file__}')
_EXIT_SECONDS = 2
_STOP_SECONDS = 15  # beyond the drain, before a process that does not answer is killed
_log = logging.getLogger("workbench")


class ServerProcess:
    """Has the methods of `ServerCore`, and calls them in a child process."""

    def __init__(
        self, repositories: Sequence[Path], options: RuntimeOptions, network: NetworkOptions
    ) -> None:
        self._patience_seconds = options.drain_seconds + _STOP_SECONDS
        self._closing = False
        self._output: deque[str] = deque(maxlen=_LAST_LINES)
        self._temporary = tempfile.mkdtemp(prefix="workbench-")
        near, far = socket.socketpair()
        lifeline, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb", 0)
        descriptors = [far.fileno(), lifeline]
        # The notebook's own folder comes later, so that a random.py there stands in for nothing.
        path = [*(each for each in sys.path if each not in ("", os.getcwd())), ""]  # noqa: PTH109
        arguments = [*descriptors, _log.getEffectiveLevel(), self._temporary, *path]
        with far, open(lifeline, "rb"):  # noqa: PTH123 - a descriptor
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _PROGRAM, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                env=os.environ | {"PYTHONBREAKPOINT": "0"},  # it has no keyboard; debug() does
                pass_fds=descriptors,
                start_new_session=True,  # out of reach of Ctrl-C and of a kernel's interrupt
            )
        assert self._child.stdout
        forks.withhold(near, self._lifeline, self._child.stdout)
        self._listener = threading.Thread(target=self._hear, name="workbench-pipe", daemon=True)
        self._listener.start()
        self._channel = Channel(near)
        self._caller = Caller(self._channel, self._bury)
        try:
            self._caller.call("start", repositories, options, network)
        except BaseException:
            self._kill()
            raise

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or not hasattr(ServerCore, method):
            raise AttributeError(method)
        return partial(self._caller.call, method)

    @property
    def ended(self) -> str:
        """Why the process has gone, if it has."""
        return self._caller.ended

    def stop(self) -> None:
        """The process is ended even if it does not answer in time."""
        self._closing = True
        timer = threading.Timer(self._patience_seconds, self._kill)
        timer.daemon = True
        timer.start()
        try:
            self._caller.call("stop")
        except Exception:
            if not self.ended:
                raise
        finally:
            timer.cancel()
            self._kill()

    def _kill(self) -> None:
        self._kill_group()
        self._channel.hang_up()
        self._caller.join()

    def _kill_group(self) -> None:
        if self._child.returncode is None:  # after that, its number may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _hear(self) -> None:
        assert self._child.stdout
        with self._child.stdout as lines:
            for line in lines:
                if not line.lstrip().startswith(_NOISE):
                    self._output.append(line.rstrip()[:300])
                _log.info("%s", line.rstrip())

    def _bury(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)  # its socket closes a moment before it ends
        self._kill_group()
        status = self._child.wait()
        self._lifeline.close()
        shutil.rmtree(self._temporary, ignore_errors=True)
        self._listener.join(_EXIT_SECONDS)
        if self._closing:
            return STOPPED
        cause = f"exited with code {status}"
        if status < 0:
            cause = f"was ended by signal {-status} ({signal.strsignal(-status)})"
            cause += ", as happens when memory runs out" * (-status == signal.SIGKILL)
        output = "\n".join(self._output.copy())
        told = f". Its last output was:\n{output}" if output else ""
        return f"the server's process {cause}; start another with wb.serve(process=True){told}"
