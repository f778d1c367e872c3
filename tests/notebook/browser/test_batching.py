from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.notebook.browser.lab import LAPTOP


def wait_until(chart, condition):
    """`condition` is JavaScript about `plot`, the element that plotly draws in."""
    plot = chart.locator(".js-plotly-plot").element_handle()
    chart.page.wait_for_function(f"plot => {condition}", arg=plot, polling=100)


def test_the_charts_move_under_load_and_mark_a_change(lab, open_tab, mnist, screenshot):
    panel = open_tab("Batching")
    throughput = panel.locator('[data-chart="Throughput"]')
    panel.get_by_role("button", name="Start load").click()
    wait_until(throughput, "plot.data[0].y.filter(Boolean).length > 6")
    expect(panel.locator('[data-chart="Latency"]')).to_contain_text("at the client")
    expect(panel.locator('[data-chart="Batch sizes"] .bars .point').first).to_be_attached()

    panel.get_by_label("Queue delay").fill("10")
    expect(panel).to_contain_text("Live in")
    assert "max_queue_delay_microseconds: 10000" in mnist.read_text()
    expect(panel.get_by_role("list", name="Config changes")).to_contain_text("10")
    wait_until(throughput, "plot.layout.annotations?.at(-1)?.x > -1.5")
    wait_until(throughput, "plot.layout.annotations.at(-1).x < -1.5")
    expect(throughput.locator(".shapelayer path")).to_have_count(1)
    screenshot("batching")

    latency = panel.locator('[data-chart="Latency"]')
    panel.get_by_label("Concurrent clients").fill("1")
    wait_until(latency, "plot.layout.annotations?.at(-1)?.hovertext === '2 clients over HTTP'")
    wait_until(
        latency,
        """[-1, 1].every((side) => plot.data[0].x.some((x, at) =>
          plot.data[0].y[at] && side * (x - plot.layout.annotations.at(-1).x) > 0))""",
    )
    expect(latency).to_contain_text("at the client")

    # Changes in quick succession each get a line, and only the last a label.
    lab.execute("for delay in (1, 2, 3): mnist.configure(max_queue_delay_microseconds=delay)")
    wait_until(throughput, "plot.layout.annotations.at(-1)?.hovertext === 'delay 3 µs'")
    layout = throughput.locator(".js-plotly-plot").evaluate("plot => plot.layout")
    assert layout["shapes"][0]["path"].count("M") > len(layout["annotations"])

    panel.get_by_role("button", name="Stop load").click()
    expect(panel.locator(".wb-headline")).to_contain_text("Idle")
    lab.execute("for _ in range(20): mnist.infer(wb.mnist.sample(3))")
    expect(panel.locator('[data-chart="Latency"]')).to_contain_text("at the server")
    wait_until(panel.locator('[data-chart="Batch sizes"]'), "String(plot.data[0].x) === '3'")


def test_a_benchmark_in_a_cell_shows_progress_and_then_its_table(lab, mnist, screenshot):
    output = lab.run("mnist.benchmark(concurrency=[1, 2], seconds=0.5)")
    expect(output.get_by_role("progressbar")).to_be_visible()
    expect(output.get_by_role("row")).to_have_count(3)
    expect(output.get_by_role("progressbar")).to_be_hidden()
    screenshot("benchmark", output)


@pytest.mark.slow
def test_charts_and_edits_survive_a_reload_and_follow_the_theme(lab, open_tab, mnist):
    open_tab("Config").get_by_role("textbox").fill("# not applied yet")
    expect(lab.page.locator(".wb-config .wb-diff")).to_contain_text("+# not applied yet")
    alone = lab.run("mnist.dashboard()")
    lab.execute("mnist.infer(wb.mnist.sample(1))")
    throughput = alone.locator('[data-chart="Throughput"]')
    expect(throughput.locator(".js-plotly-plot")).to_be_visible()

    lab.reload()
    expect(lab.page.get_by_role("textbox", name="config.pbtxt")).to_have_value("# not applied yet")
    throughput.scroll_into_view_if_needed()
    wait_until(throughput, "plot.data[0].y.some(Boolean)")
    light = throughput.locator(".js-plotly-plot").evaluate("plot => plot.layout.font.color")
    lab.set_theme("Dark")
    wait_until(throughput, f"plot.layout.font.color !== {light!r}")
    lab.set_theme("Light")


def test_the_timeline_prints_no_label_of_a_change_over_another(lab):
    lab.page.evaluate("""() => {
      const { prototype } = CanvasRenderingContext2D, { fillText } = prototype;
      window.labels = new Map();
      const { clearRect } = prototype;
      window.stopWatching = () => Object.assign(prototype, { fillText, clearRect });
      prototype.clearRect = function (...box) {
        if (this.canvas === labels.canvas) labels.clear();
        clearRect.apply(this, box);
      };
      prototype.fillText = function (text, x, y) {
        if (/^delay 70\\d/.test(text)) labels.set(text, [x, x + this.measureText(text).width]);
        if (labels.has(text)) labels.canvas = this.canvas;
        fillText.call(this, text, x, y);
      };
    }""")
    output = lab.run(
        "labelled = server.add('labelled', lambda x: x, example=[[1.0]])\n"
        "for delay in (700, 701, 702, 703):\n"
        "    labelled.configure(max_queue_delay_microseconds=delay); labelled.infer([[1.0]])\n"
        "import time; time.sleep(0.5); labelled.infer([[1.0]])\n"
        "labelled.trace().timeline()"
    )
    output.get_by_role("button", name="All").click()
    lab.page.wait_for_function("labels.has('delay 703 µs')")
    spans = sorted(lab.page.evaluate("stopWatching(), [...labels.values()]"))
    assert all(left[1] < right[0] for left, right in pairwise(spans))
    lab.execute("server.unload('labelled')")


def test_the_table_of_runs_fits_a_small_screen(lab, mnist):
    panel = lab.run("wb.compare(mnist.benchmark(concurrency=[32], seconds=0.2).result()).plot()")
    lab.page.set_viewport_size({"width": 1280, "height": 720})
    overflow = panel.locator("td.wb-name + td").evaluate("""cell => {
      cell.replaceChildren("concurrency 32 with a badge");
      const { scrollWidth, clientWidth } = cell.closest(".wb-scroll");
      return scrollWidth - clientWidth;
    }""")
    lab.page.set_viewport_size(LAPTOP)
    assert overflow == 0


def test_an_ensemble_is_offered_no_setting_that_it_lacks(open_tab):
    expect(open_tab("Batching", "digit_pipeline")).to_contain_text("forms no batches of its own")
    for tab in ("Batching", "Config"):
        knobs = open_tab(tab, "digit_pipeline").get_by_role("group", name="Batching settings")
        expect(knobs.get_by_role("slider")).to_have_accessible_name("Maximum batch")
