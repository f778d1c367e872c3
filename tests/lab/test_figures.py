"""From the generator's reports and the server's statistics to a Run."""

import csv
from array import array
from dataclasses import replace

import numpy as np
import pytest

from workbench._lab.load.messages import Event, FinalReport, LoadSpec, Report, WindowEdge
from workbench._lab.load.observation import LoadObserver, WindowTotals, chart_point, server_side
from workbench._lab.load.settling import LoadTiming
from workbench._lab.run import Run, Runs, Settings
from workbench._lab.traffic import Traffic


def report(start, latencies_ms, failures=0, **more):
    """One second in which every request was due at its start."""
    rows = [(start, start + ms / 1000, 1) for ms in latencies_ms] + [(start, start, 0)] * failures
    return Report(start, end=start + 1, requests=array("d", np.ravel(rows)), **more)


def test_failures_are_counted_but_have_no_latency():
    totals, second = WindowTotals(5), report(5, range(1, 102), failures=2)
    totals.add(second)
    assert (totals.requests, totals.errors) == (101, 2)
    expected = {"mean": 51, "p50": 51, "p90": 91, "p95": 96, "p99": 100}
    assert totals.latency_ms() == pytest.approx(expected)
    sent, finished = totals.times()
    assert (sent.max(), len(sent), np.isnan(finished).sum()) == (0, 103, 2)
    point = {"time": 0, "throughput": 101, "p50_ms": 51, "p95_ms": 96, "p99_ms": 100, "errors": 2}
    assert chart_point(second) == pytest.approx(point)
    assert chart_point(report(0, []))["p50_ms"] is None


def test_a_long_load_keeps_few_requests_yet_its_percentiles_cover_all():
    latencies = np.sort(np.random.default_rng(0).lognormal(1, 1, 20_000)).reshape(200, 100)
    bounded, whole = WindowTotals(kept_requests=250), WindowTotals()
    for second, chunk in enumerate(latencies):
        bounded.add(report(second, chunk))
        whole.add(report(second, chunk))
    assert bounded.latency_ms() == pytest.approx(whole.latency_ms(), rel=0.01)
    assert len(bounded._kept) == 3
    assert np.array_equal(bounded.times()[0], whole.times()[0][-250:])


@pytest.mark.parametrize(
    ("strain", "words"),
    [
        ({"late_seconds": 0.01, "cpu_seconds": 0.5}, None),
        ({"late_seconds": 0.3}, "left 3.00 ms late"),
        ({"cpu_seconds": 0.97}, "a whole CPU core"),
        ({"held": 40}, "40 more waited"),
    ],
)
def test_the_generators_own_limits_are_told(strain, words):
    totals = WindowTotals()
    totals.add(report(0, [5] * 100, **strain))
    totals.close(1)
    assert [words in sentence for sentence in totals.generator_warnings(512)] == [True] * bool(
        words
    )


def statistics(requests, sizes, version="1"):
    times = {"queue": 2e6, "compute_input": 1e5, "compute_infer": 3e6, "compute_output": 2e5}
    entry = {
        "version": version,
        "inference_count": sum(size * count for size, count in sizes.items()),
        "execution_count": sum(sizes.values()),
        "inference_stats": {"success": {"count": requests}}
        | {step: {"ns": ns * requests} for step, ns in times.items()},
        "batch_stats": [{"batch_size": s, "compute_infer": {"count": n}} for s, n in sizes.items()],
    }
    return {"model_stats": [entry]}


def test_the_servers_side_is_what_its_statistics_gained():
    gained = server_side(statistics(7, {1: 3, 4: 1}), statistics(21, {1: 3, 4: 3, 6: 1}))
    assert gained.batch_sizes == {4: 2, 6: 1}
    assert (gained.mean_batch_size, gained.queue_ms, gained.infer_ms) == (14 / 3, 2, 3)
    new_version = server_side(statistics(7, {1: 7}), statistics(2, {2: 1}, version="2"))
    assert new_version.batch_sizes == {2: 1}


def test_statistics_that_a_reload_set_back_give_no_figures():
    assert server_side(statistics(7, {1: 7}), statistics(2, {1: 2})) is None
    assert server_side(statistics(7, {1: 7}), statistics(16, {8: 2})) is None


def answers(*rows):
    """A report of requests, each as when it was due, when it finished and whether it succeeded."""
    return Report(0, requests=array("d", np.ravel(rows)))


@pytest.mark.parametrize(("completed", "mean_ms", "errors"), [(True, 2050, 1), (False, 400, 0)])
def test_requests_in_flight_at_the_end_count_or_else_those_at_the_start(completed, mean_ms, errors):
    totals = WindowTotals(start=1)
    totals.add(answers((0.5, 1.2, 1), (1.2, 1.3, 1)))
    totals.close(2)
    totals.add(answers((1.3, 5.3, 1), (1.9, 6, 0), (2.1, 2.2, 1)))
    totals.finish(completed)
    assert (totals.requests, totals.errors) == (2, errors)
    assert totals.latency_ms()["mean"] == pytest.approx(mean_ms)


def observed(traffic, rows, served=(0, 0, 0), failure=None, **final):
    """The marks of a window from 1 s to 2 s, which follows ten requests of warm-up.

    `served` is the server's count before the load, as the window opens, and from its end on.
    """
    spec = LoadSpec("http", "", 0, False, [], Traffic._of(**traffic), LoadTiming(), 60, 512)
    counts = iter([*served, served[-1]])
    observer = LoadObserver(spec, 1, lambda _: statistics(count := next(counts), {1: count}), {})
    observer.add(answers(*[(0, 0.5, 1)] * 10))
    observer.add_edge(WindowEdge(Event.OPENED, 1, 0))
    observer.add(replace(answers(*rows), first_failure=failure))
    observer.add_edge(WindowEdge(Event.CLOSED, 2, 0))
    observer.finish(FinalReport(seconds=1, **final))
    return observer.marks(made_up_inputs=True)


LONE_CLIENT = [(1 + n / 10, 1.1 + n / 10, 1) for n in range(10)]


def test_a_closed_loop_is_checked_against_littles_law():
    assert not observed({"concurrency": 1}, LONE_CLIENT)
    assert "fit 1.00 clients, not 2" in observed({"concurrency": 2}, LONE_CLIENT)["unsettled"]
    refused = [(1 + n / 100, 1 + n / 100, 0) for n in range(100)]  # its pauses are a client's time
    assert not observed({"concurrency": 2}, LONE_CLIENT + refused)


@pytest.mark.parametrize(
    ("served", "unanswered", "marks"),
    [
        ((5, 15, 25), 0, []),
        ((5, 15, 30), 0, ["shared"]),
        ((5, 40, 50), 0, []),  # the other traffic ended during the warm-up
        ((5, 14, 25), 0, []),  # the server counted one of the warm-up's requests late
        ((5, 15, 26), 1, []),  # it finished one whose answer the generator did not wait for
    ],
)
def test_other_traffic_is_what_the_server_counted_beyond_the_runs_own(served, unanswered, marks):
    assert list(observed({"concurrency": 1}, LONE_CLIENT, served, unanswered=unanswered)) == marks


@pytest.mark.parametrize(("status", "marks"), [(503, ["overloaded"]), (500, [])])
@pytest.mark.parametrize("traffic", [{"rate": 11}, {"concurrency": 1}])
def test_traffic_that_the_server_refuses_in_part_is_an_overload(traffic, status, marks):
    rows = [*LONE_CLIENT, (1.5, 1.5, 0)]
    assert list(observed(traffic, rows, failure=(status, b""))) == marks


def test_a_request_that_is_never_answered_is_not_left_out_in_silence():
    assert (
        "unanswered after 10.0 s"
        in observed({"rate": 11}, LONE_CLIENT, longest_wait=10)["unsettled"]
    )
    assert not observed({"rate": 11}, LONE_CLIENT, longest_wait=0.1)


def test_a_models_name_stays_text_in_a_page_and_in_a_spreadsheet(tmp_path):
    name = '=A1,"<b>é"'
    latency = dict.fromkeys(("mean", "p50", "p90", "p95", "p99"), 1.5)
    settings = Settings(name, Traffic._of(concurrency=2), "http", True, 1)
    run = Run(settings, 2.0, 5000, 0, latency, np.empty(0), np.empty(0))
    runs = Runs([run, run])
    for shown in (run, runs):
        assert "2,500" in repr(shown)
        assert "&lt;b&gt;é" in shown._repr_html_()
    runs[:1].to_csv(tmp_path / "runs.csv")
    [row] = csv.DictReader((tmp_path / "runs.csv").read_text(encoding="utf-8").splitlines())
    assert (row["model"], row["throughput"], row["queue_ms"]) == (f"'{name}", "2500", "")
