"""A function becomes a model.py, or the refusal names the part that cannot go."""

import linecache
import sys
import threading
from types import ModuleType

import numpy as np
import pytest

import workbench as wb
from tests.deploy import functions, models
from workbench._base.errors import LoadError
from workbench._deploy.function_source import write_function
from workbench._models.backends.function import ArrayFunction

X = np.float32([[1, 2, 3]])
PORTS = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}


def rewritten(call, folder):
    write_function(ArrayFunction(call, ("x",)), folder)
    variables = {"__file__": str(folder / "function.py"), "__name__": "__main__"}
    exec((folder / "function.py").read_text(), variables)
    return variables["FUNCTION"]


@pytest.fixture
def run_cell(monkeypatch):
    """As in IPython, a cell's text is only in linecache."""
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)

    def run(text):
        name = f"<cell {len(linecache.cache)}>"
        monkeypatch.setitem(linecache.cache, name, (0, None, text.splitlines(True), name))
        exec(compile(text, name, "exec"), vars(notebook))
        return notebook

    return run


def test_closures_classes_decorators_and_modules_come_along(tmp_path):
    copy = rewritten(functions.everything, tmp_path)
    assert copy(X)["y"].tolist() == functions.everything(X)["y"].tolist()
    text = (tmp_path / "function.py").read_text()
    assert "SCALE = 255" in text
    assert "tests" not in text
    assert "VOCABULARY" not in text


@pytest.mark.parametrize(
    "cell",
    [
        "f = [lambda x: x + 1, lambda x: x * 5, lambda x: x - 1][1]",
        "f = (lambda k: lambda x: x * k)(5)",
        "for k in (5, 6):\n    g = lambda x, k=k: x * k\n    f = g if k == 5 else f",
        "K = [1]\ndef f(x, *, k=K): return x * k[0] * K[0] ** 0\nK[0] = 5",
        "import numpy, functools\nf = functools.partial(numpy.multiply, 5)",
        "import dataclasses\n@dataclasses.dataclass\nclass C: k: int\nf = lambda x: x * C(5).k",
        "class C:\n    K = 5\n    def times(self, x): return x * self.K\nf = C().times",
        "def f(x: 'Missing', n=5): return x + f(x, n - 1) if n else 0 * x",
        "def f(x): return x * f.k\nf.k = 5",
        "import enum\nclass K(enum.Enum): A = 5\ndef f(x): return x * K.A.value",
        "n = 4\ndef f(x):\n    global n\n    n += 1\n    return x * n",
        "class C: K = 1\nC.K, C.LATER = 2, [3]\nf = lambda x: x * (C.K + C.LATER[0])",
        "class C: known = {}\nC.known['k'] = 5\nf = lambda x: x * C.known['k']",
        "from collections import namedtuple\np = namedtuple('P', 'a b', defaults=[5])(1)\n"
        "f = lambda x: x * p.b",
        "from os import environ\nf = lambda x: x * environ.get('not set', 5)",
        # IPython gives each notebook such an `open`.
        "import functools, io, os\nopen = functools.wraps(io.open)(lambda *a: io.open(*a))\n"
        "f = lambda x: x * 5 if open(os.devnull).close() is None else 0",
        "pad_token, words = '[PAD]', {str(n): 'x' for n in range(200)} | {'password': 'Passwort'}\n"
        "f = lambda x: x * len(words and pad_token)",
        "sort_key = 'revenue_per_user_2024'\nf = lambda x: x * 5 if sort_key else 0",
        "low = float('-inf')\ndef f(x): return x * (5 if low < 0 else 1)",
    ],
)
def test_cells(cell, run_cell, tmp_path):
    notebook = run_cell("PASSWORD = 'hunter2'\n" + cell)
    assert rewritten(notebook.f, tmp_path)(X).tolist() == [[5, 10, 15]]
    assert not any(b"hunter2" in content for content in models.contents(tmp_path).values())


def test_each_captured_value_is_named(run_cell, tmp_path):
    cell = "import re\nA, B, C = 1, [2], 3\nf = (lambda k: lambda x, d=B: re and A + k)(4)"
    names = write_function(ArrayFunction(run_cell(cell).f, ("x",)), tmp_path)
    assert names == ["<lambda>.d", "A", "k"]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("v = os.environ['REGION']", "'v' holds the value of the environment variable REGION"),
        ("v = dict(os.environ)", "'v' holds the value of the environment variable"),
        ("v = [{'h': 'Token ' + os.environ['MY_KEY']}]", "environment variable MY_KEY"),
        ("class C: pass\nv = C()\nv.db_password = 'hunter2'", "by the name db_password"),
        ("def v(api_key='hunter2'): pass", "'v.api_key' holds a credential"),
        ("v = 'postgres://me:hunter2@db/x'", "'v' holds text in the form of a key"),
        ("def v(): return 'hf_' 'hunter2xxxxxxxxxxxxxxxxxxxxxxxxxxxx'", "'v' holds text"),
        ("TOKEN = 'hunter2hunter2hunter2'\nv = lambda: TOKEN", "'TOKEN' holds a credential"),
    ],
)
def test_a_credential_is_refused_and_not_shown(cell, cause, run_cell, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"REGION": "hunter2-west", "MY_KEY": "hunter2hunter2"})
    notebook = run_cell(f"import os\n{cell}\ndef f(x): return v and x")
    with pytest.raises(LoadError, match=cause) as refusal:
        write_function(ArrayFunction(notebook.f, ("x",)), tmp_path)
    assert "hunter2" not in str(refusal.value)


def test_the_part_that_cannot_go_is_named(tmp_path, server):
    state = {"lock": threading.Lock()}

    def imports(x):
        from tests.deploy.models import ECHO

        return x * len(ECHO)

    for call, cause in [
        (lambda x: state and x, "uses 'state', a dict that cannot be saved"),
        (lambda x: vars(models) and x, "the module tests.deploy.models as a whole"),
        (lambda x: server["m"].infer(x), "uses 'server', which holds the workbench's Server"),
        (eval("lambda x: x"), "the source of '<lambda>' cannot be found"),
        (imports, "`from tests.deploy.models import ECHO` inside it"),
    ]:
        with pytest.raises(LoadError, match=cause):
            write_function(ArrayFunction(call, ("x",)), tmp_path)


def test_source_that_no_longer_is_the_function_is_refused(server, run_cell, tmp_path):
    notebook = run_cell("class C:\n    K = 2 + 3\ndef f(x): return x * C.K")
    notebook.C.K = notebook.C._LATER = 6
    server.add("f", notebook.f, example=X)
    server.add("g", run_cell("def g(x): return x * C._LATER").g, example=X)
    with pytest.raises(wb.WorkbenchError) as refusal:
        server.export(tmp_path / "out")
    refusal.match("f: written as source, its output 'output' differs")
    refusal.match("g: written as source, it answers no sample .*LATER")


@pytest.mark.slow
@pytest.mark.parametrize("process", [False, True])
def test_functions_generators_and_pipelines_are_exported(tmp_path, process):
    (tmp_path / "stored").mkdir()
    with wb.serve(tmp_path / "stored", process=process, **PORTS) as server:
        functions.add_all(server)
        exported = server.export(tmp_path / "out")
        assert "words_tokenize: The image holds the present value of VOCABULARY, WORD." in str(
            exported
        )
        for url in (server.http_url, f"grpc://{server.grpc_url}"):
            results = exported.verify(url).results
            assert results == {(name, 1): "same" for name in server}
