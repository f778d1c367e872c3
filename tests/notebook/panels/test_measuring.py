"""The panels' own load gives way to their measurements."""

import pytest

from workbench._base.jobs import Job
from workbench._notebook.panels.panel_load import PanelLoad, loads_paused, with_loads_paused


class Waiting(Job):
    def _work(self):
        self._stopping.wait()


def test_measure_pauses_the_dashboards_load_and_resumes_it(server, call, eventually):
    model = server["echo"]
    dashboard, runs = model.dashboard(), server.app()._panels["Runs", "echo"]
    call(dashboard, "start", concurrency=12, protocol="http")
    first = PanelLoad.of(model).job
    eventually(lambda: first.windows)
    call(runs, "measure", name="alone")
    assert first.done
    assert dashboard._describe()["load_paused"]
    eventually(lambda: "measuring" in runs._benchmark.stage)
    call(runs, "stop")
    eventually(lambda: not PanelLoad.of(model).job.done if PanelLoad.of(model).job else False)
    [run] = model.runs
    assert (run.mean_batch_size, "shared" in run.marks) == (1, False)
    assert dashboard._describe()["load"] == {"concurrency": 12, "protocol": "http"}


def test_a_load_waits_for_the_last_measurement_even_one_that_fails(server, eventually):
    load = PanelLoad.of(server["echo"])
    job = with_loads_paused(server, Waiting)
    load.start(server["echo"], 2)
    with pytest.raises(ZeroDivisionError):
        with_loads_paused(server, lambda: 1 / 0)
    assert (load.job, load.describe()["running"]) == (None, True)
    job.stop()
    eventually(lambda: load.job)


def test_a_load_that_is_stopped_while_paused_stays_stopped(server):
    load = PanelLoad.of(server["echo"])
    with loads_paused(server):
        load.start(server["echo"], 2)
        load.stop()
    assert (load.job, load.describe()["running"]) == (None, False)


def test_a_load_that_cannot_resume_says_why(server):
    load = PanelLoad.of(server["echo"])
    with loads_paused(server):
        load.start(server["echo"], 2)
        server.unload("echo")
    assert "echo" in load.describe()["load_error"]
