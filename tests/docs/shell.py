"""Runs command lines in a network namespace of their own, where every default port is free.

Run as a program inside that namespace, it takes the lines as its arguments.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

_UNSHARE = [shutil.which("unshare") or "unshare", "-n" if os.geteuid() == 0 else "-rn"]
_LOOPBACK_UP = [shutil.which("ip") or "/usr/sbin/ip", "link", "set", "lo", "up"]
# The commands that go on until they are ended, and what each prints once it is ready.
_READY = {"serve": "Started HTTPService", "ray": "HTTPService", "lab": "Control-C to stop"}
_PATIENCE_SECONDS = 240


def why_not_isolated():
    try:
        done = subprocess.run([*_UNSHARE, *_LOOPBACK_UP], capture_output=True, text=True)
    except OSError as error:
        return f"no network namespace: {error}"
    return f"no network namespace: {done.stderr.strip()}" if done.returncode else ""


def run(lines, folder, variables):
    """Gives their output. A server stays up for the lines after it, and must then stop cleanly."""
    done = subprocess.run(
        [*_UNSHARE, sys.executable, "-P", __file__, variables["PATH"], *lines],
        cwd=folder,
        env=os.environ | variables | {"PATH": os.environ["PATH"]},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@contextmanager
def _serving(line, ready):
    with tempfile.TemporaryFile("a+") as log:

        def printed():
            log.seek(0)
            return log.read()

        command = f"exec {line.removesuffix('&')}"
        with subprocess.Popen(command, shell=True, stdout=log, stderr=log) as server:
            try:
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while ready not in printed():
                    assert server.poll() is None and time.monotonic() < deadline, line
                    time.sleep(0.1)
                yield
            finally:
                server.send_signal(signal.SIGTERM)
                server.wait()
                print(printed())
        assert server.returncode == 0, line


def _main(path, *lines):
    subprocess.run(_LOOPBACK_UP, check=True)
    os.environ["PATH"] = path
    with ExitStack() as servers:
        for line in lines:
            print(f"$ {line}", flush=True)
            if match := re.match(rf"workbench ({'|'.join(_READY)})\b(?!.*--help)", line):
                servers.enter_context(_serving(line, _READY[match[1]]))
            else:
                subprocess.run(line, shell=True, check=True, timeout=_PATIENCE_SECONDS)


if __name__ == "__main__":
    _main(*sys.argv[1:])
