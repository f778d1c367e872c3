"""Importing a model, completing its config, and saying why it does not load."""

import threading

import pytest

from tests.models.python_backend.models import (
    NUMBERS,
    ask,
    eventually,
    log_of,
    number,
    place,
    serve,
    write,
)
from workbench._base.errors import LoadError

RUNS = "class TritonPythonModel:\n    def execute(self, requests): ...\n"


@pytest.mark.parametrize(
    ("code", "words", "line"),
    [
        ("def broken(:", "SyntaxError", "broken"),
        ("import not_installed", "ModuleNotFoundError", "not_installed"),
        ("def f(r: pb.InferenceRequest): ...", "put an annotation in quotes", "def f"),
        ("from triton_python_backend_utils import Tensor", "inside a method", "import Tensor"),
        ("class Model: ...", "must define a class TritonPythonModel", None),
        ("class TritonPythonModel: ...", "needs a method execute", None),
        (RUNS + "    def initialize(self, args): args['nope']", "KeyError: 'nope'", "nope"),
        (RUNS + "    def auto_complete_config(self, config): ...", "drop `self`", "auto_"),
        (RUNS + "    def auto_complete_config(config): ...", "returned None", "auto_"),
        (
            "import os; print('bye'); os._exit(4)\n" + RUNS,
            "code 4; its last output was:\nbye",
            None,
        ),
        (RUNS + "    def initialize(self, args): pb.load_model('broken')", "itself", "load_model"),
    ],
)
def test_a_load_error_gives_file_line_and_cause(server, code, words, line):
    with pytest.raises(LoadError) as caught:
        serve(server, "broken", code)
    assert words in str(caught.value)
    if line:
        assert place(server, "broken", line) in str(caught.value)


def test_a_version_without_its_file_fails_at_once(server):
    write(server.repository, "half", "").unlink()
    with pytest.raises(LoadError, match=r"cannot read .*half/1/model\.py"):
        server.load("half")


HELPED = """
import helper
from .helper import VALUE
class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("Y", np.array([helper.VALUE + VALUE], np.int32))])]
"""


def test_the_version_folders_init_file_runs(server):
    code = HELPED.replace("from .helper import", "from . import")
    serve(server, "package", code, helper="VALUE = 1", __init__="VALUE = 4")
    assert number(ask(server, "package", 0)) == 5


def test_helpers_of_one_name_stay_apart_and_leave_no_pycache(server, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    serve(server, "one", HELPED, helper="VALUE = 1")
    serve(server, "ten", HELPED, helper="VALUE = 10")
    assert [number(ask(server, name, 0)) for name in ("one", "ten")] == [2, 20]
    assert not list(server.repository.rglob("__pycache__"))

    with pytest.raises(LoadError, match=r"NameError.*one/1/helper\.py:2"):
        serve(server, "one", HELPED, helper="\nVALUE = oops")
    assert number(ask(server, "one", 0)) == 2


COMPLETING = """
print("imported")
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "X", "data_type": "TYPE_INT32", "dims": [1]})
        config.add_output({"name": "Y", "data_type": "TYPE_INT32", "dims": [1]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
"""


@pytest.fixture(scope="module")
def completing(server):
    return serve(server, "completing", COMPLETING, config=None)


def test_a_model_with_no_config_completes_its_own(server, completing):
    config = completing.config
    assert (config["backend"], config["max_batch_size"]) == ("python", 4)
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]
    assert number(ask(server, "completing", [[3]])) == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\nmax_batch_size: 8", "configuration specified max_batch_size 8"),
        ('\ninput { name: "X" data_type: TYPE_INT32 dims: 2 }', "configuration specifies dims [2]"),
    ],
)
def test_a_conflict_points_at_both_files(server, completing, text, words):
    (finding,) = completing.check(text)
    assert (finding.severity, finding.line) == ("error", 2)
    assert words in finding.message
    assert "completing/1/model.py:" in finding.message


def test_typing_a_delay_starts_one_process_and_applying_it_none(server, completing):
    text = "dynamic_batching {{ max_queue_delay_microseconds: {} }}".format
    before = log_of(server, "completing").count("imported")
    assert [completing.check(text(delay)) for delay in (1, 12, 123)] == [[], [], []]
    completing.apply(text(77))
    assert completing.config["dynamic_batching"]["max_queue_delay_microseconds"] == 77
    assert log_of(server, "completing").count("imported") == before + 1


def test_an_inherited_auto_complete_is_found(server):
    base = "import numpy as np, triton_python_backend_utils as pb" + COMPLETING
    code = "import base\nclass TritonPythonModel(base.TritonPythonModel): ..."
    assert serve(server, "heir", code, config=None, base=base).config["max_batch_size"] == 4


def test_a_bare_model_loads_with_no_inputs(server):
    assert serve(server, "bare", RUNS, config=None).metadata()["inputs"] == []


def test_a_load_that_hangs_can_be_stopped(server):
    def load():
        try:
            serve(server, "stuck", "import time; print('here'); time.sleep(99)\n" + RUNS, NUMBERS)
        except LoadError as error:
            errors.append(error)

    errors = []
    loading = threading.Thread(target=load)
    loading.start()
    eventually(lambda: "here" in log_of(server, "stuck"))
    server._core._runtime.backends.python.stop_loading()
    loading.join()
    assert "was stopped" in str(errors[0])
