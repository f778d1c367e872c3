"""How GPUs and builds look on the page. The readings and the build are made up."""

from playwright.sync_api import expect

READINGS = """
from workbench._base import gpus
real_readings = gpus.readings
gpus.readings = lambda: [
    gpus.Reading(0, "a", "Made-up <b>GPU", 0.62, 3 << 30, 24 << 30, None, None, None),
    gpus.Reading(1, "b", "Partitioned GPU", None, 1 << 30, 10 << 30, None, None, None),
]
"""
BUILD = """
import time
from workbench._base import progress
folder = server.repository / "mnist"
with progress.reported(folder, "Building the FP16 TensorRT engine") as step:
    step.fraction = 0.4
    built = folder / ".built"
    progress.wait_showing(folder, lambda seconds: time.sleep(seconds) or built.exists())
built.unlink()
"""


def test_the_dashboard_has_a_row_for_each_gpu(lab, open_tab, mnist, screenshot):
    lab.execute(READINGS)
    try:
        gpus = open_tab("Batching").get_by_role("group", name="GPUs")
        expect(gpus).to_contain_text("GPU 0 Made-up <b>GPUUse 62%Memory 3.0 of 24.0 GiB")
        expect(gpus).to_contain_text("Use not reported")
        screenshot("gpus")
    finally:
        lab.execute("gpus.readings = real_readings")


def test_a_build_shows_in_the_waiting_cell_and_in_the_app(lab, open_tab, mnist, screenshot):
    open_tab("Batching")
    output = lab.start(BUILD)
    try:
        expect(output).to_contain_text("mnist: Building the FP16 TensorRT engine: 40%.")
        expect(output.locator("progress")).to_have_attribute("value", "0.400")
        expect(lab.page.get_by_role("status", name="Notices")).to_contain_text("engine: 40%")
        screenshot("build", output)
    finally:
        (mnist.parent / ".built").touch()
    lab.wait_for_cell()
    expect(output.locator("progress")).to_have_count(0)
