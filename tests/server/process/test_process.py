"""What is particular to a server in a process of its own."""

import importlib
import io
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import workbench as wb
from tests.debug.replay.broken import HELPER, SHARES
from tests.models.python_backend.models import NUMBERS, write
from tests.models.python_backend.test_environments import DOUBLER, make_environment, naming, pack
from tests.server.runtime.models import ROW
from workbench._notebook import magics
from workbench._server import process as server_module

FREE = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pid_of(server):
    model = server.add("pid", lambda x: x + os.getpid(), example=[[0]])
    return model.infer([[0]])["output"].item()


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    with wb.serve(tmp_path_factory.mktemp("models"), process=True, token="k3y", **FREE) as server:
        yield server


def test_a_function_runs_there_on_a_copy_of_what_it_refers_to(apart):
    assert psutil.Process(pid_of(apart)).ppid() == os.getpid()
    factor = np.float32([2])
    model = apart.add("scale", lambda x: x * factor, example=ROW)
    factor[0] = 3
    assert model.infer([[1, 2]], protocol="grpc")["output"].tolist() == [[2, 4]]


def test_options_reach_it(apart):
    with pytest.raises(wb.WorkbenchError, match="token"):
        list(wb.connect(apart.http_url))


def test_a_function_that_cannot_be_copied_is_refused_and_the_earlier_one_serves(apart):
    model, lock = apart.add("kept", lambda x: -x, example=ROW), threading.Lock()
    with pytest.raises(wb.WorkbenchError, match=r"cannot be copied.*_thread\.lock"):
        apart.add("kept", lambda x: x + lock.locked(), example=ROW)
    assert apart.load("kept").versions == [1]
    assert model.infer([[1, 2]])["output"].tolist() == [[-1, -2]]


def test_a_module_that_cannot_be_copied_is_imported_afresh(apart, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    code = "import threading\nHERE, K = threading.local(), {}\ndef f(x): return K * x * bool(HERE)"
    for factor in (2, 30):
        (tmp_path / "uncopied.py").write_text(code.format(factor))
        monkeypatch.delitem(sys.modules, "uncopied", raising=False)
        module = __import__("uncopied")
        model = apart.add("imported", module.f, example=[[1]])
        assert model.infer([[1]])["output"].item() == factor
    module.K = 7
    with pytest.raises(wb.WorkbenchError, match="another answer to the example"):
        apart.add("imported", module.f, example=[[1]])


def test_a_function_may_come_from_a_folder_added_to_the_path_later(apart, tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("def triple(x): return 3 * x")
    monkeypatch.syspath_prepend(tmp_path)
    model = apart.add("late", __import__("late_module").triple, example=ROW)
    assert model.infer([[1, 2]])["output"].tolist() == [[3, 6]]


def test_a_function_from_a_module_is_served_as_it_is_now(apart, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_module.py").write_text("gain = 1\ndef run(x): return gain * x")
    module = importlib.import_module("edited_module")
    module.gain = 7
    assert apart.add("own", module.run, example=[[1]]).infer([[1]])["output"].item() == 7
    (tmp_path / "edited_module.py").write_text("def run(x): return 100 * x")
    importlib.reload(module)
    assert apart.add("own", module.run, example=[[1]]).infer([[1]])["output"].item() == 100


def test_a_function_is_debugged_here(apart, monkeypatch, capsys):
    def halve(x):
        half = x // 2
        assert half.all(), "too small"
        return half

    model = apart.add("halve", halve, example=[[2]])
    with pytest.raises(wb.WorkbenchError, match="too small"):
        model.infer([[1]])
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("p half.tolist(), __import__('os').getpid()\nq\n")
    )
    model.debug()
    assert f"([[0]], {os.getpid()})" in capsys.readouterr().out


def test_a_bad_config_keeps_its_findings(apart):
    model = apart.add("edited", lambda x: x, example=ROW)
    with pytest.raises(wb.WorkbenchError) as raised:
        model.apply("\nmax_batch_sise: 4")
    assert [finding.line for finding in raised.value.findings] == [2]


def test_its_log_and_its_prints_reach_the_kernels_logger(apart, caplog, monkeypatch):
    def noisy(x):
        print("looking at", x.sum())
        assert not x.any(), "not zero"
        return x

    monkeypatch.setattr(logging.getLogger("workbench"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "workbench")
    with pytest.raises(wb.WorkbenchError):
        apart.add("noisy", noisy, example=ROW).infer([[1, 2]])
    eventually(lambda: "looking at 3.0" in caplog.text and "not zero" in caplog.text)


def test_only_plain_data_crosses(apart):
    apart.add("plain", lambda x: x, example=ROW)
    with pytest.raises(TypeError, match="cannot pickle"):
        apart._core.check("plain", threading.Lock())
    assert not hasattr(apart._core, "_runtime")


def test_a_slow_call_holds_up_no_other_and_an_interrupt_ends_only_it(apart, tmp_path):
    gate = tmp_path / "open"

    def wait(x):
        while x.min() > 50 and not gate.exists():
            time.sleep(0.01)
        return x

    model = apart.add("gated", wait, example=[[0]])
    gate.touch()
    model.infer([[99]])
    gate.unlink()
    kept = model.logs().requests[0]

    def interrupt():
        eventually(lambda: len(model.logs().requests) > 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        kept.send()
    assert model.state == "READY"
    gate.touch()
    assert kept.send()["output"].tolist() == [[99]]


def test_running_the_cell_twice_gives_the_same_server_and_never_the_other_kind(apart, server):
    assert wb.serve(apart.repository, process=True) is wb.serve(apart.repository) is apart
    for repository, process in [(apart.repository, False), (server.repository, True)]:
        with pytest.raises(wb.WorkbenchError, match="stop that server first"):
            wb.serve(repository, process=process)


def test_the_magic_can_ask_for_it(apart, server, monkeypatch):
    shown = []
    monkeypatch.setattr(magics, "display", shown.append)
    for line in ["", "--process", f"--process '{apart.repository}'"]:
        magics.WorkbenchMagics().workbench(line)
    assert [app._server for app in shown] == [server, apart, apart]


def test_a_crash_ends_the_server_alone_and_every_call_says_so(tmp_path):
    def crash(x):
        if x.any():
            print("about to go")
            os.abort()
        return x

    with wb.serve(tmp_path, process=True, **FREE) as server:
        model = server.add("crash", crash, example=ROW)
        panel = model.dashboard()
        with pytest.raises(wb.WorkbenchError, match=r"(?s)signal 6.*about to go.*in crash"):
            model.infer([[1, 1]])
        assert (server.running, model.state, model.versions) == (False, "UNAVAILABLE", [])
        for call in (model.statistics, model.doctor, lambda: server["crash"]):
            with pytest.raises(wb.WorkbenchError, match="signal 6"):
                call()
        assert "signal 6" in repr(server)
        assert "signal 6" in repr(model)
        panel._refresh()
        assert repr(panel) == "The server has stopped."


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
def test_it_leaves_no_temporary_file(tmp_path, monkeypatch, killed):
    temporary, repository = tmp_path / "temporary", tmp_path / "models"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    pack(make_environment(tmp_path / "env"), tmp_path / "env.tar.gz", "packed")
    write(repository, "packed", DOUBLER, NUMBERS + naming(tmp_path / "env.tar.gz"))
    with wb.serve(repository, process=True, **FREE) as server:
        assert list(temporary.glob("**/workbench-env-*/bin/python"))
        if killed:
            os.kill(pid_of(server), signal.SIGKILL)
            eventually(lambda: not server.running)
    assert list(temporary.glob("workbench-*")) == []


@pytest.mark.slow
def test_it_needs_no_installed_workbench_and_ignores_a_users_random_py(tmp_path, pytestconfig):
    (tmp_path / "random.py").write_text("raise SystemExit(1)")
    write(tmp_path / "models", "shares", SHARES, helper=HELPER)
    script = f"""import os, sys
sys.path[:] = ["", *(p for p in sys.path if p and not os.path.isdir(p + "/workbench"))]
import random, workbench as wb
os.chdir({str(tmp_path)!r})
print(wb.serve("models", process=True, **{FREE})["shares"].infer([2])["Y"])"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert printed == b"[42]\n"


@pytest.mark.slow
def test_stop_ends_a_process_that_does_not_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(server_module, "_STOP_SECONDS", 0)
    with wb.serve(tmp_path, process=True, **FREE) as server:
        child = psutil.Process(pid_of(server))
        child.suspend()
    assert is_gone(child)


@pytest.mark.slow
def test_it_serves_through_an_interrupt_and_dies_with_its_kernel(tmp_path):
    write(tmp_path, "shares", SHARES, helper=HELPER)
    script = f"""import workbench as wb
model = wb.serve({str(tmp_path)!r}, process=True, **{FREE})["shares"]
try:
    print("spinning", flush=True)
    while True: pass
except KeyboardInterrupt:
    print(model.infer([2])["Y"], flush=True)
    input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as kernel:
        assert kernel.stdout.readline() == "spinning\n"
        os.killpg(kernel.pid, signal.SIGINT)  # as Jupyter does
        assert kernel.stdout.readline() == "[42]\n"
        server, model = kernel.children(recursive=True)
        server.suspend()  # so that it cannot end of its own accord
        kernel.kill()
    eventually(lambda: is_gone(server) and is_gone(model))


@pytest.mark.slow
@pytest.mark.parametrize("process", [False, True])
def test_a_forked_worker_ends_and_leaves_the_server_be(tmp_path, process):
    script = f"""import multiprocessing, workbench as wb
server = wb.serve({str(tmp_path)!r}, process={process}, **{FREE})
server.add("f", abs, example=[[1]])
worker = multiprocessing.get_context("fork").Process(target=int)
worker.start()
worker.join()
print(server.load("f").infer([[-2]])["output"])"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"[[2]]\n"
