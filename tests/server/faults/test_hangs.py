"""A model that hangs or keeps crashing: its callers are freed, and readiness tells the truth."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import workbench as wb
from tests.models.python_backend import models as python
from tests.models.python_backend.test_processes import FRAGILE, HANG
from tests.server.protocol.rig import call, eventually, tensor
from tests.server.runtime.models import ROW, row, submit, with_batching
from workbench._base.errors import ModelError, UnavailableError
from workbench._models.backends.python import instance

OVERDUE = "a batch ran for over 0.2 s (--execution-timeout-secs)"


@pytest.fixture
def server(tmp_path):
    ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    with wb.serve(tmp_path, execution_timeout_secs=0.2, **ports) as running:
        running.add("other", lambda x: x, example=ROW)
        yield running


@pytest.fixture
def sticky(server):
    """A function that hangs on a row of ones, until it is freed."""
    entered, freed, seen = threading.Event(), threading.Event(), []

    def function(x):
        seen.append(x[0, 0])
        if x[0, 0] == 1:
            entered.set()
            freed.wait()
        return x

    model = server.add("sticky", function, example=ROW)
    model.configure(max_batch_size=1)
    yield model, entered, freed, seen
    freed.set()


def post(server, model, value):
    body = {"inputs": [tensor("x", [[value] * 2], "FP32")]}
    return call(server.http_url, "POST", f"/v2/models/{model}/infer", body)


def serves(server, model):
    """It tries again, since on a busy machine any batch may outlast so short a limit."""
    return eventually(lambda: post(server, model, 5).status == 200)


def ready(server, model=None):
    path = f"/v2/models/{model}/ready" if model else "/v2/health/ready"
    return call(server.http_url, "GET", path).status == 200


def wrap(server, model, given, taken, datatype, dims):
    (server.repository / "outer/1").mkdir(parents=True)
    (server.repository / "outer/config.pbtxt").write_text(f"""
        platform: "ensemble"
        input {{ name: "a" data_type: {datatype} dims: {dims} }}
        output {{ name: "b" data_type: {datatype} dims: {dims} }}
        ensemble_scheduling {{ step {{ model_name: "{model}" model_version: -1
            input_map {{ key: "{given}" value: "a" }} output_map {{ key: "{taken}" value: "b" }}
        }} }}""")
    server.load("outer")


@pytest.mark.parametrize("batching", ["", "dynamic_batching { preserve_ordering: true }"])
def test_a_hung_function_frees_its_callers_and_serves_again_if_it_returns(server, sticky, batching):
    model, entered, freed, seen = sticky
    with_batching(model, batching)
    wrap(server, "sticky", "x", "output", "TYPE_FP32", [1, 2])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(post, server, "sticky", 1)
        assert entered.wait(60)
        queued = post(server, "sticky", 2)
    assert (running.result().status, queued.status) == (500, 503)
    assert OVERDUE in running.result().json["error"]
    assert "'sticky' hangs" in queued.json["error"]
    with pytest.raises(UnavailableError, match="hangs"):
        model.infer([[3, 3]], protocol="grpc")
    assert not any([ready(server), ready(server, "sticky"), ready(server, "outer")])
    assert OVERDUE in model.reason
    assert serves(server, "other")
    freed.set()
    assert serves(server, "sticky")
    eventually(lambda: ready(server) and ready(server, "outer"))
    assert not {2, 3} & set(seen)


def test_the_late_result_of_a_hung_batch_is_not_sent(server, sticky):
    model, _, freed, _ = sticky
    hung, answers = submit(server, "sticky", row(1)), []
    assert isinstance(hung.exception(60), ModelError)
    hung.request.respond = answers.append
    assert OVERDUE in model.logs().failures[0].error
    freed.set()
    assert serves(server, "sticky")
    assert answers == []


@pytest.mark.parametrize("cure", ["another instance", "another function"])
def test_a_hung_function_can_be_worked_around(server, sticky, cure):
    assert post(server, "sticky", 1).status == 500
    if cure == "another instance":
        sticky[0].configure(instance_count=2)
    else:
        server.add("sticky", lambda x: x, example=ROW)
        server._core._runtime.wait_until_drained()  # the old copy does not wait for the call
    assert serves(server, "sticky")
    eventually(lambda: ready(server, "sticky"))


def test_a_hung_step_does_not_strand_the_rest_of_its_sequence(server, sticky):
    model, _, freed, _ = sticky
    with_batching(model, "sequence_batching {} instance_group { count: 2 }")
    steps = [
        submit(server, "sticky", row(1), parameters={"sequence_id": 7, "sequence_start": True})
    ]
    with pytest.raises(UnavailableError, match="hangs"):
        submit(server, "sticky", row(2), parameters={"sequence_id": 7}).result(60)
    assert isinstance(steps[0].exception(60), ModelError)
    freed.set()
    eventually(lambda: ready(server, "sticky"))


@pytest.mark.slow
def test_a_hung_process_is_killed_and_replaced(server):
    python.serve(server, "fragile", FRAGILE)

    def pid():
        answer = python.ask(server, "fragile", 0)
        return not answer.error and python.number(answer)

    first = eventually(pid)
    assert OVERDUE in str(python.ask(server, "fragile", 0, id=HANG).error)
    assert python.is_gone(first)
    assert serves(server, "other")
    assert eventually(pid) != first


@pytest.mark.slow
def test_a_model_that_keeps_crashing_is_not_ready(server, monkeypatch):
    monkeypatch.setattr(instance, "_PAUSES", (60,))
    python.serve(server, "dying", FRAGILE)
    wrap(server, "dying", "X", "Y", "TYPE_INT32", [1])
    assert ready(server)
    assert isinstance(python.ask(server, "dying", 0, id="os._exit(1)").error, ModelError)
    eventually(lambda: not ready(server, "dying"))
    assert not (ready(server) or ready(server, "outer"))
    assert "restarts after a pause of 60 s" in server["dying"].reason
    assert serves(server, "other")
