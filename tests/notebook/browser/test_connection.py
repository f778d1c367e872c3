"""Panels whose pushes do not arrive, whose page is reloaded, or whose kernel goes away."""

import pytest
from playwright.sync_api import expect

from tests.debug.replay.broken import HELPER, SHARES
from tests.models.python_backend.models import write
from tests.notebook.browser.lab import Lab

pytestmark = pytest.mark.slow

SERVE = """
import numpy as np, tempfile, workbench as wb
server = wb.serve(tempfile.mkdtemp(), http_port=0, grpc_port=0, metrics_port=0)
def add(): return server.add("double", lambda x: 2 * x, example=np.ones((1, 3), "f"))
"""
# As on Colab.
DROP_PUSHES = """
import threading
session = get_ipython().kernel.session
def send(stream, kind, *rest, send=session.send, **named):
    if threading.current_thread() is threading.main_thread() or not str(kind).startswith("comm"):
        return send(stream, kind, *rest, **named)
session.send = send
"""
# What ipywidgets leaves when a widget comes back just as it stops looking.
MISS_THE_WIDGET = """addEventListener("DOMContentLoaded", () => new MutationObserver(() => {
  const view = document.querySelector(".jp-OutputArea-output > * .wb-app");
  if (!view || window.missed) return;
  window.missed = view.closest(".jp-OutputArea-output");
  missed.textContent = "Error displaying widget: model not found";
  missed.classList.add("jupyter-widgets");
}).observe(document.body, { childList: true, subtree: true }))"""


@pytest.fixture
def lab(jupyter_lab, request):
    """A kernel of its own, which needs no framework."""
    lab = Lab(jupyter_lab.page.context, jupyter_lab.jupyter, f"{request.node.name}.ipynb")
    lab.execute(SERVE)
    yield lab
    lab.command("notebook:shutdown-kernel")
    lab.page.close()


def test_the_app_works_where_pushes_do_not_arrive(lab):
    lab.execute(DROP_PUSHES)
    # The timer finds the model, and makes its tabs, before the page can say that it hears nothing.
    app = lab.run("import time\ndisplay(server.app())\nmodel = add()\ntime.sleep(1)")
    app.get_by_role("tab", name="Request").click()
    app.get_by_role("button", name="Send", exact=True).click()
    app.get_by_text("The whole answer").click()
    expect(app.get_by_label("Every value")).to_contain_text("[[")
    app.get_by_role("tab", name="Batching").click()
    expect(app.locator('[data-chart="Throughput"] .js-plotly-plot')).to_be_visible()
    app.get_by_role("tab", name="Timeline").click()
    app.get_by_role("button", name="Start load").click()
    app.get_by_role("button", name="Stop load").click()
    expect(app.get_by_role("button", name="Start load")).to_be_visible()
    lab.execute("server.unload('double')")
    expect(app.locator("header")).to_contain_text("Unavailable")
    assert lab.value("server.app()._polled")
    assert lab.take_noise() == []


def test_no_panel_outlives_its_kernel(lab):
    app = lab.run("model = add(); server.app()")
    ready = app.locator("header").get_by_text("Ready")
    expect(ready).to_be_visible()
    reminder = app.get_by_text("Run this cell to show its panel")
    expect(reminder).to_be_hidden()
    assert not lab.value("server.app()._polled")

    lab.page.add_init_script(MISS_THE_WIDGET)
    lab.reload()
    lab.page.wait_for_function("window.missed")
    expect(ready).to_be_visible()

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(app.locator("header")).to_contain_text("Stopped")
    expect(app).to_contain_text("The kernel has restarted")
    expect(ready).to_be_hidden()

    lab.reload()
    expect(reminder).to_be_visible()
    expect(app.get_by_text("model not found")).to_be_hidden()

    lab.execute(SERVE)
    log = lab.run("add().logs()")
    expect(log.get_by_text("Ready")).to_be_visible()
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(log.get_by_text("Ready")).to_be_hidden()


def test_a_panel_whose_script_loads_slowly_still_hears_the_kernel(lab):
    lab.execute("""
from workbench._notebook.panels import assets
wait = "await new Promise((resolve) => setTimeout(resolve, 2200));"
assets.script = lambda name, script=assets.script: wait + script(name)
""")
    log = lab.run("display(add().logs()); server.unload('double')")
    expect(log.get_by_text("Unavailable")).to_be_visible()
    log.get_by_role("button", name="Pause").click()
    expect(log.get_by_role("button", name="Resume")).to_be_visible()


def test_a_draft_outlives_the_kernel(lab, tmp_path):
    write(tmp_path, "shares", SHARES, helper=HELPER)
    edit = f"""
import workbench as wb
wb.serve({str(tmp_path)!r}, http_port=0, grpc_port=0, metrics_port=0)["shares"].editor()
"""
    panel = lab.run(edit)
    panel.get_by_role("textbox").fill("# half done")
    expect(panel.locator(".wb-diff")).to_contain_text("+# half done")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.wait_for_kernel()
    assert not lab.value("'wb' in globals()")
    panel = lab.run(edit)
    expect(panel.get_by_role("textbox")).to_have_value("# half done")
    expect(panel).to_contain_text("Not applied")
