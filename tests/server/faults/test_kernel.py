"""A server in a real Jupyter kernel that is interrupted, restarted, killed or out of disk."""

import ast
import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

import workbench as wb
from tests.models.python_backend import models as python
from tests.models.python_backend.test_processes import FRAGILE
from tests.server.protocol.rig import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]
SERVE = """
import numpy as np, time, workbench as wb
server = wb.serve("models", http_port=0, grpc_port=0, metrics_port=0)
"""
LOAD = """
load = server["m"].start_load(2, warmup=0)
while not load.windows:
    time.sleep(0.05)
"""


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(startup_timeout=120, cwd=folder)

    def run(self, code, on_output=lambda message: None, **expressions):
        reply = self.client.execute_interactive(
            code, user_expressions=expressions, output_hook=on_output, timeout=240
        )
        return reply["content"]

    def succeed(self, code):
        content = self.run(code)
        assert content["status"] == "ok", content

    def value(self, expression):
        result = self.run("", value=expression)["user_expressions"]["value"]
        assert result["status"] == "ok", result
        return ast.literal_eval(result["data"]["text/plain"])


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "models").mkdir()
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def busy(kernel, tmp_path):
    """It serves a Python model under load, so it has both kinds of child process."""
    python.write(tmp_path / "models", "m", FRAGILE)
    kernel.succeed(SERVE + LOAD)
    return kernel


def test_an_interrupt_leaves_the_server_its_model_and_its_load_running(busy):
    def interrupt(message):
        if message["msg_type"] == "stream":
            busy.manager.interrupt_kernel()

    def pid(url):
        with wb.connect(url) as remote:
            return remote["m"].infer([1])["Y"].item()

    urls = busy.value("server.http_url, 'grpc://' + server.grpc_url")
    before = pid(urls[0])
    for cell in ("while True: pass", "while True: server['m'].infer([1])"):
        assert busy.run(f"print(flush=True)\n{cell}", interrupt)["ename"] == "KeyboardInterrupt"
        assert [pid(url) for url in urls] == [before, before]
    assert busy.value("load.done, server['m'].infer([1])['Y'].item()") == (False, before)
    busy.succeed("load.stop()")
    assert busy.value("load.result().errors") == 0


def shared_memory_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        used = [*process.memory_maps(), *process.open_files()]
        return {each.path for each in used if each.path.startswith(("/dev/shm/", "/SYSV"))}
    return set()


@pytest.mark.parametrize("ending", ["restart", "kill"])
def test_its_end_leaves_no_process_port_or_shared_memory(busy, ending):
    process = psutil.Process(busy.value("__import__('os').getpid()"))
    children = process.children(recursive=True)
    assert len(children) >= 2
    # None of them holds any, so no way of ending can leave some behind.
    assert not any(map(shared_memory_of, [process, *children]))
    urls = busy.value("server.http_url, server.grpc_url, server.metrics_url")
    if ending == "restart":
        busy.manager.restart_kernel()
    else:
        os.kill(process.pid, signal.SIGKILL)  # it alone, as when memory runs out
    eventually(lambda: all(python.is_gone(each.pid) for each in [process, *children]))
    for url in urls:
        socket.create_server(("127.0.0.1", int(url.split(":")[1]))).close()


KERAS = """
import keras, os, resource, signal, sys
def network():
    return keras.Sequential([keras.Input([100]), keras.layers.Dense(100)])
def answer():
    return [each.tolist() for each in model.infer(np.ones((1, 100), "float32")).values()]
def with_room_for(size, action):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))  # writes then fail part of the way
    try:
        action()
    except wb.WorkbenchError as error:
        return str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
model = server.add("net", network())
"""
KILL_AT_PUBLISHING = """
def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("net/2"):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
server.add("net", network())
"""


def test_no_room_or_a_kill_during_export_and_apply_loses_nothing(kernel, tmp_path):
    def stored(hidden=True):
        files = [path for path in (tmp_path / "models").rglob("*") if path.is_file()]
        return {f: f.read_bytes() for f in files if hidden or "/.workbench-partial" not in str(f)}

    kernel.succeed(SERVE + KERAS)
    files, answer = stored(), kernel.value("answer()")
    for size, action in [
        (20_000, "server.add('net', network())"),
        (20_000, "server.add('net', network(), format='onnx')"),
        (50, "model.configure(instance_count=3)"),
    ]:
        assert "File too large" in kernel.value(f"with_room_for({size}, lambda: {action})")
        assert stored() == files
        assert kernel.value("answer(), model.versions") == (answer, [1])
    kernel.client.execute(KILL_AT_PUBLISHING)
    eventually(lambda: not kernel.manager.is_alive(), 240)
    assert stored(hidden=False) == files != stored()
    with wb.serve(tmp_path / "models", http_port=0, grpc_port=0, metrics_port=0) as server:
        (output,) = server["net"].infer([[1.0] * 100]).values()
        assert output.tolist() == [pytest.approx(answer[0][0], abs=1e-5)]
