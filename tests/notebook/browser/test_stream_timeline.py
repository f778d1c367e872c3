import re

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.lab.test_stream_explanation import recorded
from tests.notebook.browser.test_timeline import shown

LANE, PLACE = 42 + 4, 16  # pixels, from the bottom of the canvas
# The share of one row of pixels that is the colour of the queue, and so is hatched.
HATCHED = """(canvas, fromBottom) => {
  const y = canvas.height - fromBottom * devicePixelRatio;
  const { data } = canvas.getContext("2d").getImageData(0, y, canvas.width, 1);
  const isOrange = (_, at) => at % 4 === 0 && data[at] > 200 && data[at + 2] < 100;
  return data.filter(isOrange).length / canvas.width;
}"""


def test_static_batches_show_idle_places_and_continuous_ones_fill_them(lab, screenshot):
    lengths = [10, 2] * 4
    static, continuous = (recorded(lengths, 2, continuous=each) for each in (False, True))
    simulated = wb.CostCurve({1: 10, 8: 14}).simulate(
        12,
        output_lengths=[4, 4, 4, 60],
        batching="continuous",
        instance_count=2,
        max_batch_size=4,
        requests=200,
    )
    (panel, canvas, story), (_, grid, iterations), (other, _, predicted) = shown(
        lab, static, continuous, simulated.recording
    )
    expect(story).to_contain_text("8 requests48 responses in 4 batches")
    expect(story).to_contain_text("60% at work30% idle while a request waited (hatched)10% idle")
    expect(iterations).to_contain_text("48 responses in 24 iterations")
    expect(iterations).to_contain_text("100% at work0% idle while")
    expect(predicted).to_contain_text(re.compile("Simulated.*iterations"))
    second_place = LANE + PLACE // 2
    assert canvas.evaluate(HATCHED, second_place) > 0.03  # the stripes are thin, and blurred
    assert canvas.evaluate(HATCHED, second_place + PLACE) == 0
    assert grid.evaluate(HATCHED, second_place) == 0
    screenshot("streams-static", panel)
    screenshot("streams-simulated", other)

    grid.press("Home")
    expect(iterations).to_contain_text("Iteration 1 of 242 of 2 places at work")
    expect(iterations).to_contain_text("2 joined as it began, and 0 left")
    grid.press("ArrowRight")
    expect(iterations).to_contain_text("0 joined as it began, and 1 left")
    expect(iterations).to_contain_text("6 requests waited")

    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    canvas.hover(position={"x": 0.45 * box["width"], "y": box["height"] - second_place - PLACE})
    expect(story).to_contain_text(
        "Request 310 responses. It waited 100 ms for a place. "
        "Its first came after 110 ms and its last after 200 ms."
    )


STREAMING_PIPELINE = """
import tempfile, time
def ticker(x):
    for _ in range(5):
        time.sleep(0.01)
        yield {"y": 1}
streaming = wb.serve(tempfile.mkdtemp(dir="."), http_port=0, grpc_port=0, metrics_port=0)
steps = [streaming.add("ticker", ticker, example=[1])]
for model in (*steps, streaming.add_pipeline("ticking", steps)):
    list(model.stream([1]))
    time.sleep(0.1)
    display(model.trace().timeline())
streaming.stop()
"""


@pytest.mark.slow
def test_measured_streams_are_drawn_alone_and_in_a_pipeline(lab, screenshot):
    panels = lab.run(STREAMING_PIPELINE).locator(".wb-timeline")
    expect(panels.locator('[data-detail="bars"]')).to_have_count(2)
    expect(panels.first.locator(".wb-story")).to_contain_text("The places' time")
    expect(panels.last.locator(".wb-story")).to_contain_text("Critical path")
    screenshot("streams-pipeline", panels.last)
