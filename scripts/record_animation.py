"""Record the README's animation from real JupyterLab in Chromium.

    .venv/bin/python scripts/record_animation.py FOLDER_OF_THE_FOUR_MNIST_FILES

It trains, exports, draws a digit and changes the batching under load, all with the mouse. Each
frame is a screenshot with a caption and a pointer added. Waits are shortened. The app as it
ends is saved beside the animation, as app.png.

Needs the test extra and Chromium. Run it on an idle machine, since the charts show real load.
"""

import argparse
import io
import shutil
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from PIL import Image, ImageDraw, ImageFont
from playwright.sync_api import expect

from tests.notebook.browser.lab import CHROMIUM, START_SERVER, open_lab

OUTPUT = Path(__file__).parents[1] / "docs/images/journey.gif"
MAX_BYTES = 2_000_000
WINDOW = {"width": 1100, "height": 790}
CAPTION_HEIGHT = 44
THREE = [
    *[(0.32, 0.26), (0.44, 0.19), (0.58, 0.19), (0.67, 0.28), (0.62, 0.41), (0.47, 0.48)],
    *[(0.63, 0.53), (0.70, 0.65), (0.62, 0.78), (0.46, 0.82), (0.31, 0.75)],
]


class Recorder:
    """Works the page's mouse and collects frames, each with the milliseconds that it is shown."""

    def __init__(self, page):
        self.page = page
        self.caption = ""
        self.pointer = None
        self.frames = []

    def capture(self, ms):
        screenshot = Image.open(io.BytesIO(self.page.screenshot()))
        frame = Image.new("RGB", (screenshot.width, screenshot.height + CAPTION_HEIGHT), "#16324f")
        frame.paste(screenshot, (0, CAPTION_HEIGHT))
        draw = ImageDraw.Draw(frame)
        font = ImageFont.load_default(24)
        draw.text((16, CAPTION_HEIGHT / 2), self.caption, "white", font, anchor="lm")
        if self.pointer:
            x, y = self.pointer[0], self.pointer[1] + CAPTION_HEIGHT
            draw.polygon([(x, y), (x, y + 22), (x + 6, y + 16), (x + 15, y + 16)], "black", "white")
        self.frames.append((frame, ms))

    def watch(self, seconds):
        """Capture up to two frames a second, to be played five times as fast."""
        end = time.monotonic() + seconds
        while (now := time.monotonic()) < end:
            self.capture(100)
            time.sleep(max(0, now + 0.5 - time.monotonic()))

    def point_at(self, element, x=0.5, y=0.5):
        """`x` and `y` run from 0 to 1 across the element."""
        box = element.bounding_box()
        self.pointer = (box["x"] + x * box["width"], box["y"] + y * box["height"])
        self.page.mouse.move(*self.pointer)

    def click(self, element, x=0.5):
        expect(element).to_be_enabled()
        self.point_at(element, x)
        self.capture(600)
        self.page.mouse.click(*self.pointer)

    def save(self, path):
        """All frames share one palette, so that the file holds only what changes between them."""
        images, durations = zip(*self.frames, strict=True)
        samples = images[::8]
        sheet = Image.new("RGB", (images[0].width, images[0].height * len(samples)))
        for index, image in enumerate(samples):
            sheet.paste(image, (0, index * image.height))
        # Median cut gets the large flat areas right, and maximum coverage keeps the rare colours.
        common = sheet.quantize(127, Image.Quantize.MEDIANCUT)
        rare = sheet.quantize(128, Image.Quantize.MAXCOVERAGE)
        palette = Image.new("P", (1, 1))
        palette.putpalette(common.getpalette() + rare.getpalette())
        first, *rest = (each.quantize(palette=palette, dither=Image.Dither.NONE) for each in images)
        first.save(path, save_all=True, append_images=rest, duration=durations, loop=0)


def train(recorder, app):
    recorder.caption = "1. Train a digit reader"
    recorder.click(app.get_by_role("button", name="Start training"))
    expect(app.locator('[data-chart="Loss"] .js-line').first).to_be_attached()
    while not app.get_by_role("table", name="Confusion matrix").is_visible():
        recorder.watch(1)
    recorder.capture(1200)


def export(recorder, app):
    recorder.caption = "2. Export it as the next version of the served model"
    recorder.click(app.get_by_role("button", name="Export as SavedModel"))
    expect(app.get_by_role("button", name="Draw a digit")).to_be_visible()
    recorder.capture(1400)
    recorder.click(app.get_by_role("button", name="Draw a digit"))


def draw_a_digit(recorder, app):
    recorder.caption = "3. Draw a digit, and the server reads it"
    pad = app.locator(".wb-pad")
    expect(pad).to_be_visible()
    recorder.point_at(pad, *THREE[0])
    recorder.page.mouse.down()
    for (x0, y0), (x1, y1) in pairwise(THREE):
        for point in [((x0 + x1) / 2, (y0 + y1) / 2), (x1, y1)]:
            recorder.point_at(pad, *point)
            recorder.capture(80)
    recorder.page.mouse.up()
    expect(app.locator(".wb-digit")).to_have_text("3")
    recorder.page.wait_for_timeout(500)
    recorder.capture(1800)


def change_batching(recorder, app):
    recorder.caption = "4. Put it under load"
    recorder.click(app.get_by_role("tab", name="Batching"))
    panel = app.get_by_role("tabpanel")
    panel.get_by_label("Concurrent clients").fill("1")  # the slider's second stop: two clients
    recorder.click(panel.get_by_role("button", name="Start load"))
    expect(panel.locator('[data-chart="Latency"]')).to_contain_text("at the client")
    recorder.watch(7)
    recorder.caption = "5. Change the batching live: a long queue delay holds two clients back"
    recorder.click(panel.get_by_label("Queue delay"), x=0.67)
    recorder.watch(7)
    recorder.caption = "6. Prefer batches of two, and they no longer wait"
    sizes = panel.get_by_role("group", name="Preferred sizes")
    recorder.click(sizes.get_by_role("button", name="2", exact=True))
    recorder.watch(7)
    recorder.capture(2000)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mnist", type=Path, help="a folder with the four MNIST files")
    parser.add_argument("--output", type=Path, default=OUTPUT, help="the GIF file to write")
    args = parser.parse_args()
    if CHROMIUM is None:
        parser.error("Chromium is not on the PATH")
    with (
        tempfile.TemporaryDirectory(prefix="workbench-animation-") as folder,
        open_lab(folder, environment={"WORKBENCH_MNIST_DIR": "mnist"}) as lab,
    ):
        shutil.copytree(args.mnist, lab.folder / "mnist")  # the Train tab shows the folder's path
        lab.page.set_viewport_size(WINDOW)
        lab.command("application:toggle-left-area")
        lab.command("statusbar:toggle")
        lab.execute(f"{START_SERVER}server.load('mnist')")
        lab.page.locator(".jp-Cell .cm-content").fill("%load_ext workbench\n%workbench")
        app = lab.start_cell(0).locator(".wb-app")
        app.get_by_role("tab", name="Train").click()
        recorder = Recorder(lab.page)
        for scene in (train, export, draw_a_digit, change_batching):
            scene(recorder, app)
        app.screenshot(path=args.output.with_name("app.png"))
    recorder.save(args.output)
    size = args.output.stat().st_size
    print(f"Wrote {len(recorder.frames)} frames, {size:,} bytes, to {args.output}")
    if size > MAX_BYTES:
        sys.exit(f"That is over the README's limit of {MAX_BYTES:,} bytes.")


if __name__ == "__main__":
    main()
