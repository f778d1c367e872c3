"""The CPU time that open panels take in the kernel and in the browser, as shares of one core.

    python benchmarks/panel_cpu.py

Each tab is measured on an idle server whose model has had traffic. The first row has no panel.
Under load the server's own work would hide the panels', so the last rows count only the kernel's
threads that refresh panels and send their messages. The browser is headless Chromium showing real
JupyterLab, and with no GPU it draws on the CPU.
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import psutil

from tests.notebook.browser.lab import START_SERVER, open_lab

SECONDS, SETTLING_SECONDS = 3, 1

PANEL_SECONDS = """sum(
    time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    for thread in threading.enumerate() if thread.name in ("workbench-panel", "IOPub"))"""


def browser_seconds():
    children = psutil.Process().children(recursive=True)
    return sum(sum(each.cpu_times()[:2]) for each in children if "chrom" in each.name())


def report(label, lab, kernel_seconds):
    lab.page.wait_for_timeout(1000 * SETTLING_SECONDS)
    before, started = np.array([kernel_seconds(), browser_seconds()]), time.monotonic()
    lab.page.wait_for_timeout(1000 * SECONDS)
    browser, seconds = browser_seconds(), time.monotonic() - started
    shares = ([kernel_seconds(), browser] - before) / seconds
    print(f"{label:<24}{shares[0]:8.1%}{shares[1]:8.1%}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder, open_lab(folder) as lab:
        lab.execute(START_SERVER + "server['mnist'].start_load(4, seconds=2).result()")
        process = psutil.Process(lab.execute("import os, threading, time", "os.getpid()"))

        def kernel():
            return sum(process.cpu_times()[:2])

        print(f"{'':24}{'kernel':>8}{'browser':>8}")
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
        app.evaluate("element => element.style.display = ``")
        lab.execute("load = server['mnist'].start_load(8)")
        for name in ("Batching", "Timeline", "Debug"):
            app.get_by_role("tab", name=name).first.click()
            lab.page.wait_for_timeout(2000)
            report(f"{name}, under load", lab, lambda: lab.value(PANEL_SECONDS))


if __name__ == "__main__":
    main()
