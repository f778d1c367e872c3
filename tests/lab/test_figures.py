"""From the generator's reports and the server's statistics to a Run."""

import csv
from array import array

import numpy as np
import pytest

from workbench._lab.load.messages import Report
from workbench._lab.load.statistics import server_side
from workbench._lab.load.tally import Tally, window
from workbench._lab.run import Run, Runs, Settings
from workbench._lab.traffic import Traffic


def report(start, latencies_ms, failures=0, **more):
    """One second in which every request was due at its start."""
    rows = [(start, start + ms / 1000, 1) for ms in latencies_ms] + [(start, start, 0)] * failures
    return Report(start, True, end=start + 1, requests=array("d", np.ravel(rows)), **more)


def test_failures_are_counted_but_have_no_latency():
    tally, second = Tally(), report(5, range(1, 102), failures=2)
    tally.add(second)
    assert (tally.seconds, tally.requests, tally.errors) == (1, 101, 2)
    expected = {"mean": 51, "p50": 51, "p90": 91, "p95": 96, "p99": 100}
    assert tally.latency_ms() == pytest.approx(expected)
    sent, finished = tally.times()
    assert (sent.max(), len(sent), np.isnan(finished).sum()) == (0, 103, 2)
    point = {"time": 0, "throughput": 101, "p50_ms": 51, "p95_ms": 96, "p99_ms": 100, "errors": 2}
    assert window(second) == pytest.approx(point)
    assert window(report(0, []))["p50_ms"] is None


def test_a_long_load_keeps_few_requests_yet_its_percentiles_cover_all():
    latencies = np.sort(np.random.default_rng(0).lognormal(1, 1, 20_000)).reshape(200, 100)
    bounded, whole = Tally(kept_requests=250), Tally()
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
    tally = Tally()
    tally.add(report(0, [5] * 100, **strain))
    assert [words in sentence for sentence in tally.shortcomings()] == [True] * bool(words)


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
