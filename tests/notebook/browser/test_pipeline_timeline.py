import re

import pytest
from playwright.sync_api import expect

from tests.lab.pipelines import diamond, pipeline, step
from tests.lab.recordings import recorded
from tests.notebook.browser.test_timeline import shown

STEP_LANE = 42


def test_a_recorded_pipeline_has_a_graph_a_lane_for_each_step_and_a_critical_path(lab, screenshot):
    calling = {step("pad"): (0, 2, 9), step("pad/<b>", model="<b>", caller="pad"): (3, 4, 8)}
    (panel, canvas, story), (other, _, other_story) = shown(lab, diamond(), pipeline(calling, 10))
    cards = {name: panel.locator(f'[data-step="{name}"]') for name in ("split", "quick", "slow")}
    expect(cards["slow"]).to_have_text("slowLimitQueue30 msCompute10 msBatch1Busy92%")
    split, quick, slow = (card.bounding_box() for card in cards.values())
    assert split["x"] < quick["x"] == slow["x"]
    assert quick["y"] + quick["height"] < slow["y"]
    expect(panel.locator(".wb-graph path")).to_have_count(4)
    expect(story).to_contain_text("slow 30 ms + 10 ms")
    expect(story).not_to_contain_text("quick")
    screenshot("pipeline-recorded", panel)

    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    for from_bottom, name in enumerate(["join", "slow", "quick", "split"], 1):
        y = box["y"] + box["height"] - from_bottom * STEP_LANE + 8
        for x in range(int(box["width"] / 2), int(box["width"] * 0.8), 40):
            lab.page.mouse.move(box["x"] + x, y)
            canvas.evaluate("() => new Promise((drawn) => requestAnimationFrame(drawn))")
            if f"in {name}:" in story.text_content():
                break
        expect(story).to_contain_text(f"Its batch in {name}: 1 request")
    expect(other.locator(".wb-called")).to_have_count(1)
    expect(other.locator('[data-step="pad/<b>"] strong')).to_have_text("<b>")
    expect(other_story).to_contain_text("pad/<b> 1 ms + 4 ms")


def test_a_batch_is_told_by_its_own_settings_and_shapes_by_what_the_model_takes(lab):
    changed = recorded(arrivals_us=[0, 10], delay_us=1000, max_batch_size=2)
    changed._periods += recorded(arrivals_us=[0], max_batch_size=32)._periods
    split = recorded(arrivals_us=[0, 10], delay_us=1000, widths=(3, 5), backend="onnxruntime")
    (_, _, story), (_, canvas, shapes) = shown(lab, changed, split)
    expect(story).to_contain_text("It reached max_batch_size, 2")
    canvas.press("Home")
    expect(shapes).to_contain_text("pads each batch to its longest")
    expect(shapes).not_to_contain_text("allow_ragged_batch")


@pytest.mark.slow
def test_the_app_draws_a_pipeline_under_live_load(lab, open_tab, screenshot):
    tab = open_tab("Timeline", "digit_pipeline")
    steps = tab.get_by_role("list", name="Steps of the pipeline").get_by_role("listitem")
    expect(steps.locator("strong")).to_have_text(["digit_preprocess", "mnist", "digit_label"])
    tab.get_by_role("button", name="Start load").click()
    try:
        figures = re.compile(r"Queue[\d.]+ .?sCompute[\d.]+ .?sBatch[\d.]+Busy\d+%")
        expect(steps).to_have_text([figures] * 3)
        expect(tab.locator('[data-kind="limiting_step"]')).to_contain_text("limits the pipeline")
        expect(tab.locator(".wb-limit")).to_have_count(1)
        screenshot("pipeline-live")
        tab.get_by_role("button", name="Show all the requests").click()
        screenshot("pipeline-all")
    finally:
        tab.get_by_role("button", name="Stop load").click()
