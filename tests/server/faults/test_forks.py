"""A forked child, as multiprocessing makes, shares nothing with its parent's server or clients."""

import multiprocessing
import os
import subprocess
import sys
import textwrap

import pytest

import workbench as wb
from tests.models.python_backend.models import eventually, is_gone, write
from tests.server.runtime.models import scaling, write_onnx

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks")
FORK = multiprocessing.get_context("fork")
_work = None


def _call(argument):
    try:
        return _work(argument)
    except wb.WorkbenchError as error:
        return str(error)


def in_workers(function, arguments):
    global _work
    _work = function
    with FORK.Pool(4) as pool:
        return pool.map_async(_call, arguments, chunksize=1).get(60)


@pytest.fixture(scope="module", params=[False, True], ids=["in the kernel", "in a process"])
def served(request, tmp_path_factory):
    write_onnx(repository := tmp_path_factory.mktemp("models"), "double", scaling(2))
    ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    with wb.serve(repository, process=request.param, **ports) as server:
        for protocol in ("http", "grpc"):
            server["double"].infer([[1, 1]], protocol=protocol)
        yield server


def test_each_worker_gets_its_own_answers(served):
    with wb.connect(served.http_url) as connection:
        for model in (served["double"], connection["double"]):

            def double(x, model=model):
                return model.infer([[x, 0]])["y"][0, 0]

            assert in_workers(double, range(100)) == list(range(0, 200, 2))
            assert double(7) == 14


def test_a_worker_sees_live_figures_and_changes_nothing(served):
    def count(_):
        model = served["double"]
        before = model.statistics()["model_stats"][0]["inference_count"]
        model.infer([[1, 1]])
        return model.statistics()["model_stats"][0]["inference_count"] - before, list(served)

    assert in_workers(count, [0]) == [(1, ["double"])]
    calls = [
        lambda: served.unload("double"),
        lambda: served["double"].configure(max_batch_size=2),
        lambda: served["double"].trace(),
    ]
    for said in in_workers(lambda index: calls[index](), range(len(calls))):
        assert "belongs to the parent process" in said
    (said,) = in_workers(lambda x: served["double"].infer([[x, x]], protocol="grpc"), [1])
    assert "Send requests over HTTP" in said
    assert in_workers(lambda _: served.stop(), [0]) == [None]
    assert served["double"].infer([[1, 1]], protocol="grpc")["y"].tolist() == [[2, 2]]


def run(program, folder):
    start = "import os, sys, time, workbench as wb\n"
    start += "server = wb.serve('.', http_port=0, grpc_port=0, metrics_port=0)\n"
    command = [sys.executable, "-u", "-c", start + textwrap.dedent(program)]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)


def test_a_childs_ordinary_exit_leaves_the_parents_files(tmp_path):
    program = """
    with server:
        model = server.add("double", lambda x: 2 * x, example=[[1.0]])
        if not os.fork():
            sys.exit()
        os.wait()
        print(server.load("double").infer([[2.0]])["output"].item())
    """
    assert run(program, tmp_path).communicate(timeout=60)[0] == "4.0\n"


def test_a_child_does_not_keep_a_killed_servers_models_alive(tmp_path):
    code = """
    import os
    class TritonPythonModel:
        def execute(self, requests):
            return [pb.InferenceResponse([pb.Tensor("Y", np.int32([os.getpid()]))])]
    """
    write(tmp_path, "pid", code)
    program = """
    model = server["pid"].infer([1])["Y"].item()
    if not os.fork():
        print(model, os.getpid())
    time.sleep(60)
    """
    with run(program, tmp_path) as parent:
        model, child = map(int, parent.stdout.readline().split())
        parent.kill()
        try:
            eventually(lambda: is_gone(model))
        finally:
            os.kill(child, 9)
