"""What the kernel's half of the panels does, with no page."""

import gc
import re
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from workbench._base.errors import WorkbenchError
from workbench._notebook import panels
from workbench._notebook.panels import App, BatchingPanel, ConfigPanel, RepositoryPanel, assets
from workbench._notebook.panels.batching import summarize
from workbench._notebook.panels.draw import probabilities

FOLDER = Path(panels.__file__).parent


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.js")))
def test_a_joined_script_needs_nothing_else_and_declares_no_name_twice(name):
    script = assets.script(name)
    declared = re.findall(r"^(?:export )?(?:async )?(?:function|const|let) (\w+)", script, re.M)
    assert "definePanel" in declared
    assert [each for each, count in Counter(declared).items() if count > 1] == []
    assert not re.search(r"^import |https?://|innerHTML", script, re.M)


def test_every_panel_has_a_text_and_an_html_form(server):
    app = App(server)
    for panel in [app, *app._panels.values()]:
        data, _ = panel._repr_mimebundle_()
        assert "problem" not in panel._state
        assert data["text/plain"].split()[0] in data["text/html"]
    assert "echo" in repr(app)
    assert "&lt;i&gt;kept" in ConfigPanel(server["echo"])._repr_mimebundle_()[0]["text/html"]


def test_a_failed_action_is_a_reply_and_prints_nothing(server, call, capfd):
    panel = RepositoryPanel(server)
    assert "absent" in call(panel, "load", name="absent")["error"]
    assert call(panel, "load", wrong="argument")["kind"] == "TypeError"
    assert capfd.readouterr() == ("", "")


def test_the_timer_runs_only_while_the_panel_is_seen_and_the_server_runs(server, eventually):
    panel = BatchingPanel(server["echo"])
    assert not panel._ticking
    panel._handle_custom_msg({"watched": True}, [])
    server["echo"].infer(np.ones((2, 3), np.float32))
    eventually(lambda: panel._state["traffic"])
    assert panel._state["traffic"]["batch_sizes"] == {"2": 1}
    panel._handle_custom_msg({"watched": False}, [])
    eventually(lambda: not panel._ticking)
    panel._handle_custom_msg({"watched": True}, [])
    server.stop()
    eventually(lambda: not panel._ticking)
    assert repr(panel) == "The server has stopped."


def test_a_closed_panel_is_let_go(server, eventually):
    panel = RepositoryPanel(server)
    panel._repr_mimebundle_()
    reference = weakref.ref(panel)
    panel.close()
    del panel
    eventually(lambda: gc.collect() is not None and reference() is None)


def test_a_second_dashboard_can_stop_the_load_of_the_first(server, call, eventually):
    call(BatchingPanel(server["echo"]), "start", concurrency=1, protocol="http")
    second = BatchingPanel(server["echo"])
    load = second._load.job
    assert second._state["running"]
    call(second, "stop")
    load.result()
    eventually(lambda: not second._state["running"])


def test_logits_get_a_softmax_and_probabilities_do_not():
    assert probabilities(np.array([[0.25, 0.75]])) == pytest.approx([0.25, 0.75])
    assert probabilities(np.array([[1000, 1000 + np.log(3)]])) == pytest.approx([0.25, 0.75])
    assert probabilities(np.array([[-1.0, 2.0]]))[0] == pytest.approx(1 / (1 + np.e**3))
    with pytest.raises(WorkbenchError, match="NaN"):
        probabilities(np.array([[np.nan, 1]]))


def window(time, throughput, ms):
    keys = ("p50_ms", "p95_ms", "p99_ms", "queue_ms", "compute_ms", "mean_batch_size")
    return {"time": time, "throughput": throughput, "errors": 0, **dict.fromkeys(keys, ms)}


@pytest.mark.parametrize(("load_time", "side", "p50"), [(109, "client", 5), (100, "server", 1)])
def test_latency_is_the_clients_only_while_the_load_is_the_traffic(load_time, side, p50):
    server = [window(100, 8, 3), window(109, 0, None), window(110, 40, 1), window(111, 0, None)]
    shown = summarize(server, [window(load_time, 8, 5)], [{"time": 104}])
    assert (shown["latency_side"], shown["recent"]["p50_ms"]) == (side, p50)
    assert shown["recent"]["throughput"] == 20
    assert shown["server"]["time"] == [-10, -1, 0]
    assert shown["changes"] == [{"time": -6}]


def test_a_few_stragglers_do_not_set_the_headline_latency():
    shown = summarize([window(100, 4950, 3), window(101, 50, 103)], [], [])
    assert (shown["recent"]["p50_ms"], shown["recent"]["throughput"]) == (4, 2500)


def test_the_debuggers_line_finds_a_server_that_no_variable_holds(server):
    imports, _, model = panels.LogPanel(server["echo"])._state["in_python"].partition("; ")
    exec(imports, namespace := {})
    assert eval(model, namespace)._server is server
