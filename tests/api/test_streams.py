import http.client
import itertools
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest

import workbench as wb


def count(n):
    for number in range(int(n[0, 0])):
        yield {"pair": np.int64([[number, -number]]), "word": f"é\n{number}"}


def endless(x):
    for number in itertools.count():
        yield np.float32([number])
        time.sleep(float(x[0]))


def fails(x):
    yield x
    if x[0] > 1:
        raise ValueError("no second answer")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with wb.serve(tmp_path_factory.mktemp("m"), http_port=0, grpc_port=0, metrics_port=0) as server:
        server.add("count", count, example=np.int32([[2]]))
        server.add("endless", endless, example=np.float32([0]))
        server.add("fails", fails, example=np.float32([0]))
        yield server


@pytest.fixture(params=["local", "grpc", "http"])
def models(request, server):
    if request.param == "local":
        yield server
    else:
        url = getattr(server, f"{request.param}_url")
        with wb.connect(f"{request.param}://{url}") as connection:
            yield connection


def test_each_response_is_shaped_like_an_answer(models):
    responses = list(models["count"].stream([[3]]))
    assert [each["pair"].tolist() for each in responses] == [[[0, 0]], [[1, -1]], [[2, -2]]]
    assert responses[2]["word"].tolist() == ["é\n2".encode()]
    assert (responses[0]["pair"].dtype, responses[0].version) == (np.int64, 1)
    assert list(models["count"].stream([[0]])) == []


def test_leaving_the_loop_frees_the_only_instance(models):
    for _ in range(2):  # the second stream starts only once the first has been cancelled
        stream = models["endless"].stream([0.001])
        for response in stream:
            if response["output"][0] == 2:
                break
    with pytest.raises(wb.WorkbenchError, match="was cancelled"):
        next(stream)


def test_closing_from_another_thread_ends_a_loop_that_waits(models):
    with models["endless"].stream([0.001]) as first:
        next(first)
        queued = models["endless"].stream([0.001])
        threading.Timer(0.05, queued.close).start()
        assert list(queued) == []


def test_an_error_comes_after_the_responses_before_it(models):
    stream = models["fails"].stream([2])
    assert next(stream)["output"].tolist() == [2]
    with pytest.raises(wb.WorkbenchError, match="no second answer"):
        next(stream)


def test_a_probe_joins_the_responses_and_its_code_streams_too(server):
    probe = server["count"].probe([[3]])
    assert len(probe.responses) == 3
    assert probe["pair"].tolist() == [[0, 0], [1, -1], [2, -2]]
    assert "sent 3 responses" in repr(probe)
    assert subprocess.check_output(["sh", "-c", probe.curl], text=True).count("data:") == 3
    assert "pair [[ 2 -2]]" in subprocess.check_output(
        [sys.executable, "-c", probe.python], text=True
    )


def test_a_wrong_shape_is_refused(models):
    with pytest.raises(wb.WorkbenchError, match=r"\[1,2\]"):
        list(models["count"].stream([[1, 2]]))


def test_an_ordinary_function_gives_one_response_and_may_replace_a_generator(server):
    assert len(list(server.add("both", count, example=np.int32([[1]])).stream([[2]]))) == 2
    model = server.add("both", lambda n: n + 1, example=np.int32([[1]]))
    assert [each["output"].tolist() for each in model.stream([[2]])] == [[[3]]]


def test_http_refuses_what_flat_json_would_change(server):
    def echo(ids):
        yield ids.sum()

    model = server.add("echo", echo, example=np.int64([[1, 2, 3]]))
    assert next(model.stream([[1, 2]], protocol="http"))["output"].tolist() == [3]
    model.apply(model.config_text.replace("[ 1, -1 ]", "[ -1, -1 ]"))
    with pytest.raises(wb.WorkbenchError, match=r"would lose its shape.*use gRPC"):
        model.stream([[1], [2]], protocol="http")


def test_a_generator_cannot_be_batched_or_yield_nothing(server):
    with pytest.raises(wb.WorkbenchError, match="one request at a time"):
        server["count"].apply(server["count"].config_text + "dynamic_batching {}")
    with pytest.raises(wb.WorkbenchError, match="yields nothing"):
        server.add("empty", count, example=np.int32([[0]]))


FLOOD = """
import pathlib
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        sender, made = requests[0].get_response_sender(), pathlib.Path({made!r})
        for number in range(300):
            if sender.is_cancelled():
                break
            (made / str(number)).touch()
            sender.send(pb.InferenceResponse([pb.Tensor("output", np.array([b"x" * 2**20], "O"))]))
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
FLOOD_CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "output" data_type: TYPE_STRING dims: 1 }
model_transaction_policy { decoupled: true }
"""


def add_flood(server, kind, made):
    """A model that sends 300 responses of 1 MiB, and makes a file for each."""
    name = made.name

    def flood(x):
        for number in range(300):
            (made / str(number)).touch()
            yield "x" * 2**20

    if kind == "model.py":
        (server.repository / name / "1").mkdir(parents=True)
        (server.repository / name / "1" / "model.py").write_text(FLOOD.format(made=str(made)))
        (server.repository / name / "config.pbtxt").write_text(FLOOD_CONFIG)
        return server.load(name)
    model = server.add(name, flood, example=np.float32([0]))
    return server.add_pipeline(f"{name}_whole", [name]) if kind == "pipeline" else model


def settled(measure):
    seen = [-1, -2]
    while seen[-1] != seen[-2]:
        time.sleep(0.2)
        seen.append(measure())
    return seen[-1]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("kind", ["generator", "pipeline", "model.py"])
def test_a_model_waits_for_a_client_that_does_not_read(server, kind, protocol, tmp_path_factory):
    made = tmp_path_factory.mktemp("flood")
    model = add_flood(server, kind, made)
    with model.stream([1], protocol=protocol) as stream:
        next(stream)
        ahead = settled(lambda: len(list(made.iterdir())))
        assert ahead < 100
        assert len(list(itertools.islice(stream, ahead + 5))) == ahead + 5
    assert not model.logs().failures


def test_a_client_that_stops_reading_cannot_hold_a_model_py(server, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("workbench._models.backends.python.services._STALL_SECONDS", 0.5)
    model = add_flood(server, "model.py", tmp_path_factory.mktemp("flood"))
    with model.stream([1]) as stalled, wb.connect(server.http_url) as other:
        next(stalled)
        assert next(other[model.name].stream([1]))
        with pytest.raises(wb.WorkbenchError, match="read no responses"):
            list(stalled)


def test_a_streaming_step_waits_for_a_slow_step_after_it(server):
    made, go = [], threading.Event()

    def quick(x):
        for number in range(1000):
            made.append(number)
            yield np.float32([[number]])

    def slow(output):
        go.wait(30)
        return {"y": output}

    go.set()
    server.add("quick", quick, example=np.float32([0]))
    server.add("slow", slow, example=np.float32([[0]]))
    pipeline = server.add_pipeline("uneven", ["quick", "slow"])
    go.clear()
    stream = pipeline.stream([1])
    ahead = settled(lambda: len(made))
    go.set()
    assert ahead < 100
    assert [each["y"].item() for each in stream] == list(range(1000))


def test_a_step_that_fails_ends_the_endless_step_before_it(server):
    def picky(output):
        if output.max() > 3:
            raise ValueError("too large")
        return {"y": output}

    server.add("picky", picky, example=np.float32([0]))
    with pytest.raises(wb.WorkbenchError, match="too large"):
        list(server.add_pipeline("doomed", ["endless", "picky"]).stream([0.001]))


def test_a_generator_that_yields_empty_dicts_can_be_left(server):
    def quiet(x):
        yield from [{}] * 5
        yield x
        while x[0]:
            yield {}

    model = server.add("quiet", quiet, example=np.float32([0]))
    with model.stream([1]) as stream:
        next(stream)
    assert len(list(model.stream([0]))) == 1


def test_generate_refuses_an_endless_stream_and_keeps_its_connection_usable(server):
    with closing(http.client.HTTPConnection(server.http_url, timeout=30)) as connection:
        for _ in range(2):
            connection.request("POST", "/v2/models/endless/generate", '{"x": 0}')
            reply = connection.getresponse()
            assert (reply.status, b"exactly 1 response" in reply.read()) == (400, True)
        connection.request("GET", "/v2/health/live")
        assert connection.getresponse().status == 200


def test_the_execution_timeout_counts_from_a_streams_latest_response(tmp_path):
    closed, go = threading.Event(), threading.Event()

    def ticks(x):
        yield x
        try:
            while x[0]:
                go.wait(float(x[0]))
                yield x
        finally:
            closed.set()

    ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    with wb.serve(tmp_path, execution_timeout_secs=0.7, **ports) as server:
        model = server.add("ticks", ticks, example=np.float32([0]))
        assert len(list(itertools.islice(model.stream([0.01]), 100))) == 100
        with pytest.raises(wb.WorkbenchError, match="did not answer"):
            list(model.stream([30], protocol="http"))
        closed.clear()
        go.set()
        assert closed.wait(30)


def test_async_functions_are_refused(server):
    async def once(x):
        return x

    async def often(x):
        yield x

    for function in (once, often):
        with pytest.raises(wb.WorkbenchError, match="plain def"):
            server.add("async", function, example=np.float32([0]))
