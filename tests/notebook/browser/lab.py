"""Real JupyterLab in Chromium, for the browser tests and the benchmarks.

with open_lab(folder) as lab:
    app = lab.run("%load_ext workbench\\n%workbench")   # a locator of the cell's output
    app.get_by_role("tab", name="Draw").click()
    lab.value("1 + 1")                                  # asks the kernel, adds no cell

Jupyter runs under a base URL, as on JupyterHub. Whatever a page asks for from anywhere else is
refused and counts as noise, so every test is also one with no internet.
"""

import ast
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
JUPYTERLAB = (sys.executable, "-m", "jupyterlab")
PATIENCE_MS = 90_000
LAPTOP = {"width": 1366, "height": 860}
START_SERVER = """
import workbench as wb
server = wb.serve(http_port=0, grpc_port=0, metrics_port=0, wait=False)
"""
SEVEN = [[(0.25, 0.25), (0.75, 0.25), (0.45, 0.82)]]

_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"kernelStatus": {"showProgress": False}},
}
_EMPTY_NOTEBOOK = {
    "cells": [],
    "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    "nbformat": 4,
    "nbformat_minor": 5,
}
_BASE_URL = "/user/someone/"
_ROUTES = {"lab": "lab/tree", "notebook": "notebooks"}
_NOTEBOOK = "window.jupyterapp.shell.currentWidget"

# Output that a widget's handler or thread causes belongs to no cell, so listen to the kernel.
_LISTEN = f"""() => {_NOTEBOOK}.sessionContext.iopubMessage.connect((_, {{header, content}}) => {{
  if (header.msg_type === "error") window.noise(content.traceback.join("\\n"));
  if (header.msg_type === "stream" && content.name === "stderr") window.noise(content.text);
}})"""

# The widget manager's own comm, with or without us. Ours are made by the kernel, without dashes.
_JUPYTERS_OWN = re.compile(r"No such comm(: \w{8}-| target registered: jupyter.widget.control)")

_ADD_CELL = f"""(source) => {{
  const notebook = {_NOTEBOOK}.content;
  const index = notebook.widgets.length;
  notebook.model.sharedModel.insertCell(index, {{cell_type: "code", source}});
  return index;
}}"""

_START_CELL = f"""(index) => {{
  {_NOTEBOOK}.content.activeCellIndex = index;
  window.cellDone = false;
  window.cellRun = window.jupyterapp.commands.execute("notebook:run-cell");
  window.cellRun.finally(() => (window.cellDone = true));
}}"""

_EVALUATE = f"""async ([code, expression]) => {{
  const kernel = {_NOTEBOOK}.sessionContext.session.kernel;
  const request = {{code, silent: true, user_expressions: {{value: `repr(${{expression}})`}}}};
  return (await kernel.requestExecute(request).done).content;
}}"""


class Lab:
    """One notebook, open in JupyterLab or, as `front_end="notebook"`, in Notebook 7."""

    def __init__(self, context, jupyter, name, front_end="lab"):
        self.page = page = context.new_page()
        self.jupyter = jupyter
        self.folder = jupyter.root
        self._noise = []
        page.expose_function("noise", lambda text: self._noise.append(text))
        page.on("pageerror", self._on_page_error)
        page.on("dialog", lambda dialog: dialog.accept())
        page.on("websocket", self._on_socket)
        page.route(re.compile(f"^(?!{re.escape(jupyter.url)})https?:"), self._refuse)
        if not (path := self.folder / name).exists():
            path.write_text(json.dumps(_EMPTY_NOTEBOOK))
        page.goto(f"{jupyter.url}{_ROUTES[front_end]}/{name}?token={jupyter.token}")
        self.wait_for_kernel()

    def _refuse(self, route):
        self._noise.append(f"A request left the base URL: {route.request.url}")
        route.abort()

    def _on_socket(self, opened):
        if not opened.url.startswith(self.jupyter.url.replace("http", "ws", 1)):
            self._noise.append(f"A socket left the base URL: {opened.url}")

    def _on_page_error(self, error):
        # Our scripts run from blobs; JupyterLab's own errors are not ours to answer for.
        if "blob:" in (error.stack or ""):
            self._noise.append(error.stack)

    def wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")
        self.page.evaluate("() => window.jupyterapp.restored.then(() => {})")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
        self.page.evaluate(_LISTEN)
        self.execute("pass")

    def start(self, source):
        """Run `source` in a new last cell without waiting; gives a locator of its output."""
        return self.start_cell(self.page.evaluate(_ADD_CELL, source))

    def start_cell(self, index):
        self.page.evaluate(_START_CELL, index)
        return self.output(index)

    def run(self, source):
        output = self.start(source)
        self.wait_for_cell()
        output.evaluate("element => element.scrollIntoView({block: 'nearest'})")
        return output

    def wait_for_cell(self):
        self.page.evaluate("() => window.cellRun.then(() => {})")

    def is_running_cell(self):
        return not self.page.evaluate("window.cellDone")

    def output(self, index):
        return self.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"] .jp-OutputArea')

    def execute(self, code, expression="None"):
        reply = {"status": "aborted"}
        while reply["status"] == "aborted":  # As all requests are, just after a cell fails.
            reply = self.page.evaluate(_EVALUATE, [code, expression])
        outcome = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        assert outcome["status"] == "ok", "\n".join(outcome["traceback"])
        return ast.literal_eval(ast.literal_eval(outcome["data"]["text/plain"]))

    def value(self, expression):
        """The value of an expression in the kernel. It must be made of Python's literals."""
        return self.execute("", expression)

    def command(self, name, **arguments):
        script = "([name, args]) => window.jupyterapp.commands.execute(name, args).then(() => {})"
        self.page.evaluate(script, [name, arguments])

    def cell_count(self):
        return self.page.evaluate(f"{_NOTEBOOK}.content.widgets.length")

    def keep_cells(self, count):
        """Delete all cells after the first `count`."""
        cells = f"{_NOTEBOOK}.content.model.sharedModel"
        self.page.evaluate(f"{cells}.deleteCellRange({count}, {self.cell_count()})")

    def scroll_to(self, index):
        """JupyterLab hides the cells that tall outputs have pushed far out of view."""
        self.page.evaluate(f"""async () => {{
          const notebook = {_NOTEBOOK}.content;
          notebook.activeCellIndex = {index};
          await notebook.scrollToItem({index}, "start");
        }}""")

    def set_theme(self, name):
        """`name` is "Light" or "Dark"."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def reload(self):
        self.command("docmanager:save")
        self.page.reload()
        self.wait_for_kernel()
        expect(self.page.get_by_text("Loading widget...")).to_have_count(0)

    def take_noise(self):
        """The errors and stderr output of the kernel and of our scripts since the last call."""
        self.execute("pass")
        noise, self._noise = self._noise, []
        return [text for text in noise if not _JUPYTERS_OWN.search(text)]

    def draw(self, pad, strokes):
        """Draw with the mouse. A stroke is a list of (x, y), each from 0 to 1 across `pad`."""
        pad.scroll_into_view_if_needed()
        box, mouse = pad.bounding_box(), self.page.mouse
        for stroke in strokes:
            points = [
                (box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in stroke
            ]
            mouse.move(*points[0])
            mouse.down()
            for point in points[1:]:
                mouse.move(*point, steps=4)
            mouse.up()

    def read_a_seven(self, app):
        app.get_by_role("tab", name="Draw").click()
        app.get_by_role("button", name="Clear").click()
        expect(app.locator(".wb-digit")).to_have_text("?")
        self.draw(app.locator(".wb-pad"), SEVEN)
        expect(app.locator(".wb-digit")).to_have_text("7")


@dataclass(frozen=True)
class Jupyter:
    url: str
    token: str
    root: Path
    pid: int


@contextmanager
def open_lab(folder, name="workbench.ipynb", *, environment=None, scale=1, command=JUPYTERLAB):
    """Start JupyterLab with all its files under `folder`, and open `work/NAME`, empty if new."""
    with (
        _jupyter(Path(folder), environment or {}, command) as jupyter,
        sync_playwright() as tools,
    ):
        browser = tools.chromium.launch(executable_path=CHROMIUM)
        permissions = ["clipboard-read", "clipboard-write"]
        context = browser.new_context(
            viewport=LAPTOP, device_scale_factor=scale, permissions=permissions
        )
        context.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        yield Lab(context, jupyter, name)
        browser.close()


@contextmanager
def _jupyter(folder, environment, command):
    work = folder / "work"
    work.mkdir(parents=True, exist_ok=True)
    for name, settings in _SETTINGS.items():
        path = folder / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    token, port = secrets.token_hex(16), _free_port()
    variables = {
        **os.environ,
        "PATH": f"{Path(command[0]).parent}{os.pathsep}{os.environ['PATH']}",
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "IPYTHONDIR": str(folder / "ipython"),
        "PYDEVD_DISABLE_FILE_VALIDATION": "1",  # Or JupyterLab's debugger warns on a reload.
        "JUPYTER_TOKEN": token,
        **environment,
    }
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--ServerApp.port_retries=0",
        f"--ServerApp.base_url={_BASE_URL}",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    log = folder / "jupyter.log"
    with log.open("w") as stream:
        process = subprocess.Popen(
            [*command, *options], cwd=work, env=variables, stdout=stream, stderr=stream
        )
    try:
        _wait_until_running(process, log)
        yield Jupyter(f"http://127.0.0.1:{port}{_BASE_URL}", token, work, process.pid)
    finally:
        process.terminate()
        process.wait(30)


def _free_port():
    """The Jupyter in Binder's base image would take port 0, but not say which port it got."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _wait_until_running(process, log):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while "Control-C to stop" not in log.read_text():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
        time.sleep(0.1)
