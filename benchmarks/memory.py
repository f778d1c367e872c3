"""Each notebook's peak memory, as a Binder container would count it.

    python benchmarks/memory.py --mnist DIR [--python PATH] [NUMBER ...]

Runs each notebook, and the answers to its exercises, in a new JupyterLab with Chromium watching,
so that the panels work as they do for a reader. It adds up the proportional set size (PSS) of the
Jupyter server, the kernel and all that they start, ten times a second. The browser is left out.
PSS divides a library among all the processes that use it, so run nothing else from the measured
environment. Needs Linux, the test extra and Chromium. Fails if a notebook passes the limit.
"""

import argparse
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.course.course import NOTEBOOKS, with_answers
from tests.notebook.browser.lab import CHROMIUM, open_lab

LIMIT_MB = 2000
LOOK_MS = 1500  # How long each output stays on screen.


@contextmanager
def peak_of(pid):
    """Gives a list that holds, largest first, each process's megabytes at the peak so far."""
    peak, ended, root = [], threading.Event(), psutil.Process(pid)

    def watch():
        family = {root}  # Remembered, since a daemon outlives the parent that links it to us.
        while not ended.wait(0.1):
            family.update(root.children(recursive=True))
            sizes = []
            for process in filter(psutil.Process.is_running, family):
                with suppress(psutil.NoSuchProcess):
                    sizes.append(process.memory_full_info().pss / 1e6)
            if sum(sizes) > sum(peak):
                peak[:] = sorted(sizes, reverse=True)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        ended.set()
        watcher.join()


def read_through(lab, notebook):
    debugger_prompt = lab.page.locator(".jp-Stdin-input")
    for index, cell in enumerate(notebook.cells):
        if cell.cell_type != "code":
            continue
        lab.start_cell(index)
        while lab.is_running_cell():
            if debugger_prompt.count():
                debugger_prompt.fill("q")
                debugger_prompt.press("Enter")
            lab.page.wait_for_timeout(200)
        lab.scroll_to(index)
        lab.page.wait_for_timeout(LOOK_MS)
        if noise := lab.take_noise():
            sys.exit("\n".join([f"This cell failed:\n{cell.source}", *noise]))


def measure(path, mnist, python):
    notebook = with_answers(path)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "work").mkdir()
        nbformat.write(notebook, Path(folder, "work", path.name))
        command = [python, "-m", "jupyterlab"]
        variables = {"WORKBENCH_MNIST_DIR": str(mnist.resolve())}
        with (
            open_lab(folder, path.name, environment=variables, command=command) as lab,
            peak_of(lab.jupyter.pid) as peak,
        ):
            read_through(lab, notebook)
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("numbers", nargs="*", type=int, metavar="NUMBER", help="default: all")
    parser.add_argument("--mnist", type=Path, required=True, help="a folder of the four files")
    parser.add_argument("--python", default=sys.executable, help="of the environment to measure")
    args = parser.parse_args()
    if CHROMIUM is None:
        parser.error("Chromium is not on the PATH")
    if not all(1 <= number <= len(NOTEBOOKS) for number in args.numbers):
        parser.error(f"the notebooks run from 1 to {len(NOTEBOOKS)}")
    print(f"{'Megabytes at the peak':36}{'total':>7}{'largest':>9}{'processes':>11}")
    over = []
    for path in [NOTEBOOKS[number - 1] for number in args.numbers] or NOTEBOOKS:
        peak = measure(path, args.mnist, args.python)
        print(f"{path.stem:36}{sum(peak):7.0f}{peak[0]:9.0f}{len(peak):11}", flush=True)
        if sum(peak) > LIMIT_MB:
            over.append(path.stem)
    if over:
        sys.exit(f"Over {LIMIT_MB:,} MB: {', '.join(over)}")


if __name__ == "__main__":
    main()
