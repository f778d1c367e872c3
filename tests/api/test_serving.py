"""Starting and stopping servers as a notebook does."""

import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import workbench as wb
from tests.server.runtime.models import ROW, scaling, write_onnx
from workbench._api import examples, serving

FREE = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}


def port_of(url):
    return int(url.rpartition(":")[2])


def test_running_the_cell_twice_gives_the_same_server(server):
    assert wb.serve(server.repository) is server
    assert wb.serve(str(server.repository), http_port=port_of(server.http_url)) is server


def test_naming_a_default_asks_for_nothing_else(server):
    defaults = {"address": "127.0.0.1", "token": None, "strict_devices": False}
    assert wb.serve(server.repository, max_json_depth=np.int64(100), **defaults) is server
    with pytest.raises(wb.WorkbenchError, match="other options"):
        wb.serve(server.repository, max_json_depth=99)


def test_two_servers_coexist(server, tmp_path):
    write_onnx(tmp_path / "second", "m", scaling(3))
    server.add("m", lambda x: {"y": x * 2}, example=ROW)
    with wb.serve(tmp_path / "second", **FREE) as second:
        for protocol in ("http", "grpc"):
            answers = [
                s["m"].infer([[1, 1]], protocol=protocol)["y"][0, 0] for s in (server, second)
            ]
            assert answers == [2, 3]


def test_busy_usual_ports_give_way_to_free_ones_with_a_notice(server, tmp_path, monkeypatch):
    busy = [port_of(url) for url in (server.http_url, server.grpc_url, server.metrics_url)]
    monkeypatch.setattr(serving, "_USUAL_PORTS", busy)
    with wb.serve(tmp_path) as second:
        assert (
            second.notices[1]
            == f"Port {busy[1]} is busy, so gRPC is on {port_of(second.grpc_url)}."
        )
        assert all(notice in repr(second) for notice in second.notices)
        assert len(second.notices) == 3


@pytest.mark.parametrize("service", ["http", "grpc", "metrics"])
def test_a_port_asked_for_by_number_is_never_swapped(server, tmp_path, service, capfd):
    taken = port_of(getattr(server, f"{service}_url"))
    threads = set(threading.enumerate())
    with pytest.raises(wb.WorkbenchError, match=f"port {taken} is taken"):
        wb.serve(tmp_path, **FREE | {f"{service}_port": taken})
    assert set(threading.enumerate()) <= threads
    assert capfd.readouterr().err == ""


def test_stopping_leaves_no_thread_port_or_child(tmp_path):
    write_onnx(tmp_path, "m", scaling(2))
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    server = wb.serve(tmp_path, **FREE)
    model = server["m"]
    model.infer([[1, 1]], protocol="grpc")
    load = model.start_load(2)
    while not load.windows:
        assert not load.done
    server.stop()
    server.stop()
    for thread in set(threading.enumerate()) - threads:
        thread.join(5)
    assert set(threading.enumerate()) <= threads
    assert set(psutil.Process().children()) <= children
    for url in (server.http_url, server.grpc_url, server.metrics_url):
        socket.create_server(("127.0.0.1", port_of(url))).close()
    with pytest.raises(wb.WorkbenchError, match="stopped"):
        model.infer([[1, 1]])
    with wb.serve(tmp_path, **FREE) as again:
        assert again is not server


def test_a_script_that_forgets_to_stop_still_exits_quietly(tmp_path):
    write_onnx(tmp_path, "m", scaling(2))
    script = f"""import workbench as wb, os
model = wb.serve({str(tmp_path)!r}, **{FREE})['m']
print(model.infer([[1, 2]], protocol='grpc')['y'].sum(), flush=True)
if not os.fork(): os.execv('/bin/sh', ['sh', '-c', ':'])  # as a notebook's ! does
os.wait()"""
    # Python 3.12 warns of any fork in a process that has threads.
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "6.0\n", "")


def test_the_working_copy_is_ignored_by_git_and_keeps_the_users_changes(tmp_path):
    copy = examples.working_copy(tmp_path)
    assert (copy / ".gitignore").read_text() == "*\n"
    (copy / "mnist/config.pbtxt").write_text("# mine")
    (copy / "mnist/1").rename(copy / "mnist/2")
    assert examples.working_copy(tmp_path) == copy
    assert (copy / "mnist/config.pbtxt").read_text() == "# mine"
    assert not (copy / "mnist/1").exists()


def test_a_wrong_folder_is_named(tmp_path):
    write_onnx(tmp_path, "m", scaling(2))
    with pytest.raises(wb.WorkbenchError, match="is not a folder"):
        wb.serve(tmp_path / "typo", **FREE)
    with pytest.raises(wb.WorkbenchError, match="is one model; its repository is"):
        wb.serve(tmp_path / "m", **FREE)


def test_a_function_leaves_nothing_in_the_repository_and_keeps_its_edited_config(server):
    server.add("f", lambda x: x, example=ROW).configure(max_queue_delay_microseconds=7)
    again = server.add("f", lambda x: -x, example=ROW)
    assert again.infer([[1, 2]])["output"].tolist() == [[-1, -2]]
    assert again.config["dynamic_batching"]["max_queue_delay_microseconds"] == 7
    assert (
        server.add("f", lambda text: text, example=[["a"]]).infer([["é"]])["output"].item()
        == "é".encode()
    )
    assert list(server.repository.iterdir()) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s["nope"], "no model 'nope'.*holds m"),
        (lambda s: s.add("../up", abs, example=ROW), "name"),
        (lambda s: s.add(abs, "f", example=ROW), "name"),
        (lambda s: s.add("f", lambda a, b: a, example=ROW), "keys are its parameters, a, b"),
        (lambda s: s.add("f", lambda x: (x, x), example=ROW), "returned a tuple"),
        (lambda s: s.add("f", 3), "or a function, not int"),
        (lambda s: s.add("f", lambda x: x), "needs example="),
        (lambda s: s.add("f", lambda x: x.sum(), example=ROW), "same first axis"),
        (lambda s: s.add("m", lambda x: x, example=ROW), "choose another name"),
        (lambda s: s["m"].infer(np.ones((1, 2))), "'FP64', but model 'm' expects 'FP32'"),
        (lambda s: s["m"].infer([1, 2]), r"batch axis first: \[1,2\]"),
        (lambda s: s["m"].infer([[1], [2, 3]]), "is not an array"),
        (lambda s: s["m"].apply(s["m"].config), "as text, as config_text has it, not as a dict"),
        (lambda s: s["m"].check(None), "as text"),
        (lambda s: s["m"].activity("5"), "seconds must be more than 0"),
        (lambda s: s["m"].probe(pixels=["0..1"]), "pixels must be one of"),
        (lambda s: wb.serve(8000), "give a path, not int"),
        (lambda s: wb.serve("~no-such-user/models", **FREE), "is not a folder"),
        (lambda s: wb.read("~no-such-user/a.wbrun"), "there is no file"),
        (lambda s: s["m"].configure(max_queue_delay_microseconds=-1), "max_queue_delay"),
    ],
)
def test_mistakes_name_the_cause(server, call, message):
    write_onnx(server.repository, "m", scaling(2))
    server.load("m")
    with pytest.raises(wb.WorkbenchError, match=message):
        call(server)
    assert list(server) == ["m"]


def test_names_stay_text_in_every_html_form(server):
    name = "<img src=x>"
    model = server.add(name, lambda x: {name: x}, example=ROW)
    change = model.apply(f"# {name}\n{model.config_text}")
    for result in (server, server.index(), model, change, model.infer([[1, 1]])):
        assert "&lt;img src=x&gt;" in result._repr_html_()
        assert name not in result._repr_html_()


def test_an_interrupted_stop_can_be_finished(server, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(server._core._runtime, "stop", interrupt)
        server.stop()
    server.stop()
    socket.create_server(("127.0.0.1", port_of(server.http_url))).close()


def test_a_stray_config_beside_the_models_is_ignored(tmp_path):
    write_onnx(tmp_path, "m", scaling(2))
    (tmp_path / "config.pbtxt").write_text("")
    with wb.serve(tmp_path, **FREE) as server:
        assert server["m"].state == "READY"


NEVER_LOADS = """
import pathlib, time
class TritonPythonModel:
    def initialize(self, args):
        pathlib.Path(args["model_repository"], ".begun").touch()
        time.sleep(600)
    def execute(self, requests): ...
"""


@pytest.mark.parametrize("ending", ["interrupt", "stop"])
def test_a_load_that_hangs_can_be_ended_and_leaves_no_process(server, ending):
    children = set(psutil.Process().children())
    (server.repository / "slow/1").mkdir(parents=True)
    (server.repository / "slow/1/model.py").write_text(NEVER_LOADS)

    def end_it():
        while not (server.repository / "slow/.begun").exists():
            time.sleep(0.01)
        if ending == "stop":
            server.stop()
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    ender = threading.Thread(target=end_it)
    ender.start()
    with pytest.raises(KeyboardInterrupt if ending == "interrupt" else wb.WorkbenchError):
        server.load("slow")
    ender.join()
    assert set(psutil.Process().children()) <= children


def test_a_script_that_ends_during_a_load_does_not_wait_for_it(tmp_path):
    (tmp_path / "slow/1").mkdir(parents=True)
    (tmp_path / "slow/1/model.py").write_text(NEVER_LOADS)
    script = f"""import workbench as wb, os, time
wb.serve({str(tmp_path)!r}, wait=False, **{FREE})
while not os.path.exists({str(tmp_path / "slow/.begun")!r}): time.sleep(0.01)"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_a_replaced_function_is_let_go(server):
    server.add("f", lambda x: x, example=ROW)
    server.add("f", lambda x: -x, example=ROW)
    assert list(server._core._runtime.backends.functions._functions) == [("f", 2)]


def test_a_python_model_reloads_when_the_data_beside_its_config_changes(server):
    folder = server.repository / "reader"
    (folder / "1").mkdir(parents=True)
    (folder / "data").mkdir()
    (folder / "1/model.py").write_text(NEVER_LOADS.replace("time.sleep(600)", ""))
    (folder / "data/words.txt").write_text("cat")
    server.load("reader")
    assert server._core._runtime.load("reader", rebuild=False) == ""
    (folder / "data/words.txt").write_text("cat dog")
    assert server._core._runtime.load("reader", rebuild=False) == "reloaded"
