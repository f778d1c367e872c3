"""A model's process: dying, hanging, and never outliving its server."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.models.python_backend.models import (
    NUMBERS,
    Call,
    ask,
    eventually,
    is_gone,
    log_of,
    number,
    place,
    serve,
    write,
)
from workbench._base.errors import ModelError, UnavailableError
from workbench._models.backends.python import instance
from workbench._triton.messages import InferRequest

FRAGILE = """
import ctypes, os, re, subprocess, time
class TritonPythonModel:
    def execute(self, requests):
        exec(requests[0].request_id())  # run
        return [pb.InferenceResponse([pb.Tensor("Y", np.array([os.getpid()], np.int32))])]
"""
# No other thread of the process runs while this does.
HANG = "print('hanging'); re.match('(a+)+$', 'a' * 99 + 'b')"


@pytest.fixture(scope="module")
def fragile(server):
    serve(server, "fragile", FRAGILE)
    return lambda code="": ask(server, "fragile", 0, id=code)


def test_a_crash_fails_its_batch_with_the_cause_and_the_next_is_served(server, fragile):
    first = number(fragile())
    crash, queued = Call(server, "fragile", 0, id="ctypes.string_at(0)"), Call(server, "fragile", 0)
    error = crash.next().error
    assert isinstance(error, ModelError)
    assert "signal 11" in str(error)
    file, line = place(server, "fragile", "# run").split(":")
    assert f'"{file}", line {line}' in str(error)
    assert number(queued.next()) != first


def test_an_exit_is_noticed_though_a_forked_helper_holds_the_connection(fragile):
    error = fragile("pid = os.fork(); pid or time.sleep(99); print(pid); os._exit(3)").error
    assert "exited with code 3" in str(error)
    eventually(lambda: is_gone(int(str(error).split()[-1])))


def test_a_process_killed_while_idle_is_replaced_unasked(server, fragile):
    first = number(fragile())
    os.kill(first, signal.SIGKILL)
    eventually(lambda: "signal 9" in log_of(server, "fragile")[-1])
    assert number(fragile()) != first


def test_a_model_that_keeps_dying_is_refused_during_its_pause(server, monkeypatch):
    monkeypatch.setattr(instance, "_PAUSES", (0, 60))
    serve(server, "dying", FRAGILE)
    errors = [ask(server, "dying", 0, id="os._exit(1)").error for _ in range(3)]
    assert [isinstance(error, UnavailableError) for error in errors] == [False, False, True]
    assert "2 times in a row, and restarts after a pause of 60 s" in str(errors[2])
    server.unload("dying")


def test_a_crash_ends_the_streams_that_were_open(server):
    code = """
    import os
    class TritonPythonModel:
        def execute(self, requests):
            if hasattr(self, "kept"):
                os._exit(1)
            self.kept = requests[0].get_response_sender()
    """
    serve(server, "keeper", code, NUMBERS + "model_transaction_policy { decoupled: true }")
    for call in [Call(server, "keeper", 0), Call(server, "keeper", 0)]:
        (response,) = call.rest()
        assert "exited with code 1" in str(response.error)


def test_unloading_a_hung_model_kills_it_and_answers_its_callers(server):
    serve(server, "hung", FRAGILE)
    pid = number(ask(server, "hung", 0))
    running, queued = Call(server, "hung", 0, id=HANG), Call(server, "hung", 0)
    eventually(lambda: "hanging" in log_of(server, "hung"))
    server._core._runtime.route("hung", None).close(lambda: True)
    assert "was stopped because it was still busy" in str(running.next().error)
    assert isinstance(queued.next().error, UnavailableError)
    assert is_gone(pid)


PARENT = f"""
import logging, signal, sys, time, workbench as wb
from tests.models.python_backend.models import Call, ask, number
signal.signal(signal.SIGINT, lambda *_: None)
server = wb.serve(sys.argv[1], http_port=0, grpc_port=0, metrics_port=0)
print(number(ask(server, "m", 0)), flush=True)
input()
print(number(ask(server, "m", 0)), flush=True)
logging.getLogger("workbench").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("workbench").setLevel(logging.INFO)
Call(server, "m", 0, id="print(subprocess.Popen(['sleep', '99']).pid);" + {HANG!r})
time.sleep(99)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a thread must see the server go")
def test_it_ignores_ctrl_c_and_dies_with_a_killed_server_even_while_hung(tmp_path, pytestconfig):
    write(tmp_path, "m", FRAGILE)
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, tmp_path],
        cwd=pytestconfig.rootpath,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        try:
            pid = int(parent.stdout.readline())
            os.killpg(parent.pid, signal.SIGINT)
            print(file=parent.stdin, flush=True)
            assert int(parent.stdout.readline()) == pid
            grandchild = int(parent.stdout.readline().split()[-1])
            assert "hanging" in parent.stdout.readline()
        finally:
            parent.kill()
    eventually(lambda: is_gone(pid) and is_gone(grandchild))


def test_an_interrupt_at_any_line_of_sending_leaves_the_model_serving(server, fragile):
    inputs, process = {"X": np.zeros(1, np.int32)}, number(fragile())

    def interrupt_at(line):
        def trace(frame, event, argument):
            if event == "line" and f"runtime{os.sep}" in frame.f_code.co_filename:
                seen.append(frame.f_lineno)
                if len(seen) == line:
                    signal.raise_signal(signal.SIGINT)
            return trace

        seen = []
        sys.settrace(trace)
        try:
            server._core.infer(InferRequest("fragile", None, inputs))
        finally:
            sys.settrace(None)
        return len(seen)

    interrupted = 0
    for line in range(1, 100):
        try:
            assert interrupt_at(line) < line
        except KeyboardInterrupt:
            interrupted += 1
        assert number(fragile()) == process
    assert interrupted > 30


@pytest.mark.parametrize("size", [10, 2_000_000])
def test_a_process_that_reads_nothing_does_not_hold_up_the_sender(server, fragile, size):
    process = number(fragile())
    os.kill(process, signal.SIGSTOP)
    try:
        call = Call(server, "fragile", 0, id="#" * size)
    finally:
        os.kill(process, signal.SIGCONT)
    assert number(call.next()) == process
