"""Saving, reading and exporting runs and recordings."""

import csv
import json
import math
import os
import zipfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.lab.recordings import bursts, recorded
from workbench._lab import run_file
from workbench._lab.recording import Batches, Requests
from workbench._lab.run import LATENCY_KEYS, Run, RunHistory, Runs, ServerSide, Settings
from workbench._lab.traffic import Traffic
from workbench._server.scheduling import QueuePolicy

VERSION_1 = Path(__file__).with_name("version-1.wbrun")
BATCHING = {
    "max_batch_size": 8,
    "preferred_batch_size": [4],
    "max_queue_delay_microseconds": 2000,
    "instance_count": 2,
}


def a_run(name="", traffic=None):
    return Run(
        Settings("demo", traffic or Traffic._of(concurrency=4), "http", False, 1.0, 3, BATCHING),
        seconds=2.0,
        requests=2,
        errors=1,
        latency_ms=dict(zip(LATENCY_KEYS, (1.5, 1.0, 2.0, 2.0, math.nan), strict=True)),
        send_times=np.array([0.0, 0.5, 1.0]),
        finish_times=np.array([0.001, math.nan, 1.002]),
        notices=("1 request failed.",),
        _server=ServerSide(2.0, {2: 1}, 0.1, 0.2, 0.3, 0.4),
        name=name,
        marks=("unsettled", "shared"),
        recording=recorded(clients=4, requests=12, instances=2, widths=(3, 5), encoding="json"),
    )


def contents(recording):
    return {
        name: np.array(value).tolist()
        if isinstance(value, np.ndarray | Requests | Batches)
        else value
        for name, value in vars(recording).items()
    }


def rewritten(path, change):
    """`change(members)` edits the file's members; the manifest is among them as a dict."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["workbench.json"] = json.loads(members["workbench.json"])
    change(members)
    members["workbench.json"] = json.dumps(members["workbench.json"])
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.fixture
def saved(tmp_path):
    recorded(clients=4, requests=40).save(tmp_path / "trace.wbrun")
    return tmp_path / "trace.wbrun"


def test_a_recording_comes_back_to_the_nanosecond(tmp_path):
    recording = recorded(clients=4, widths=(3, 5), preferred=(2, 4), simulated=True, model="é=")
    # Past what a float holds exactly.
    recording._requests.replied[:] += 2**60 + 1
    period = recording._periods[0]
    settings = replace(period.settings, level_policies={2: QueuePolicy(5, 1000)})
    recording._periods = (replace(period, settings=settings, reloaded=True),)
    recording._shapes = (*recording._shapes, (("ragged", None),))
    recording.save(tmp_path / "a")
    assert contents(wb.read(tmp_path / "a")) == contents(recording)


@pytest.mark.parametrize(
    "traffic", [Traffic._of(rate=50, arrivals="bursty", seed=4), Traffic._of(arrivals=[0, 0.25])]
)
def test_a_run_comes_back_whole(tmp_path, traffic):
    run = a_run("first", traffic)
    run.save(tmp_path / "a")
    back = wb.read(str(tmp_path / "a"))
    assert (back.settings, back._server, repr(back)) == (run.settings, run._server, repr(run))
    np.testing.assert_array_equal(back.finish_times, run.finish_times)
    assert contents(back.recording) == contents(run.recording)


def test_several_runs_come_back_in_order_with_or_without_recordings(tmp_path):
    runs = wb.compare({"here": a_run(), "there": [replace(a_run(), recording=None, _server=None)]})
    runs.save(tmp_path / "a")
    back = wb.read(tmp_path / "a")
    assert back.to_csv() == runs.to_csv()
    assert [run.recording is None for run in back] == [False, True]
    with pytest.raises(wb.WorkbenchError, match="no recording"):
        back[1].explain()


def test_the_file_from_version_1_always_opens():
    first, second = wb.read(VERSION_1)
    assert (first.name, first.throughput, first.settings.batching) == ("first", 1.0, BATCHING)
    assert second.settings.traffic.arrivals == (0, 0.25)
    assert len(first.recording) == 12
    assert first.recording.batches["reason"][0] == "no_delay"
    assert first.recording.batches["ended_ms"][0] == 2.07
    assert "input 'tokens' came in 2 shapes" in first.explain()[0].text


def test_runs_from_version_1_stay_not_checked(tmp_path):
    wb.read(VERSION_1).save(tmp_path / "a")
    runs = wb.read(tmp_path / "a")
    assert [run.marks for run in runs] == [("not checked",)] * 2
    assert repr(runs).count("not checked") == 2


def test_marks_are_saved_shown_and_exported(tmp_path):
    Runs([a_run(), replace(a_run(), marks=())]).save(tmp_path / "a")
    runs = wb.read(tmp_path / "a")
    assert [run.marks for run in runs] == [("unsettled", "shared"), ()]
    for shown in (repr(runs), runs._repr_html_(), repr(runs[0])):
        assert shown.count("unsettled, shared") == 1
    rows = csv.DictReader(runs.to_csv().splitlines())
    assert [row["marks"] for row in rows] == ["unsettled, shared", ""]


def test_what_a_later_workbench_adds_to_version_2_is_skipped(tmp_path):
    def extend(members):
        run = members["workbench.json"]["run"]
        batching = run["recording"]["periods"][0]["settings"]
        for part in (run, run["server"], run["settings"]["traffic"], batching):
            part["later"] = {"key": 1}
        run["marks"].append("later mark")
        members["later/column"] = b"12345678"

    a_run().save(tmp_path / "a")
    back = wb.read(rewritten(tmp_path / "a", extend))
    assert (back.settings, back._server) == (a_run().settings, a_run()._server)
    assert back.marks == ("unsettled", "shared", "later mark")


def test_a_newer_version_says_to_update(saved):
    rewritten(saved, lambda members: members["workbench.json"].update(version=3, recording=0))
    with pytest.raises(wb.WorkbenchError, match=r"version 3 of the format.*update"):
        wb.read(saved)


def test_a_file_cut_anywhere_says_so(saved):
    whole = saved.read_bytes()
    for length in range(50, len(whole), 97):
        saved.write_bytes(whole[:length])
        with pytest.raises(wb.WorkbenchError, match="cut short or damaged"):
            wb.read(saved)


def test_a_flipped_byte_is_noticed_or_harmless(saved):
    whole, original = saved.read_bytes(), contents(wb.read(saved))
    for at in range(0, len(whole), 7):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        try:
            assert contents(wb.read(saved)) == original
        except wb.WorkbenchError as error:
            assert saved.name in str(error)


@pytest.mark.parametrize(
    "change",
    [
        lambda members: members.pop("batches/ended"),
        lambda members: members.update({"requests/rows": bytes(8)}),
        lambda members: members.update({"requests/batch": np.full(40, 99).tobytes()}),
        lambda members: members["workbench.json"]["recording"].update(instances=[]),
        lambda members: members["workbench.json"]["recording"].update(periods=[]),
        lambda members: members["workbench.json"].update(version="one"),
    ],
)
def test_an_inconsistent_file_is_refused_as_it_is_read(saved, change):
    with pytest.raises(wb.WorkbenchError, match="damaged"):
        wb.read(rewritten(saved, change))


def test_other_files_are_told_apart(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=[1])
    Runs([a_run()]).to_csv(tmp_path / "runs.csv")
    (tmp_path / "empty").touch()
    for name in ("arrays.npz", "runs.csv", "empty"):
        with pytest.raises(wb.WorkbenchError, match="is not a saved run"):
            wb.read(tmp_path / name)
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(wb.WorkbenchError, match="there is no file"):
            wb.read(path)


def test_the_size_limit_counts_unpacked_bytes_both_ways(saved, monkeypatch):
    monkeypatch.setattr(run_file, "MAX_BYTES", saved.stat().st_size + 100)
    before = saved.read_bytes()
    with pytest.raises(wb.WorkbenchError, match="holds at most"):
        recorded(clients=4, requests=400).save(saved)
    assert saved.read_bytes() == before
    with zipfile.ZipFile(saved, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(100_000))
    monkeypatch.setattr(run_file, "MAX_BYTES", saved.stat().st_size)
    with pytest.raises(wb.WorkbenchError, match="more than the limit"):
        wb.read(saved)


def test_a_failed_save_leaves_the_earlier_file(saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(wb.WorkbenchError, match="disk is full"):
        a_run().save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])
    with pytest.raises(wb.WorkbenchError, match="make the folder"):
        a_run().save(saved.parent / "missing" / "a")


def test_perfetto_gets_every_request_and_batch_on_tracks_that_do_not_overlap(tmp_path):
    recording = recorded(arrivals_us=bursts(8, 3), delay_us=500, instances=2)
    recording.to_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X" and event["name"] != "model"]
    batches = [event for event in slices if event["name"].startswith("batch")]
    assert [(e["dur"], e["args"]["reason"]) for e in batches[:2]] == [
        (2400, "full"),
        (2150, "delay ran out"),
    ]
    assert len(slices) == 4 * 66 + 12
    assert [sum(event["ph"] == end for event in events) for end in "sf"] == [66, 66]
    slices.sort(key=lambda event: (event["tid"], event["ts"], event["dur"]))
    for one, other in pairwise(slices):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"] + 1e-6


def test_compared_runs_are_named_in_the_table_and_stay_text_in_the_csv():
    runs = wb.compare({"=1+1": Runs([a_run(), a_run()])}, a_run("<b>"))
    rows = list(csv.DictReader(runs.to_csv().splitlines()))
    assert [row["name"] for row in rows] == ["'=1+1", "'=1+1", "<b>"]
    assert "&lt;b&gt;" in runs._repr_html_()
    with pytest.raises(wb.WorkbenchError, match="not str"):
        wb.compare("first.wbrun")


def test_a_shelf_never_mixes_or_replaces_runs_and_drops_the_oldest():
    shelf = RunHistory([a_run(), a_run()], most=4)
    shelf.add([a_run()])
    name = "delay 2 ms, max batch 8, 2 instances"
    assert [run.name for run in shelf.runs] == [name, name, f"{name} (2)"]
    with pytest.raises(wb.WorkbenchError, match="already called"):
        shelf.rename(name, f"{name} (2)")
    shelf.rename(f"{name} (2)", " later ")
    shelf.add([a_run("new"), a_run("new")])
    assert [run.name for run in shelf.runs] == ["later", "new", "new"]


def test_opened_runs_are_not_duplicated_and_push_out_no_measured_ones():
    shelf = RunHistory([a_run("first"), a_run("second")], most=2)
    saved = [replace(a_run("saved"), seconds=seconds) for seconds in (3, 4, 5)]
    assert shelf.open([*saved, a_run("first, renamed")]) == 3
    shelf.rename("saved", "old")
    assert (shelf.open(saved), len(shelf.runs), shelf.dropped) == (0, 5, 0)
    shelf.add([a_run("third")])
    assert [run.name for run in shelf.runs] == ["second", "old", "old", "old", "third"]
    assert shelf.dropped == 1
