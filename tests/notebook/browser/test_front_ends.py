"""The panels in JupyterLab and in Notebook 7: under a base URL, offline, and after a reload."""

import pytest
from playwright.sync_api import expect

from tests.notebook.browser.lab import START_SERVER, Lab

pytestmark = pytest.mark.slow


@pytest.fixture(params=["lab", "notebook"])
def lab(request, jupyter_lab):
    """A notebook and a kernel of its own, so that this page alone has seen its widgets."""
    name = f"{request.param}.ipynb"
    lab = Lab(jupyter_lab.page.context, jupyter_lab.jupyter, name, request.param)
    yield lab
    noise = lab.take_noise()
    lab.command("notebook:shutdown-kernel")
    lab.page.close()
    assert noise == []


def test_the_app_works_and_outlives_a_reload(lab, screenshot, request):
    lab.execute(START_SERVER)
    app = lab.run("%load_ext workbench\n%workbench").locator(".wb-app")
    lab.read_a_seven(app)

    app.get_by_role("tab", name="Batching").click()
    lab.execute("server['mnist'].infer(wb.mnist.sample(1))")
    chart = app.locator('[data-chart="Throughput"] .js-plotly-plot')
    expect(chart).to_be_visible()

    lab.reload()
    expect(chart).to_be_visible()  # The tab, its figures and plotly.js all came back.
    screenshot(f"reloaded-{request.node.callspec.id}", lab.page)
    app.get_by_role("slider", name="Queue delay").press("Home")
    expect(app.locator(".wb-applied")).to_contain_text("Live")
    assert "max_queue_delay_microseconds: 100\n" not in lab.value("server['mnist'].config_text")
    lab.execute("server['mnist'].configure(max_queue_delay_microseconds=100)")

    for tab in app.get_by_role("tab").all():
        tab.click()
        expect(app.locator('[role="tabpanel"]:visible .wb-body > *').first).to_be_attached()
    lab.read_a_seven(app)


def test_a_request_from_outside_the_base_url_fails_any_test(jupyter_lab):
    jupyter_lab.page.evaluate("fetch('/api').catch(() => {})")
    (noise,) = jupyter_lab.take_noise()
    assert noise.startswith("A request left the base URL")
