"""A notice in a panel names the panel's own controls."""

import numpy as np
import pytest

from workbench._lab.simulation.measurement_cache import _OTHER_PROGRAMS, _OTHER_TRAFFIC
from workbench._notebook.panels.panel import panel_notices


def test_the_advice_to_batch_names_the_slider(server):
    model = server.add("centred", lambda x: x - x.mean(), example=np.ones((1, 2), np.float32))
    assert "configure(max_batch_size=32)" in str(model.notices)
    app = server.app()
    app._on_select("train", "centred")
    card = server.repository_panel("centred")._describe()["models"][0]
    for notices in (app._describe()["notices"], card["notices"]):
        assert "set Maximum batch to 32" in str(notices)
        assert "max_batch_size=" not in str(notices)


def test_a_load_on_an_unloaded_model_names_no_python_call(server, call, eventually):
    panel = server["echo"].dashboard()
    server.unload("echo")
    reply = call(panel, "start", concurrency=1, protocol="http")
    eventually(lambda: "error" in reply or panel._describe()["load_error"])
    assert (reply.get("error") or panel._describe()["load_error"]).endswith("load it first")


@pytest.mark.parametrize("notice", [_OTHER_PROGRAMS, _OTHER_TRAFFIC])
def test_the_advice_to_measure_again_names_the_button(notice):
    [shown] = panel_notices([notice])
    assert shown.endswith("press Time it again in the simulator.")
