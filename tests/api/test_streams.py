import itertools
import subprocess
import sys
import threading
import time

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


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_generator_waits_for_a_client_that_does_not_read(server, protocol, tmp_path):
    def flood(x):
        for number in range(20_000):
            if number % 100 == 0:
                (tmp_path / str(number)).touch()
            yield "x" * 30_000

    model = server.add(f"flood_{protocol}", flood, example=np.float32([0]))
    with model.stream([1], protocol=protocol) as stream:
        next(stream)
        seen = [-1, -2]
        while seen[-1] != seen[-2]:
            time.sleep(0.3)
            seen.append(len(list(tmp_path.iterdir())))
        assert seen[-1] < 100
    assert not model.logs().failures
