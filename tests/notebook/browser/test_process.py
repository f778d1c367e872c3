"""The app on a server that has a process of its own."""

import pytest
from playwright.sync_api import expect

from tests.lab.simulation.models import dense_network
from tests.notebook.browser.test_batching import wait_until


@pytest.mark.slow
def test_the_app_works_and_says_when_the_process_has_died(lab, tmp_path, screenshot):
    dense_network(tmp_path / "net", [16, 8, 4])
    ports = "http_port=0, grpc_port=0, metrics_port=0"
    lab.execute(f"apart = wb.serve({str(tmp_path)!r}, process=True, {ports})")
    app = lab.run("apart.app()").locator(".wb-app")

    def tab(name):
        app.get_by_role("tab", name=name).click()
        return app.get_by_role("tabpanel")

    editor = tab("Config").get_by_role("textbox")
    editor.fill("max_bach_size: 4")
    expect(app.locator(".wb-line.wb-error")).to_have_text("max_bach_size: 4")
    editor.fill("max_batch_size: 4\ndynamic_batching { }")
    editor.press("Control+Enter")
    expect(app).to_contain_text("Live in")
    assert lab.value("apart['net'].config['max_batch_size']") == 4

    tab("Batching").get_by_role("button", name="Start load").click()
    wait_until(app.locator('[data-chart="Throughput"]'), "plot.data[0].y.some(Boolean)")
    timeline = tab("Timeline")
    expect(timeline.locator("[data-detail]")).to_be_visible()
    timeline.get_by_role("button", name="Stop load").click()
    screenshot("process", app)
    expect(tab("Simulate").locator('[data-timeline="Simulated"] canvas').first).to_be_visible()

    cell = "def picky(x):\n    return x if x.all() else 1 / 0\n"
    lab.run(cell + "f = apart.add('f', picky, example=[[1]]); f.probe([[0]]);")
    expect(lab.run("f.logs()")).to_contain_text("return x if x.all() else 1 / 0")
    expect(lab.run("%%pbtxt net\nmax_batch_size: 2")).to_contain_text("Applied in")
    app.scroll_into_view_if_needed()

    lab.execute("apart._process._child.kill()")
    expect(app).to_contain_text("stopped")
    screenshot("process-died", app)
    assert "signal 9" in lab.value("repr(apart)")
    lab.execute("apart.stop()")
