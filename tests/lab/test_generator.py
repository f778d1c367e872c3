"""The generator's process against a server that misbehaves on request."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from tests.triton.client.plain_server import PlainServer, free_port, wait_until
from workbench._base.errors import ModelError, RequestError, UnavailableError, WorkbenchError
from workbench._lab.load.jobs import Benchmark, Load
from workbench._triton.client import Endpoint

OK = (200, {"outputs": []})
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def generators(parent=None):
    children = psutil.Process(parent).children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "workbench._lab.load.generator" in child.cmdline()]


def test_a_server_with_no_extensions_that_closes_each_connection(plain):
    plain.keep_alive = False
    inputs = [{"x": [1, 1]}, {"x": [2, 2]}]
    run = Load(plain.endpoint, "echo", concurrency=1, seconds=0.2, inputs=inputs).result()
    sent = [request["inputs"][0]["data"][0] for _, request in plain.received]
    assert sent[:3] == [1, 2, 1]
    assert (run.errors, run.settings.binary, run.settings.batching) == (0, False, {})
    assert (run.mean_batch_size, run.queue_ms, run.batch_sizes) == (None, None, {})
    assert not generators()


def test_concurrency_is_the_number_of_requests_out_at_once(plain):
    together = threading.Barrier(5, timeout=20)
    plain.answer = lambda request: (together.wait(), OK)[1]
    load = Load(plain.endpoint, "echo", concurrency=5, warmup=0)
    wait_until(lambda: len(plain.received) > 20)
    load.stop()
    run = load.result()
    together.abort()
    out = [((run.send_times <= t) & (t < run.finish_times)).sum() for t in run.send_times]
    assert (max(out), run.errors) == (5, 0)


def test_a_slow_first_answer_belongs_to_the_warm_up(plain):
    delays = itertools.chain([0.5], itertools.repeat(0))
    plain.answer = lambda request: (time.sleep(next(delays)), OK)[1]
    run = Load(plain.endpoint, "echo", concurrency=1, seconds=0.1, warmup=0.01).result()
    assert 0 < run.requests < len(plain.received)
    assert run.send_times.min() > -0.4


def test_an_open_loop_does_not_wait_for_answers(plain):
    everyone = threading.Barrier(40, timeout=20)
    plain.answer = lambda request: (everyone.wait(), OK)[1]
    times = np.linspace(0, 0.2, 40)
    run = Load(plain.endpoint, "echo", arrivals=times).result()
    assert run.requests == 40
    assert run.send_times == pytest.approx(times)
    assert run.finish_times.min() >= 0.2


def test_a_backlog_waits_in_the_generator_and_counts_as_latency(plain):
    release = threading.Event()
    plain.answer = lambda request: (release.wait(), OK)[1]
    load = Load(plain.endpoint, "echo", arrivals=[0] * 520)
    wait_until(lambda: len(plain.received) == 512)
    time.sleep(0.1)
    assert len(plain.received) == 512
    release.set()
    run = load.result()
    assert (run.requests, run.kept_up) == (520, False)
    assert any("8 more waited in the generator" in notice for notice in run.notices)
    assert (run.finish_times - run.send_times).min() > 0.1


@posix_only
def test_latency_counts_from_the_schedule_when_the_generator_stalls(plain):
    load = Load(plain.endpoint, "echo", rate=100, arrivals="even", warmup=0)
    wait_until(lambda: plain.received)
    [process] = generators()
    process.suspend()
    time.sleep(0.4)
    due = len(plain.received) + 40
    process.resume()
    wait_until(lambda: len(plain.received) > due)
    load.stop()
    run = load.result()
    assert run.latency_ms["p99"] > 300
    assert not run.kept_up
    assert "The generator could not keep up" in repr(run)


def test_errors_are_counted_and_the_first_is_kept(plain):
    numbers = itertools.count(1)

    def answer(request):
        number = next(numbers)
        return OK if number % 2 else (503, {"error": f"full at {number}"})

    plain.answer = answer
    run = Load(plain.endpoint, "echo", concurrency=1, seconds=0.3, warmup=0).result()
    assert abs(run.requests - run.errors) <= 2  # one may be in flight at the end
    assert f"{run.errors} requests failed. The first error: full at 2" in run.notices


@pytest.mark.parametrize("seconds", [None, 0.1])
def test_a_load_that_gets_only_errors_ends_with_one(plain, seconds):
    plain.answer = lambda request: (500, {"error": "the model broke"})
    load = Load(plain.endpoint, "echo", seconds=seconds)
    with pytest.raises(ModelError, match="every request was failing: the model broke"):
        load.result()
    assert "the model broke" in repr(load)


def test_refusals_do_not_end_a_load_while_an_accepted_request_is_running(plain):
    first = itertools.chain([True], itertools.repeat(False))
    plain.answer = lambda _: (time.sleep(1.6), OK)[1] if next(first) else (503, {"error": "full"})
    run = Load(plain.endpoint, "echo", arrivals=np.linspace(0, 0.2, 6)).result()
    assert (run.requests, run.errors) == (1, 5)


def test_a_server_that_goes_away_ends_a_benchmark_and_the_runs_so_far_remain():
    with PlainServer() as plain:
        benchmark = Benchmark(plain.endpoint, "echo", concurrency=[1] * 50, seconds=0.1, warmup=0)
        wait_until(lambda: benchmark.runs)
    with pytest.raises(UnavailableError, match="no HTTP server answers"):
        benchmark.result()
    assert benchmark.runs[0].requests > 0


def test_a_server_that_hangs_ends_the_load(plain):
    release = threading.Event()
    plain.answer = lambda request: (release.wait(), OK)[1]
    with pytest.raises(UnavailableError, match=r"did not answer within 0\.5 s"):
        Load(plain.endpoint, "echo", timeout=0.5).result()
    release.set()


def test_a_killed_generator_is_reported(plain):
    load = Load(plain.endpoint, "echo")
    wait_until(lambda: plain.received)
    generators()[0].kill()
    with pytest.raises(WorkbenchError, match="generator ended early"):
        load.result()


def test_a_load_stopped_at_once_gives_an_empty_run(plain):
    load = Load(plain.endpoint, "echo", warmup=60)
    load.stop()
    assert (load.result().requests, load.result().throughput) == (0, 0)
    assert "mean -" in repr(load)


@posix_only
def test_the_generator_outlives_an_interrupt_but_not_its_parent(plain, tmp_path):
    script = tmp_path / "script.py"  # with no main guard, and beside a module's namesake
    script.write_text(
        "import signal, time\n"
        "from workbench._triton.client import Endpoint\n"
        "from workbench._lab.load.jobs import Load\n"
        "signal.signal(signal.SIGINT, lambda *_: None)\n"
        f"Load(Endpoint({plain.endpoint.http_url!r}), 'echo', rate=200)\n"
        "time.sleep(60)\n"
    )
    (tmp_path / "random.py").write_text("raise SystemExit(1)")
    parent = subprocess.Popen([sys.executable, "-P", script], cwd=tmp_path, start_new_session=True)
    try:
        wait_until(lambda: plain.received)
        [generator] = generators(parent.pid)
        os.killpg(parent.pid, signal.SIGINT)
        seen = len(plain.received)
        wait_until(lambda: len(plain.received) > seen + 20)
    finally:
        parent.kill()
        parent.wait()
    wait_until(lambda: not generator.is_running() or generator.status() == psutil.STATUS_ZOMBIE)


@posix_only
def test_the_generator_raises_its_limit_on_open_files_or_names_it(plain):
    together = threading.Barrier(100, timeout=20)
    plain.answer = lambda request: (together.wait(), OK)[1]
    script = (
        "import resource\n"
        "from workbench._triton.client import Endpoint\n"
        "from workbench._lab.load.jobs import Load\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))\n"
        f"endpoint = Endpoint({plain.endpoint.http_url!r})\n"
        "print(Load(endpoint, 'echo', arrivals=[0] * 100).result().requests)\n"
        "Load(endpoint, 'echo', concurrency=300)\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "100\n"
    assert "300 clients need 332 open files, and the hard limit here is 256" in done.stderr


def test_the_generator_starts_without_the_heavy_libraries():
    code = "import sys, workbench._lab.load.generator; print({'numpy', 'grpc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("job", "arguments", "message"),
    [
        (Load, {"seconds": 0}, "seconds must be"),
        (Load, {"concurency": 2}, "no option 'concurency'"),
        (Load, {"protocol": "grpc"}, "gRPC address"),
        (Load, {"binary": "json"}, "True or False"),
        (Load, {"inputs": [np.nan, 1]}, "cannot be sent as JSON"),
        (Benchmark, {"concurrency": [1, 0]}, "concurrency must be"),
        (Benchmark, {"concurrency": []}, "levels of concurrency"),
        (Benchmark, {"concurrency": range(1, 10**12)}, "levels of concurrency"),
        (Benchmark, {"concurrency": [1], "rate": [5]}, "not both"),
        (Benchmark, {"seconds": -1}, "seconds must be"),
    ],
)
def test_bad_arguments_fail_in_the_caller(plain, job, arguments, message):
    with pytest.raises(RequestError, match=message):
        job(plain.endpoint, "echo", **arguments)


def test_no_server_fails_in_the_caller():
    with pytest.raises(UnavailableError, match="no HTTP server answers"):
        Load(Endpoint(f"127.0.0.1:{free_port()}"), "echo")
