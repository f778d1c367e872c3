import json
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.lab.recordings import recorded
from tests.lab.test_files import a_run
from workbench._lab.traffic import Traffic

# Each reason, with one instance that takes 2 ms and 50 µs a row, and what its batch must say.
STORIES = {
    "delay": (
        {"arrivals_us": [0, 300, 1400], "delay_us": 1000},
        ["2 requests", "Delay ran out", "came 400 µs after it left", "delay over 1.4 ms would"],
    ),
    "lone": (
        {"clients": 1, "requests": 2, "delay_us": 1000},
        ["Delay ran out", "unless its client was waiting for this batch's answer"],
    ),
    "full": (
        {"arrivals_us": [0, 10, 20, 30], "delay_us": 1000, "max_batch_size": 3},
        ["reached max_batch_size, 3", "came 10 µs after it left. A larger max_batch_size"],
    ),
    "preferred": (
        {"arrivals_us": [0, 10, 5000], "delay_us": 1000, "preferred": (2,)},
        ["2 is a preferred size", "A larger preferred_batch_size, with a delay over 5 ms"],
    ),
    "shapes": (
        {"arrivals_us": [0, 10], "delay_us": 1000, "widths": (3, 5)},
        ["Shapes differed", "input 'tokens' was [5], not [3]"],
    ),
    "off": ({"arrivals_us": [0, 70], "enabled": False}, ["No batching", "No other request was"]),
    "no delay": (
        {"arrivals_us": [0, 100, 200, 300], "max_batch_size": 2},
        ["No delay", "delay over 100 µs would have caught it"],
    ),
}


def shown(lab, *recordings):
    """For each recording, its panel, canvas and story, after a trip through a file."""
    for number, recording in enumerate(recordings):
        recording.save(lab.folder / f"shown-{number}")
    source = f"for n in range({len(recordings)}): display(wb.read(f'shown-{{n}}').timeline())"
    panels = lab.run(source).locator(".wb-timeline")
    expect(panels.locator('[data-detail="bars"]')).to_have_count(len(recordings))
    return [(p, p.get_by_role("application"), p.locator(".wb-story")) for p in panels.all()]


def view_of(canvas):
    canvas.evaluate("() => new Promise((drawn) => requestAnimationFrame(drawn))")
    return tuple(float(canvas.get_attribute(f"data-{key}")) for key in ("from", "span"))


def test_each_batch_says_why_it_left_and_what_would_have_made_it_larger(lab):
    panels = shown(lab, *(recorded(**traffic) for traffic, _ in STORIES.values()))
    for (_, canvas, story), (_, sentences) in zip(panels, STORIES.values(), strict=True):
        canvas.press("Home")
        expect(story).to_contain_text("Batch 1 of")
        told = story.inner_text()
        assert [sentence for sentence in sentences if sentence not in told] == []
    canvas.press("ArrowRight")
    expect(story).to_contain_text("A larger max_batch_size: 1 more request was already waiting")
    canvas.press("ArrowRight")
    expect(story).to_contain_text("Instance came free")


def test_ten_thousand_requests_zoom_pan_and_answer_the_pointer(lab):
    recording = recorded(clients=24, requests=10_000, delay_us=500, model="<i>m</i>")
    [(panel, canvas, story)] = shown(lab, recording)
    expect(panel.locator('[data-kind="saturated"]')).to_contain_text("concurrency over throughput")
    expect(panel).to_contain_text("requests to <i>m</i>")
    canvas.press("Escape")
    expect(story).to_contain_text("10,000 requests")

    box, mouse = canvas.bounding_box(), lab.page.mouse
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] - 30
    mouse.move(x, y)
    expect(story).to_contain_text("It reached max_batch_size, 8")
    start, span = view_of(canvas)
    mouse.down()
    mouse.move(x - 200, y, steps=4)
    mouse.up()
    moved = view_of(canvas)[0] - start
    assert moved == pytest.approx(span * 200 / (box["width"] - 88), rel=0.02)
    canvas.press("+")
    assert view_of(canvas)[1] == pytest.approx(span / 2)

    panel.get_by_role("button", name="Show all the requests").click()
    expect(canvas).to_have_attribute("data-detail", "totals")
    panel.get_by_role("button", name="Zoom to single batches").click()
    expect(canvas).to_have_attribute("data-detail", "bars")
    panel.get_by_role("button", name="Export for Perfetto").click()
    saved = Path(panel.locator(".wb-good").inner_text().removeprefix("Saved as "))
    assert saved.parent.samefile(lab.folder)
    assert sum(e["name"] == "queue" for e in json.loads(saved.read_text())["traceEvents"]) == 10_000


@pytest.fixture
def quiet(lab):
    """A model that has had no request, as `quiet` in the kernel."""
    lab.execute(
        "import numpy as np, time\n"
        "nap = lambda x: time.sleep(0.002) or {'y': x}\n"
        "quiet = server.add('quiet', nap, example={'x': np.zeros((1, 2), 'f4')})"
    )
    yield
    lab.execute("server.unload('quiet')")


def test_the_tab_starts_a_load_follows_it_and_pauses(lab, open_tab, quiet, screenshot):
    panel = open_tab("Timeline", "quiet")
    expect(panel).to_contain_text("No requests to quiet yet")
    panel.get_by_role("button", name="Start load").click()
    lab.page.mouse.move(0, 0)
    canvas, badge = panel.get_by_role("application"), panel.locator(".wb-badge")
    expect(badge).to_have_text("Live")
    first = canvas.get_attribute("data-from")
    expect(canvas).not_to_have_attribute("data-from", first)
    screenshot("timeline")

    canvas.press("ArrowLeft")
    expect(badge).to_have_text("Paused")
    held = view_of(canvas)
    lab.page.wait_for_timeout(1200)
    assert view_of(canvas) == held
    expect(panel.locator(".wb-story")).to_contain_text("Why it left")
    panel.get_by_role("button", name="Stop load").click()
    panel.get_by_role("button", name="Follow").click()
    expect(badge).to_have_text("Idle")
    newer = f"canvas => canvas.dataset.from > {held[0]}"
    lab.page.wait_for_function(newer, arg=canvas.element_handle())


def test_a_slow_last_reply_leaves_the_last_batch_in_view(lab):
    recording = recorded(clients=4, requests=40)
    recording._requests.replied[-1] += 10**9
    recording.save(lab.folder / "slow-reply")
    canvas = lab.run(
        "live = wb.read('slow-reply').timeline()\n"
        "live._describe = lambda: {'model': {'name': 'demo', 'state': 'READY'}, 'paused': False}\n"
        "live"
    ).get_by_role("application")
    expect(canvas).to_have_attribute("data-detail", "bars")
    start, span = view_of(canvas)
    assert start < (recording._batches.ended[-1] - recording._origin) / 1000 < start + span


def test_marked_runs_are_marked_in_the_charts_and_the_table(lab, screenshot):
    sound = replace(a_run("before"), marks=(), notices=())
    sound.latency_ms["p99"] = 3
    crowd = replace(sound.settings, traffic=Traffic._of(concurrency=16))
    marked = replace(sound, settings=crowd, requests=5, marks=("shared",), notices=("<b>Why.",))
    wb.compare(sound, marked).save(lab.folder / "marked")
    panel = lab.run("wb.read('marked').plot()")
    expect(panel.locator("tbody .wb-badge")).to_have_text(["shared"])
    expect(panel).to_contain_text("before, concurrency 16: <b>Why.")
    chart = panel.locator('[data-chart="Latency against throughput"]')
    expect(chart).to_contain_text("✕ = shared")
    expect(chart.locator(".scatterlayer .point")).to_have_count(2)
    plot = chart.locator(".js-plotly-plot")
    assert plot.evaluate("plot => plot.data[0].marker.symbol") == ["circle", "x"]
    expect(panel.locator('[data-chart="Latency distribution"]')).to_contain_text("dashed = shared")
    expect(panel).to_contain_text("2 requests failed in before.")
    expect(panel.locator("td.wb-failed")).to_have_text(["1", "1"])
    expect(panel.locator("td.wb-name")).to_contain_text("demo v3")
    screenshot("marked-runs", panel)


def test_runs_are_overlaid_renamed_saved_and_opened(lab, open_tab, quiet, screenshot):
    panel = open_tab("Runs", "quiet")
    expect(panel).to_contain_text("No runs yet")
    lab.execute("quiet.benchmark([1, 4], seconds=0.1, warmup=0, name='<b>first').result()")
    chart = panel.locator('[data-chart="Latency against throughput"]')
    expect(chart.locator(".scatterlayer .point")).to_have_count(2)
    panel.get_by_role("button", name="Save").click()
    expect(panel).to_contain_text("Saved as")

    name = panel.get_by_label("Name of <b>first")
    name.fill("before")
    name.press("Enter")
    expect(panel.get_by_label("Name of before")).to_be_visible()
    panel.get_by_role("button", name="Open").click()
    expect(panel).to_contain_text("are here already")
    lab.execute("quiet.benchmark([1, 4], seconds=0.1, warmup=0, name='<b>first').result()")
    expect(chart.locator(".scatterlayer .point")).to_have_count(4)
    expect(panel.locator('[data-chart="Latency distribution"] .js-line')).to_have_count(2)
    expect(chart.locator(".wb-legend span")).to_have_text(["before", "<b>first"])
    screenshot("runs")

    panel.get_by_role("button", name="Remove before").click()
    panel.get_by_label("Name", exact=True).fill("measured")
    panel.get_by_role("button", name="Measure").click()
    bar = panel.get_by_role("progressbar").element_handle()
    lab.page.wait_for_function("bar => bar.ariaValueNow > 8", arg=bar)
    panel.get_by_role("button", name="Stop").click()
    expect(panel.get_by_label("Name of measured")).to_be_visible()
    assert lab.value("sorted({run.name for run in quiet.runs})") == ["<b>first", "measured"]
