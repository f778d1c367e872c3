"""How quickly the notebook answers, measured in real JupyterLab in Chromium.

    python benchmarks/notebook.py [--repeats N]

Needs the test extra and Chromium. The app's times are taken inside the page, from the user's
action to the frame that shows its result.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.notebook.browser.lab import CHROMIUM, START_SERVER, open_lab

# Times the next `event` on the page until an element matching `selector` holds `pattern`.
STOPWATCH = """([event, selector, pattern]) => {
  window.stopwatch = new Promise((resolve) => {
    let start = performance.now();
    const observer = new MutationObserver(() => {
      if (!new RegExp(pattern).test(document.querySelector(selector)?.textContent ?? "")) return;
      observer.disconnect();
      requestAnimationFrame(() => resolve(performance.now() - start));
    });
    const begin = () => observer.observe(document.body, {childList: true, subtree: true});
    if (!event) return begin();
    const options = {capture: true, once: true};
    addEventListener(event, ({timeStamp}) => { start = timeStamp; begin(); }, options);
  });
}"""


def timed(lab, action, *, since=None, until):
    lab.page.evaluate(STOPWATCH, [since, *until])
    action()
    return lab.page.evaluate("window.stopwatch")


def load_extension(lab):
    code = "import time; began = time.perf_counter()\n%load_ext workbench"
    return lab.execute(code, "1000 * (time.perf_counter() - began)")


def show_app(lab):
    # The same as a bare %workbench, imports first, but on free ports.
    source = f"import workbench._notebook.panels{START_SERVER}%workbench"
    return timed(lab, lambda: lab.start(source), until=(".wb-app", "Start training"))


def stroke(lab):
    """From the movement that turns a dot into a line, to the prediction."""
    page = lab.page
    page.get_by_role("button", name="Clear").click()
    page.locator(".wb-digit.wb-unknown").wait_for()
    box = page.locator(".wb-pad").bounding_box()
    page.mouse.move(box["x"] + 130, box["y"] + 50)
    page.mouse.down()
    page.wait_for_timeout(200)
    milliseconds = timed(
        lab,
        lambda: page.mouse.move(box["x"] + 125, box["y"] + 210),
        since="pointermove",
        until=(".wb-digit", r"\d"),
    )
    page.mouse.up()
    return milliseconds


def batching_change(lab, step):
    """From a key on the delay slider to the panel saying that the change is live."""
    lab.page.wait_for_timeout(300)
    slider = lab.page.get_by_role("slider", name="Queue delay")
    key = "ArrowLeft" if step % 2 else "ArrowRight"
    return timed(lab, lambda: slider.press(key), since="change", until=(".wb-applied", "^Live"))


def simulator_move(lab, step):
    """From a key on a slider to the frame with the new prediction's figures and timeline."""
    lab.page.wait_for_timeout(300)
    slider = lab.page.get_by_role("slider", name="Concurrent clients")
    key = "ArrowLeft" if step % 2 else "ArrowRight"
    traffic = f"concurrency {16 if step % 2 else 24}"
    return timed(lab, lambda: slider.press(key), since="input", until=(".wb-unmeasured", traffic))


def measure(lab, repeats):
    page = lab.page
    yield "%load_ext workbench", 1000, [load_extension(lab)]
    yield "Run cell to app on screen", 5000, [show_app(lab)]
    page.get_by_role("tab", name="Draw").click()
    yield "Stroke to prediction", 100, [stroke(lab) for _ in range(repeats)]
    page.get_by_role("tab", name="Batching").click()
    yield "Batching change live, idle", 100, [batching_change(lab, n) for n in range(repeats)]
    page.get_by_role("tab", name="Simulate").click()
    page.locator('[data-chart="Cost of a batch"] .js-plotly-plot').wait_for()
    yield "Simulator slider to redraw", 200, [simulator_move(lab, n) for n in range(repeats)]
    page.get_by_role("tab", name="Batching").click()
    page.get_by_role("button", name="Start load").click()
    page.locator('[data-chart="Batch sizes"] .js-plotly-plot').wait_for()
    yield "Batching change live, loaded", 100, [batching_change(lab, n) for n in range(repeats)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=20, help="of each stroke and change")
    repeats = parser.parse_args().repeats
    if CHROMIUM is None:
        parser.error("Chromium is not on the PATH")
    if repeats < 1:
        parser.error("--repeats must be 1 or more")
    print(f"{'Milliseconds':30}{'median':>8}{'worst':>8}{'target':>8}{'runs':>6}")
    with tempfile.TemporaryDirectory() as folder, open_lab(folder) as lab:
        for name, target, times in measure(lab, repeats):
            figures = f"{statistics.median(times):8.0f}{max(times):8.0f}{target:8}{len(times):6}"
            print(f"{name:30}{figures}", flush=True)


if __name__ == "__main__":
    main()
