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
        "low = float('-inf')\ndef f(x): return x * (5 if low < 0 else 1)",
    ],
)
def test_cells(cell, run_cell, tmp_path):
    notebook = run_cell("PASSWORD = 'hunter2'\n" + cell)
    assert rewritten(notebook.f, tmp_path)(X).tolist() == [[5, 10, 15]]
    assert not any(b"hunter2" in content for content in models.contents(tmp_path).values())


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
    notebook = run_cell("class C:\n    K = 5\ndef f(x): return x * C.K")
    notebook.C.K = notebook.C.LATER = 6
    server.add("f", notebook.f, example=X)
    server.add("g", run_cell("def g(x): return x * C.LATER").g, example=X)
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
        for url in (server.http_url, f"grpc://{server.grpc_url}"):
            results = exported.verify(url).results
            assert results == {(name, 1): "same" for name in server}
