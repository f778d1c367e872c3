"""What open panels cost the server, in real JupyterLab in Chromium."""

import contextlib
from functools import partial

import psutil
from bench import request_for
from clients import wrk

from tests.notebook.browser.lab import open_lab

_OPEN = """
panels = [server["mnist"].dashboard(), server["mnist"].timeline()]
display(*panels)
"""


def panels(bench):
    repository, request = bench.root / "workbench", request_for("mnist")
    with open_lab(bench.root / "lab") as lab:
        lab.page.set_viewport_size({"width": 1366, "height": 2400})
        lab.execute(f"""
import workbench as wb
server = wb.serve({str(repository)!r}, http_port=0, grpc_port=0, metrics_port=0)""")
        load = partial(wrk, lab.value("server.http_url"), "mnist", request, 32)

        def watched(drawing, seconds):
            output = lab.run(_OPEN)
            load(1)
            output.locator('[data-chart="Batch sizes"] .js-plotly-plot').wait_for()
            output.locator(".wb-timeline canvas").first.wait_for()
            with contextlib.nullcontext() if drawing else _page_frozen():
                rate = load(seconds)
            lab.execute("for panel in panels: panel.close()")
            lab.keep_cells(1)
            lab.page.wait_for_timeout(1000)
            return rate

        bench.compare("Dashboard and timeline open", 0.95, partial(watched, True), load)
        bench.compare("The same, less the browser's drawing", None, partial(watched, False), load)


@contextlib.contextmanager
def _page_frozen():
    """As when the browser has cores of its own. The kernel sends its updates all the same."""
    drawing = [
        child
        for child in psutil.Process().children(recursive=True)
        if any(f"--type={kind}" in " ".join(child.cmdline()) for kind in ("renderer", "gpu"))
    ]
    for child in drawing:
        child.suspend()
    try:
        yield
    finally:
        for child in drawing:
            child.resume()
