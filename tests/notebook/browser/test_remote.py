"""The views of a model that is reached only by its address."""

import pytest
from playwright.sync_api import expect

from tests.notebook.browser.lab import SEVEN

pytestmark = pytest.mark.slow


@pytest.fixture
def remote(lab):
    lab.execute("server._wait_until_started(); connection = wb.connect(server.http_url)")
    yield
    lab.execute("connection.close()")


def test_the_dashboard_charts_the_statistics(lab, remote, screenshot):
    panel = lab.run("connection['mnist'].dashboard()")
    expect(panel).to_contain_text("whose config is read-only here")
    expect(panel.get_by_label("Queue delay")).to_be_disabled()
    expect(panel.get_by_role("radio", name="gRPC")).to_be_hidden()
    latency = panel.locator('[data-chart="Latency"]')
    lab.execute("load = server['mnist'].start_load(4)")
    expect(latency).to_contain_text("mean ms, at the server")
    expect(panel.locator('[data-chart="Batch sizes"] .bars .point').first).to_be_attached()
    screenshot("remote-dashboard", panel)
    lab.execute("load.stop()")
    panel.get_by_role("button", name="Start load").click()
    expect(latency).to_contain_text("at the client")
    panel.get_by_role("button", name="Stop load").click()


def test_drawing_and_requests(lab, remote, screenshot):
    panel = lab.run("connection['mnist'].draw()")
    lab.draw(panel.locator("canvas").first, SEVEN)
    expect(panel.get_by_role("status").filter(has_text="Prediction")).to_contain_text("7")
    screenshot("remote-draw", panel)
    panel = lab.run("connection['add_sub'].request_panel()")
    panel.get_by_role("button", name="Send", exact=True).click()
    expect(panel.locator('[data-tensor="OUTPUT0"]')).to_be_visible()
    screenshot("remote-request", panel)
    lab.execute("server.unload('add_sub')")
    expect(panel).to_contain_text("add_sub is not being served at 127.0.0.1")
    expect(panel.get_by_role("button", name="Load it")).to_have_count(0)
    lab.execute("server.load('add_sub')")
    expect(panel.get_by_role("button", name="Send", exact=True)).to_be_visible()
