import json
import shutil

import pytest
from playwright.sync_api import expect

from tests.debug.replay.broken import HELPER, SHARES
from tests.models.python_backend.models import write
from tests.notebook.browser.lab import LAPTOP

ASK = """
import contextlib, numpy as np
for x in {}:
    with contextlib.suppress(wb.WorkbenchError):
        shares.infer(x)
"""


@pytest.fixture
def helper(lab):
    """The path of a module that the served model `shares` imports."""
    repository = lab.folder / lab.value("str(server.repository)")
    file = write(repository, "shares", SHARES, helper=HELPER)
    lab.execute("shares = server.load('shares')")
    yield file.with_name("helper.py")
    lab.execute("server.unload('shares')")
    shutil.rmtree(file.parents[1])


def test_from_a_failure_to_its_mend(lab, helper, screenshot):
    output = lab.run("shares.logs()")
    panel = output.locator(".wb-log")
    expect(panel).to_contain_text("No request has reached the model yet")
    lab.execute(ASK.format("[2], [7], np.ones(1), [0], [0]"))
    failure = panel.locator("details").first
    expect(failure).to_contain_text("2 times")
    expect(failure.locator(".wb-log-source").last).to_contain_text("return total // people")
    expect(panel.locator("details").last).to_contain_text("FP64")
    expect(panel.get_by_role("log")).to_contain_text("sharing among 2")

    failure.get_by_role("button", name="Save").click()
    expect(panel.locator(".wb-messages").first).to_contain_text("curl")
    assert json.loads((lab.folder / "input.json").read_text())["inputs"][0]["data"] == [0]
    screenshot("log", panel)

    helper.write_text("raise ValueError('<img src=x>')")
    expect(panel.locator("section.wb-log-failure")).to_contain_text(
        "raise ValueError('<img src=x>')"
    )
    screenshot("log-load", panel)
    helper.write_text(HELPER.replace("// people", "// max(people, 1)"))
    expect(panel.get_by_role("log")).to_contain_text("was reloaded")
    failure.get_by_role("button", name="Send again").click()
    expect(panel.locator(".wb-messages").first).to_contain_text("Y INT32 [1] = 84")

    panel.get_by_role("button", name="Pause").click()
    expect(panel.get_by_role("button", name="Resume")).to_be_visible()
    lab.execute(ASK.format("[[42]]") + "import time; time.sleep(0.7)")
    expect(panel.get_by_role("log")).not_to_contain_text("among 42")
    panel.get_by_role("button", name="Resume").click()
    expect(panel.get_by_role("log")).to_contain_text("among 42")


def test_a_failure_leads_to_the_debug_tab_and_the_doctor_mends(lab, helper, open_tab, screenshot):
    panel = open_tab("Request", "shares")
    panel.get_by_role("radio", name="Values").check()
    panel.get_by_label("Values for X").fill("0")
    panel.get_by_role("button", name="Send", exact=True).click()
    panel.get_by_role("button", name="Debug →").click()
    expect(panel.locator(".wb-log-source").last).to_contain_text("return total // people")
    expect(panel).to_contain_text("server['shares'].debug(")
    expect(panel.get_by_label("Doctor")).to_contain_text("Nothing is wrong")

    config = helper.parents[1] / "config.pbtxt"
    sound = config.read_text()
    config.write_text(sound.replace("backend", "backned"))
    expect(panel.get_by_label("Doctor")).to_contain_text("shares/config.pbtxt:")
    screenshot("debug")
    panel.get_by_role("button", name="Fix:").click()
    expect(panel.get_by_label("Doctor")).to_contain_text("Nothing is wrong")
    assert config.read_text() == sound


def test_a_failed_load_in_repository_leads_to_the_debug_tab(lab, helper, open_tab):
    lab.execute("server.unload('shares')")
    helper.write_text("raise ValueError('broken')")
    panel = open_tab("Repository")
    card = panel.get_by_role("region", name="shares")
    card.get_by_role("button", name="Load").click()
    card.get_by_role("button", name="Debug →").click()
    expect(panel.get_by_label("Traceback")).to_contain_text("raise ValueError('broken')")


def test_an_ensemble_leads_to_the_step_that_failed(lab, helper, open_tab):
    lab.execute("sharing = server.add_pipeline('sharing', ['shares'])")
    try:
        lab.execute(ASK.format("[[0]]").replace("shares.", "sharing."))
        panel = open_tab("Debug", "sharing")
        panel.get_by_role("button", name="shares →").click()
        expect(panel).to_have_attribute("data-model", "shares")
        expect(panel.locator(".wb-log-source").last).to_contain_text("return total // people")
    finally:
        lab.execute("server.unload('sharing')")
        shutil.rmtree(helper.parents[2] / "sharing")


def test_the_tabs_stay_where_they_are_on_a_small_screen(lab, open_tab):
    lab.page.set_viewport_size({"width": 1280, "height": 720})
    places = set()
    for model in ("mnist", "digit_preprocess", "add_sub"):
        open_tab("Config", model)
        tab = lab.page.get_by_role("tab", name="Debug", exact=True).and_(
            lab.page.locator(".wb-tab")
        )
        places.add(tab.evaluate("tab => `${tab.offsetLeft} ${tab.offsetTop}`"))
    chooser = lab.page.locator(".wb-choice select").bounding_box()
    lab.page.set_viewport_size(LAPTOP)
    assert len(places) == 1
    assert chooser["width"] > 125  # room for a name such as digit_pipeline
