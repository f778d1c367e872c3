"""Each page's Python blocks run in order, as the cells of a notebook in an empty folder."""

import os

import pytest
from jupyter_client.manager import start_new_kernel

from tests.course.course import FREE_PORTS
from tests.docs.assumptions import EXTRAS, GIVEN, NOT_RUN
from tests.docs.pages import PAGES, blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

EXAMPLES = {name: found for name, page in PAGES.items() if (found := blocks(page, "python"))}
OPENING = EXAMPLES["reference/api"][0]  # for a page that does not import workbench
SHORT_BENCHMARKS = """
from workbench._lab.load.jobs import Benchmark
Benchmark.__init__.__kwdefaults__["seconds"] = 0.3
"""
CLEAR = """
from workbench._api import running_servers
for each in running_servers():
    each.stop()
%reset -f
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a cell. The pages share one kernel, to import TensorFlow once."""
    variables = os.environ | {"IPYTHONDIR": str(tmp_path_factory.mktemp("ipython"))}
    manager, client = start_new_kernel(env=variables)

    def run(cell):
        outputs = []
        reply = client.execute_interactive(cell, allow_stdin=False, output_hook=outputs.append)
        # An error in showing the cell's value is an output, though the reply may be "ok".
        errors = [each["content"]["traceback"] for each in outputs if each["msg_type"] == "error"]
        assert not errors, "\n".join([cell, *errors[0]])
        assert reply["content"]["status"] == "ok"

    try:
        run(FREE_PORTS + SHORT_BENCHMARKS)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


@pytest.mark.parametrize("page", [pytest.param(p, marks=EXTRAS.get(p, ())) for p in EXAMPLES])
def test_its_examples_run(page, run, tmp_path):
    run(f"{CLEAR}\nimport os; os.chdir({str(tmp_path)!r}); del os")
    if "import workbench" not in EXAMPLES[page][0]:
        run(OPENING)
    run(GIVEN.get(page, ""))
    for block in EXAMPLES[page]:
        if any(words in block for words in NOT_RUN):
            compile(block, page, "exec")
        else:
            run(block)


@pytest.mark.parametrize("words", NOT_RUN)
def test_each_exception_is_still_needed(words):
    assert any(words in block for found in EXAMPLES.values() for block in found)
