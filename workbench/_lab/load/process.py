"""Starting, hearing and ending the generator's process."""

import contextlib
import math
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator
from pathlib import Path
from typing import IO

from workbench._base.errors import WorkbenchError
from workbench._base.forks import withhold
from workbench._lab.load.messages import OTHER_FILES, FinalReport, LoadSpec, Message

_PATIENCE_SECONDS = 5.0  # with a process that was asked to stop


def most_connections() -> float:
    """That the generator can open, once it has raised its soft limit on open files."""
    if sys.platform == "win32":
        return math.inf
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if hard == resource.RLIM_INFINITY else max(hard - OTHER_FILES, 1)


def generate(spec: LoadSpec, stopping: threading.Event) -> Generator[Message, None, None]:
    """The generator's messages as they come. The process is gone when this ends."""
    with tempfile.TemporaryFile() as log:
        child = _start(log)
        assert child.stdin and child.stdout
        withhold(child.stdin, child.stdout)
        inbox: queue.Queue[Message | None] = queue.Queue()
        reader = threading.Thread(
            target=_read, args=(child.stdout, inbox), name="workbench-load-reader", daemon=True
        )
        reader.start()
        ended, deadline = False, None
        try:
            _write(child.stdin, pickle.dumps(spec))
            while deadline is None or time.monotonic() < deadline:
                if stopping.is_set() and deadline is None:
                    _write(child.stdin, b".")
                    deadline = time.monotonic() + _PATIENCE_SECONDS
                try:
                    message = inbox.get(timeout=0.05)
                except queue.Empty:
                    continue
                if message is None:
                    break
                ended = isinstance(message, FinalReport)
                yield message
        finally:
            child.kill()
            child.wait()
            reader.join()
            child.stdout.close()
            with contextlib.suppress(OSError):
                child.stdin.close()
        if not ended and not stopping.is_set():
            log.seek(0)
            output = log.read()[-2000:].decode(errors="replace")
            raise WorkbenchError(
                f"the load generator ended early, with exit code {child.returncode}\n{output}"
            )


def _start(log: IO[bytes]) -> "subprocess.Popen[bytes]":
    # -P keeps the user's own files, such as a random.py, from standing in for modules.
    paths = [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "workbench._lab.load.generator", str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
        # A kernel interrupt or Ctrl-C goes to the whole process group.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _write(pipe: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(OSError):  # the reader reports a process that has died
        pipe.write(data)
        pipe.flush()


def _read(pipe: IO[bytes], inbox: "queue.Queue[Message | None]") -> None:
    try:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                inbox.put(pickle.load(pipe))
    finally:
        inbox.put(None)
