"""The kernel's CPU time for open panels, as a share of one core, in real JupyterLab.

    python benchmarks/panel_cpu.py

Each tab is measured on an idle server whose model has had traffic. The first row has no panel.
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import psutil

from tests.notebook.browser.lab import START_SERVER, open_lab

SECONDS, SETTLING_SECONDS = 4, 1.5


def report(label, lab, kernel):
    lab.page.wait_for_timeout(1000 * SETTLING_SECONDS)
    before, started = sum(kernel.cpu_times()[:2]), time.monotonic()
    lab.page.wait_for_timeout(1000 * SECONDS)
    share = (sum(kernel.cpu_times()[:2]) - before) / (time.monotonic() - started)
    print(f"{label:<16}{share:6.1%}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder, open_lab(folder) as lab:
        lab.execute(START_SERVER + "server['mnist'].start_load(4, seconds=2).result()")
        kernel = psutil.Process(lab.value("__import__('os').getpid()"))
        report("No panel", lab, kernel)
        app = lab.run("server.app()")
        app.get_by_role("tab").first.wait_for()
        for tab in app.get_by_role("tab").all():
            tab.click()
            # The Simulate and Debug tabs examine the model once, when they are first opened.
            lab.page.wait_for_timeout(1000)
            busy = app.locator('.wb-empty .wb-progress:visible, [aria-busy="true"]')
            busy.first.wait_for(state="hidden")
            report(tab.inner_text(), lab, kernel)
        app.evaluate("element => element.style.display = `none`")
        report("Out of sight", lab, kernel)


if __name__ == "__main__":
    main()
