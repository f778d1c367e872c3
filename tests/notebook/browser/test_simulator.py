import re

import pytest
from playwright.sync_api import expect

from tests.lab.simulation.models import streamer
from workbench import WorkbenchError
from workbench._notebook.panels.cost import parse_cost

GPU = "{1: 4.0, 32: 5.0}"


def figure(panel, row, key):
    return panel.get_by_role("row", name=row, exact=True).locator(f'[data-figure="{key}"]')


def number(cell):
    return float(cell.inner_text().replace(",", ""))


def requests_in(panel, place):
    return panel.get_by_role("region", name=place).locator(".wb-request")


def click(panel, name):
    panel.get_by_role("button", name=name, exact=True).click()


def test_sliders_predict_and_a_click_measures(lab, open_tab, mnist, screenshot):
    before = mnist.read_text()
    panel = open_tab("Simulate")
    expect(panel.locator('[data-timeline="Simulated"] canvas').first).to_be_visible()
    expect(panel.get_by_role("button", name="Apply", exact=True)).to_be_disabled()
    screenshot("simulator")

    # A lone client has nobody to wait for, so it pays the whole delay.
    panel.get_by_label("Concurrent clients").fill("0")
    panel.get_by_label("Queue delay").fill("11")
    expect(figure(panel, "Simulated", "mean")).to_have_text(re.compile(r"^[2-9]\d"))
    predicted = lab.value("mnist.simulate(1, max_queue_delay_microseconds=20_000).throughput")
    assert number(figure(panel, "Simulated", "throughput")) == pytest.approx(predicted, rel=0.01)
    low, high = figure(panel, "Likely range", "throughput").inner_text().split(" to ")
    assert float(low) < predicted < float(high)
    expect(panel.locator('[data-timeline="Simulated"]')).to_contain_text("100% delay ran out")

    click(panel, "Measure")
    expect(figure(panel, "Error", "throughput")).to_contain_text("%")
    assert number(figure(panel, "Measured", "mean")) >= 20
    expect(panel.locator('[data-timeline="Measured"]')).to_contain_text("delay ran out")
    assert mnist.read_text() == before
    screenshot("simulator-measured")

    click(panel, "Apply")
    expect(panel.get_by_role("button", name="Apply", exact=True)).to_be_disabled()
    assert "max_queue_delay_microseconds: 20000" in mnist.read_text()
    expect(figure(panel, "Measured", "mean")).to_be_visible()

    # The preferred sizes are 4 and 8, and neither fits under this maximum.
    panel.get_by_label("Maximum batch").fill("1")
    expect(figure(panel, "Measured", "mean")).to_be_hidden()
    expect(panel.get_by_role("group", name="Preferred sizes")).to_have_text("2")
    click(panel, "Reset to served")
    expect(panel.get_by_role("button", name="8", exact=True)).to_have_attribute(
        "aria-pressed", "true"
    )

    expect(panel).to_contain_text("Live, and saved")
    lab.execute("mnist.configure(max_queue_delay_microseconds=300)")
    expect(panel).not_to_contain_text("Live, and saved")
    open_tab("Repository")


@pytest.fixture
def doubler(lab, tmp_path):
    """A model that has had no traffic, on a server of its own."""
    lab.execute(f"""
row = wb.mnist.sample(1)[:, 0, :4, 0]
other = wb.serve({str(tmp_path)!r}, http_port=0, grpc_port=0, metrics_port=0)
doubler = other.add("doubler", lambda x: 2 * x, example=row)
doubler.configure(max_queue_delay_microseconds=0)
""")
    yield
    lab.execute("other.stop()")


@pytest.mark.slow
def test_recorded_traffic_and_a_typed_cost(lab, doubler, screenshot):
    panel = lab.run("simulator = doubler.simulator(); simulator")
    panel.get_by_label("Traffic").select_option("recorded")
    expect(panel).to_contain_text("no traffic to replay")
    lab.execute("for _ in range(7): doubler.infer(row)")
    click(panel, "Take the latest")
    expect(panel.locator('[data-timeline="Simulated"]')).to_contain_text("7 requests")

    panel.get_by_label("Traffic").select_option("clients")
    panel.get_by_label("Typed in").check()
    expect(panel.locator(".wb-badge").first).to_contain_text("no device ran this")
    expect(panel.get_by_role("button", name="Measure", exact=True)).to_be_disabled()
    typed = panel.get_by_label("Batch size: milliseconds")
    typed.fill("1: 2,5")
    typed.press("Enter")
    expect(panel).to_contain_text("Cannot read '5'")
    typed.fill("{1: 10, 32: 20}")
    typed.press("Enter")
    expect(panel.locator('[data-stat="Best gain from batching"]')).to_contain_text("16.0")
    assert lab.value("simulator.prediction.compute_ms") >= 10
    panel.get_by_label("Traffic").select_option("even")
    panel.get_by_label("Requests a second").fill("17")  # 3,000, where 1,600 fit
    expect(panel.get_by_text("Overloaded")).to_be_visible()
    screenshot("simulator-typed", panel)

    panel.get_by_label("Step", exact=True).check()
    click(panel, "Send 1")
    click(panel, "Next event")
    expect(panel.locator(".wb-clock")).to_have_text("10 ms")
    screenshot("simulator-step", panel)

    panel.get_by_label("Tune", exact=True).check()
    panel.get_by_label("p99 budget, ms").fill("0")
    click(panel, "Search")
    expect(panel.locator(".wb-note.wb-error")).to_contain_text("The p99 budget")
    panel.get_by_label("p99 budget, ms").fill("1")
    click(panel, "Search")
    click(panel, "Stop")
    expect(panel).to_contain_text(re.compile("no config meets the budget|Stopped before"))
    screenshot("simulator-tune", panel)


@pytest.mark.slow
def test_a_pipeline_is_predicted_step_by_step(lab, doubler, screenshot):
    lab.execute("""
import time, numpy as np
def encode(ids):
    time.sleep(0.005)
    return ids.sum(axis=1)
texts = [{"ids": np.ones((1, n), np.float32)} for n in (4, 12)]
chain = other.add_pipeline("chain", [encode, np.negative], example=texts)
""")
    panel = lab.run("chain.simulator(inputs=texts)")
    steps = panel.get_by_role("table", name="Steps")
    expect(steps).to_contain_text("chain_negative", timeout=120_000)
    expect(panel.get_by_label("Settings of")).to_have_value("chain_encode")
    batch = steps.get_by_role("row").nth(1).get_by_role("cell").nth(3)
    expect(batch).to_have_text(re.compile(r"^1(\.0+)?$"))
    panel.get_by_label("Padding").select_option("longest")
    expect(figure(panel, "Simulated", "padding")).to_have_text(re.compile(r"^[23]\d"))
    for name in ("Apply", "Measure"):
        expect(panel.get_by_role("button", name=name, exact=True)).to_be_disabled()
    screenshot("simulator-padded", panel)

    panel.get_by_label("Padding").select_option("")
    panel.get_by_label("Settings of").select_option("chain_negative")
    panel.get_by_role("slider", name="Instances").fill("1")
    click(panel, "Measure")
    expect(steps).to_contain_text("measured", timeout=60_000)
    screenshot("simulator-pipeline", panel)
    click(panel, "Apply")
    expect(panel).to_contain_text("chain_negative: instances 2")


@pytest.mark.slow
def test_a_streaming_model_is_predicted_both_ways(lab, doubler, tmp_path, screenshot):
    streamer(tmp_path / "talk", batch_ms=3, request_ms=0, continuous=True, places=4)
    panel = lab.run("other.load('talk').simulator(inputs=[[2.0], [2.0], [2.0], [20.0]])")
    rate = figure(panel, "Simulated", "responses_per_second")
    expect(rate).to_contain_text(re.compile(r"\d"))
    continuous = number(rate)
    screenshot("simulator-stream", panel)
    panel.get_by_label("Static batching").check()
    expect(panel).to_contain_text("does not pad or batch like this")
    assert number(rate) < continuous


def test_the_stepper_plays_the_same_streams_both_ways(lab, mnist, screenshot):
    settings = "max_batch_size=2, preferred_batch_size=[], max_queue_delay_microseconds=500"
    toy = f"cost={{1: 2, 2: 2}}, {settings}, instance_count=1, batching='static'"
    panel = lab.run(f"mnist.stepper_panel({toy})")
    for name in ["Send long (6)", "Send short (2)", "Send short (2)", *["Next event"] * 3]:
        click(panel, name)
    expect(panel.locator(".wb-clock")).to_have_text("4 ms")
    expect(requests_in(panel, "Instances")).to_have_text(["1"])
    expect(panel.get_by_role("region", name="Instances")).to_contain_text("idle")
    screenshot("stepper-static", panel)
    panel.get_by_label("Continuous batching").check()
    expect(requests_in(panel, "Instances")).to_have_text(["1", "3"])
    expect(panel.get_by_label("What just happened")).to_contain_text("took a free place")
    screenshot("stepper-continuous", panel)


def test_stepping_one_event_at_a_time(lab, mnist, screenshot):
    settings = "max_batch_size=4, preferred_batch_size=[], max_queue_delay_microseconds=2000"
    panel = lab.run(f"mnist.stepper_panel(cost={GPU}, {settings}, instance_count=1)")
    click(panel, "Send 3")
    expect(requests_in(panel, "Queue")).to_have_text(["1", "2", "3"])
    click(panel, "Next event")
    expect(requests_in(panel, "Instances")).to_have_text(["1", "2", "3"])
    expect(panel.locator(".wb-clock")).to_have_text("2 ms")
    expect(panel.get_by_label("What just happened")).to_contain_text("waited out the delay")
    for name in ("Send 3", "Send 3", "Wait 1 ms"):
        click(panel, name)
    expect(requests_in(panel, "Line").first).to_have_text("4")
    expect(panel.locator(".wb-clock")).to_have_text("3 ms")
    screenshot("stepper", panel)

    click(panel, "Back")
    expect(panel.locator(".wb-clock")).to_have_text("2 ms")
    for name in ("Next event", "Next event"):
        click(panel, name)
    expect(requests_in(panel, "Answered").first).to_have_text("1")
    screenshot("stepper-later", panel)
    panel.get_by_label("Instances", exact=True).and_(panel.get_by_role("slider")).fill("1")
    expect(panel.locator(".wb-instance")).to_have_count(2)
    expect(panel.locator(".wb-request")).to_have_count(0)


@pytest.mark.slow
def test_the_tuner_draws_its_frontier_and_applies_the_winner(lab, mnist, screenshot):
    # Two clients cannot fill a preferred size, so nearly any other config beats this delay.
    lab.execute("mnist.configure(max_queue_delay_microseconds=100_000)")
    panel = lab.run("mnist.tune(p99_ms=80, concurrency=2)")
    expect(panel.get_by_role("progressbar")).to_be_visible()
    expect(panel.locator(".wb-offer .wb-error")).to_contain_text(["100000"])
    plot = panel.locator(".js-plotly-plot").element_handle()
    lab.page.wait_for_function("plot => plot.data.at(-1).name === 'measured'", arg=plot)
    simulated, frontier, measured = plot.evaluate("plot => plot.data.map(({x}) => x.length)")
    assert simulated > frontier > 0
    assert simulated > measured > 1
    expect(panel).to_contain_text("budget 80 ms")
    screenshot("tuner", panel)
    click(panel, "Apply the winner")
    expect(panel.locator(".wb-offer")).to_contain_text("Applied")
    assert "100000" not in mnist.read_text()
    lab.execute("mnist.configure(max_queue_delay_microseconds=70_000)")
    click(panel, "Apply the winner")
    expect(panel.locator(".wb-note.wb-error")).to_contain_text("Search again")


def test_the_tuners_chart_shows_where_only_the_middle_meets_the_budget(lab, screenshot):
    panel = lab.run("""
from dataclasses import replace
from workbench._lab.simulation import ranges, simulator as _simulator
from workbench._lab.tuning import tuner as tuning
unsure = replace(
    _simulator.Simulator.ideal(wb.CostCurve({1: 10})), uncertainty=ranges.Uncertainty(compute=0.1)
)
editor = tuning.ConfigEditor(None, None, None)
tuning.Tuner(lambda *_: unsure, tuning.Traffic(1), 11, editor)
""")
    expect(panel).to_contain_text("because the high end of that range is over it")
    expect(panel).to_contain_text("its range reaches over the budget")
    plot = panel.locator(".js-plotly-plot").element_handle()
    lab.page.wait_for_function("p => p.data[0].marker.symbol[0] === 'circle-open'", arg=plot)
    assert re.fullmatch(r" \(8.* to 1[12].*\)", plot.evaluate("p => p.data[0].customdata[0]"))
    screenshot("tuner-unsure", panel)


def test_a_cost_curve_is_drawn(lab, screenshot):
    panel = lab.run(f"wb.CostCurve({GPU})")
    expect(panel.locator(".js-plotly-plot")).to_be_visible()
    expect(panel.locator('[data-stat="Best gain from batching"]')).to_contain_text("25.6")
    screenshot("cost", panel)


@pytest.mark.parametrize("text", ["1: 2, 32: 3.5", " {32:3.5,1:2.0,} ", "1: 2 ms; 32: 3.5MS"])
def test_a_cost_curve_as_people_type_it(text):
    assert parse_cost(text, 1).ms == {1: 2, 32: 3.5}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("1: 2, 1: 3", "twice"), ("1 2", "a colon"), ("0: 2", "a batch size"), ("", "a cost curve")],
)
def test_a_cost_curve_that_cannot_be_read(text, cause):
    with pytest.raises(WorkbenchError, match=cause):
        parse_cost(text, 1)
