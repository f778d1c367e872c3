"""Loads, benchmarks and `workbench perf` against our server."""

import _thread
import argparse
import csv
import os
import threading
import time

import numpy as np
import pytest

import workbench as wb
from tests.triton.client.plain_server import wait_until
from workbench._base.errors import ModelError, NotFoundError, WorkbenchError
from workbench._cli import perf
from workbench._lab.load.jobs import Benchmark, Load
from workbench._triton.client import Endpoint


def nap(x):
    if (x < 0).any():
        raise ValueError("no negatives")
    time.sleep(0.003)
    return {"y": x}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    server = wb.serve(tmp_path_factory.mktemp("models"), http_port=0, grpc_port=0, metrics_port=0)
    model = server.add("nap", nap, example={"x": np.float32([[1, 2]])})
    model.configure(max_batch_size=8, preferred_batch_size=[8], max_queue_delay_microseconds=100)
    yield server
    server.stop()


@pytest.fixture
def endpoint(served):
    return Endpoint(served.http_url, served.grpc_url)


@pytest.mark.parametrize("how", [{}, {"binary": False}, {"protocol": "grpc"}])
def test_a_replay_agrees_with_the_servers_own_counts(endpoint, how):
    times = np.linspace(0, 0.1, 30)
    run = Load(endpoint, "nap", arrivals=times, batch_size=2, version=1, **how).result()
    assert (run.requests, run.errors) == (30, 0)
    assert sum(size * count for size, count in run.batch_sizes.items()) == 60
    assert run.mean_batch_size == 60 / sum(run.batch_sizes.values())
    assert 3 <= run.compute_ms < run.queue_ms + run.compute_ms < run.latency_ms["mean"]
    assert run.settings.batching == {
        "max_batch_size": 8,
        "preferred_batch_size": [8],
        "max_queue_delay_microseconds": 100,
        "instance_count": 1,
    }


def test_a_load_runs_until_stopped_and_tells_of_a_config_change(served, endpoint):
    load = Load(endpoint, "nap", concurrency=4)
    wait_until(lambda: sum(point["throughput"] > 0 for point in load.windows) >= 2)
    assert "Running" in repr(load)
    served["nap"].configure(max_queue_delay_microseconds=200)
    load.stop()
    run = load.result()
    served["nap"].configure(max_queue_delay_microseconds=100)
    point = next(point for point in load.windows if point["throughput"])
    assert 3 <= point["p50_ms"] <= point["p95_ms"] <= point["p99_ms"]
    assert point["time"] == pytest.approx(time.time(), abs=120)
    assert run.errors == 0
    assert "batching changed" in repr(run)


def test_a_benchmark_gives_one_run_for_each_level(endpoint):
    benchmark = Benchmark(endpoint, "nap", concurrency=[1, 8], seconds=0.3, warmup=0.05)
    lone, crowd = benchmark.result()
    assert benchmark.progress == 1
    assert lone.mean_batch_size == 1 < crowd.mean_batch_size
    assert "concurrency 8" in benchmark._repr_html_()


def test_a_stopped_benchmark_keeps_the_level_it_was_on(endpoint):
    benchmark = Benchmark(endpoint, "nap", rate=[200, 400], seconds=60, warmup=0, protocol="grpc")
    wait_until(lambda: benchmark.progress > 0.004)
    benchmark.stop()
    [run] = benchmark.result()
    assert (run.settings.traffic.rate, run.errors) == (200, 0)
    assert run.seconds < 60
    assert benchmark.progress < 0.5


def sleepy(server, seconds):
    def sleep(x):
        time.sleep(seconds)
        return x

    model = server.add("sleepy", sleep, example=np.zeros((1, 1), np.float32))
    model.configure(max_batch_size=1)
    return model


def test_a_long_queue_is_measured_in_full_and_not_as_it_builds_up(server):
    """Each request waits for the 39 before it, however short the warm-up and the window are."""
    run = sleepy(server, 0.01).start_load(40, warmup=0.02, seconds=0.1).result()
    assert (run.finish_times - run.send_times).min() > 0.39


@pytest.mark.slow
def test_by_default_a_benchmark_finds_the_steady_state_or_the_overload(server):
    model = sleepy(server, 0.04)
    [run] = model.benchmark([64]).result()
    assert (run.marks, run.errors) == ((), 0)
    assert run.latency_ms["mean"] > run.queue_ms > 63 * 40 * 0.95
    assert run.throughput * run.latency_ms["mean"] / 1000 == pytest.approx(64, rel=0.1)
    [run] = model.benchmark(rate=40, arrivals="even").result()
    assert run.marks == ("overloaded",)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_other_traffic_marks_a_run_on_any_server(served, endpoint, protocol, monkeypatch):
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):  # which no load may go through
        monkeypatch.setenv(name, "http://" + served.metrics_url.removeprefix("http://"))
    monkeypatch.delenv("no_proxy", raising=False)
    alone = Load(endpoint, "nap", arrivals=[0, 0.01], protocol=protocol).result()
    assert (alone.requests, alone.marks) == (2, ())
    load = Load(endpoint, "nap", arrivals=[0, 0.3], protocol=protocol)
    while not load.done:
        served["nap"].infer(np.float32([[1, 2]]))
    assert load.result().marks == ("shared",)


def test_errors_keep_their_kind_over_grpc(endpoint):
    with pytest.raises(NotFoundError, match="unknown model"):
        Load(endpoint, "nowhere", protocol="grpc")
    with pytest.raises(ModelError, match="no negatives"):
        Load(endpoint, "nap", protocol="grpc", inputs=[-1, -1], arrivals=[0]).result()


def parse(*words):
    parser = argparse.ArgumentParser()
    perf.add_arguments(parser)
    return parser.parse_args(["-m", "nap", *map(str, words)])


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_perf_sweeps_and_writes_perf_analyzers_columns(served, tmp_path, capsys):
    file = tmp_path / "out.csv"
    args = parse("-u", served.http_url, "--concurrency-range", "1:4:2", "-p", 200, "-f", file)
    assert perf.run(args) == 0
    assert "concurrency 3" in capsys.readouterr().out
    assert file.read_text().startswith(
        "Concurrency,Inferences/Second,Client Send,Network+Server Send/Recv,Server Queue,"
        "Server Compute Input,Server Compute Infer,Server Compute Output,Client Recv,"
        "p50 latency,p90 latency,p95 latency,p99 latency"
    )
    rows = read_csv(file)
    assert [row["Concurrency"] for row in rows] == ["1", "3"]
    assert int(rows[0]["Server Compute Infer"]) >= 3000
    assert 3000 <= int(rows[0]["p50 latency"]) <= int(rows[0]["p99 latency"])


def test_perf_counts_rows_and_keeps_its_results_after_ctrl_c(served, tmp_path, capsys):
    def executions():
        return served["nap"].statistics()["model_stats"][0]["execution_count"]

    def interrupt(enough):
        wait_until(lambda: executions() > enough)
        _thread.interrupt_main()

    file = tmp_path / "out.csv"
    words = ("-i", "gRPC", "-u", served.grpc_url, "--request-rate-range", "50:90:40", "-b", 4)
    threading.Thread(target=interrupt, args=(executions() + 30,)).start()
    assert perf.run(parse(*words, "-p", 60_000, "-f", file)) == 130
    printed = capsys.readouterr()
    assert "partial" in printed.err
    line = next(line for line in printed.out.splitlines() if line.startswith("50/s even"))
    [row] = read_csv(file)
    assert row["Request Rate"] == "50"
    assert float(row["Inferences/Second"]) == pytest.approx(4 * float(line.split()[2]), rel=0.01)


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_perf_writes_its_marks_and_can_write_to_a_pipe(served, tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    # So short a window holds too few answers to compare.
    assert (
        perf.run(parse("-u", served.http_url, "--request-rate-range", 9, "-p", 10, "-f", pipe)) == 0
    )
    with os.fdopen(reader) as text:
        [row] = csv.DictReader(text)
    assert (row["Marks"], pipe.is_fifo()) == ("unsettled", True)
    assert "  unsettled\nAt 9/s even: Too few" in capsys.readouterr().out


def test_perf_reads_ranges_and_shapes():
    args = parse("--request-rate-range", "0.1:0.3:0.1", "--shape", "input:0:3,224")
    assert (args.request_rate_range, args.shape) == ([0.1, 0.2, 0.3], [("input:0", [3, 224])])
    assert parse("--concurrency-range", "2:4").concurrency_range == [2, 3, 4]
    assert (parse().concurrency_range, parse().measurement_interval) == ([1], None)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--concurrency-range", "1-8", "like 4, 1:8"),
        ("--concurrency-range", "1:0", "END at least START"),
        ("--concurrency-range", "1:8:0", "above 0"),
        ("--request-rate-range", "1:1e15", "more than 1,024 levels"),
        ("--shape", "x=3", "like INPUT:3"),
        ("-p", "0", "milliseconds"),
    ],
)
def test_perf_refuses_what_it_cannot_read(flag, value, message, capsys):
    with pytest.raises(SystemExit):
        parse(flag, value)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["missing/out.csv", "folder/"])
def test_perf_checks_the_csv_file_before_it_measures(plain, tmp_path, name):
    with pytest.raises(WorkbenchError, match="cannot write"):
        perf.run(parse("-u", plain.endpoint.http_url, "-f", f"{tmp_path}/{name}"))
    assert not plain.connections
