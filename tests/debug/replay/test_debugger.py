"""`model.debug()` in a real kernel, and at a plain prompt."""

import io
import re
import sys
import types

import numpy as np
import pytest
from jupyter_client import KernelManager

import workbench as wb
from tests.debug.replay.broken import HELPER, SHARES, fail, ints
from tests.models.python_backend.models import NUMBERS, ask, serve, write

WAITS = """
import asyncio
class TritonPythonModel:
    async def execute(self, requests):
        await asyncio.sleep(0)
        call = pb.InferenceRequest(
            model_name="shares", inputs=requests[0].inputs(), requested_output_names=["Y"]
        )
        share = (await call.async_exec()).output_tensors()[0].as_numpy()
        raise ValueError("after the call")
"""
START = """
import numpy as np, workbench as wb
server = wb.serve({!r}, http_port=0, grpc_port=0, metrics_port=0)
model = server["shares"]
def ask(x, model=model):
    try:
        print(model.infer(np.array([x], np.int32))["Y"])
    except wb.WorkbenchError:
        pass
"""


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """`cell(code, *typed)` runs code in a kernel, and gives what it printed."""
    folder = tmp_path_factory.mktemp("kernel")
    write(folder / "models", "shares", SHARES, helper=HELPER)
    write(folder / "models", "waits", WAITS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        manager = KernelManager()
        manager.start_kernel(cwd=folder)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)

    def cell(code, *typed, keyboard=True):
        keys, printed = list(typed), []

        def show(message):
            assert message["content"].get("name") != "stderr", message["content"]
            printed.append(message["content"].get("text", ""))

        reply = client.execute_interactive(
            code,
            allow_stdin=keyboard,
            stdin_hook=lambda _: client.input(keys.pop(0)),
            output_hook=show,
            timeout=60,
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        assert keys == []
        return re.sub(r"\x1b\[[\d;]*m", "", "".join(printed))

    cell(START.format(str(folder / "models")))
    yield cell
    cell("server.stop()")
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_post_mortem_in_a_kernel(cell):
    thread = "p __import__('threading').current_thread().name"
    shown = cell("ask(0); ask(2); model.debug()", "p total, people", thread, "up", "p x", "q")
    assert "ZeroDivisionError" in shown
    assert "(84, 0)" in shown
    assert "'MainThread'" in shown
    assert "array([0], dtype=int32)" in shown
    assert cell("ask(4)") == "[21]\n"


def test_breakpoint_stops_in_a_kernel_and_not_in_the_server(cell):
    assert cell("ask(7); ask(7)") == "[12]\n[12]\n"
    assert cell("print(*(line.text for line in model.logs().lines))").count("].debug()") == 1
    shown = cell("model.debug(model.logs().requests[0])", "p count * 111", "c")
    assert "777" in shown
    assert "Y INT32 [1] = 12" in shown
    assert "Y INT32" not in cell("model.debug(model.logs().requests[0])", "q")


def test_stepping_starts_in_execute_and_ends_with_it(cell):
    code = "ask(3); model.debug(model.logs().requests[0].batch, step=True)"
    shown = cell(code, "p sorted(locals())", "n", "p responses", "r", "n")
    assert "'requests', 'self']" in shown
    assert "\n[]\n" in shown
    assert "Y INT32 [1] = 28" in shown
    assert "runner.py" not in shown


def test_an_async_model_that_calls_another(cell):
    code = "ask(2, server['waits']); server['waits'].debug()"
    assert "array([42], dtype=int32)" in cell(code, "p share", "c")


def test_a_function_from_a_cell(cell):
    code = """
def halve(x):
    half = x // 2
    assert half.all(), "too small"
    return half
function = server.add("halve", halve, example=np.array([[2]], np.int32))
ask([1], function)
function.debug()
"""
    shown = cell(code, "p half.tolist()", "q")
    assert 'assert half.all(), "too small"' in shown
    assert "[[0]]" in shown
    assert "[[1]]" in cell("function.debug(step=True)", "p x.tolist()", "q")


def test_with_no_keyboard_it_goes_on(cell):
    shown = cell("ask(0); model.debug(); model.debug(step=True); print('end')", keyboard=False)
    assert "no keyboard" in shown
    assert shown.endswith("end\n")


@pytest.fixture
def debug(monkeypatch, capsys):
    """At a plain prompt: `debug(model, *typed)` gives what was printed."""

    def debug(model, *typed, **options):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{key}\n" for key in typed)))
        model.debug(**options)
        return capsys.readouterr().out

    return debug


def test_it_leaves_everything_as_it_was(server, debug, monkeypatch):
    model = serve(server, "shares", SHARES, helper=HELPER)
    with pytest.raises(wb.WorkbenchError, match="no request yet"):
        model.debug()
    fail(model, ints(0))
    debug(model, "q")  # what it needs of the workbench and Python is now imported
    monkeypatch.setitem(sys.modules, "helper", types.ModuleType("the user's own"))

    def state():
        files = sorted(server.repository.rglob("*"))
        hooks = sys.gettrace(), sys.getprofile(), sys.breakpointhook
        return sys.path.copy(), sys.modules.copy(), hooks, files, model.statistics()

    before = state()
    assert "(84, 0)" in debug(model, "p total, people", "q")
    assert state() == before
    assert not {"1", "1.model"} & sys.modules.keys()


def test_a_wrong_answer_stops_where_execute_returned(server, debug):
    model = serve(server, "mistyped", SHARES, helper=HELPER)
    fail(model, ints(5))
    shown = debug(model, "p y", "q")
    assert "returned an output named 'Z'" in shown
    assert "array([16.], dtype=float32)" in shown


@pytest.mark.parametrize("method", ["initialize(self, args)", "auto_complete_config(config)"])
def test_a_failed_load_is_replayed(server, debug, method):
    name = method.partition("(")[0]
    code = f"""
    class TritonPythonModel:
        execute = print
        def {method}:
            weights = "missing" + ".npy"
            np.load(weights)
    """
    with pytest.raises(wb.WorkbenchError):
        serve(server, name, code)
    assert "'MISSING.NPY'" in debug(server[name], "p weights.upper()", "q")


def test_a_sequence_step_has_its_controls_but_is_saved_without_them(server, debug):
    sequences = """sequence_batching { control_input { name: "START"
        control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 55] } } }"""
    model = serve(server, "sequence", SHARES, NUMBERS + sequences, helper=HELPER)
    flags = {"sequence_id": 9, "sequence_start": True, "sequence_end": True}
    assert ask(server, "sequence", 0, parameters=flags).error
    assert list(model.logs().failures[0].inputs) == ["X"]
    look = "p request.correlation_id(), request.inputs()[1].as_numpy().tolist()"
    assert "(9, [55])" in debug(model, "up", look, "q")


def test_what_cannot_be_replayed_says_why(server):
    model = server.add("plain", lambda x: x, example=np.ones((1, 1)))
    with pytest.raises(wb.WorkbenchError, match="batch 99 of 'plain' is not among"):
        model.debug(99)
    with pytest.raises(wb.WorkbenchError, match="send new inputs with infer"):
        model.debug(np.ones((1, 1)))
    model.infer(np.ones((1, 1)))
    with pytest.raises(wb.WorkbenchError, match="was sent to 'plain'"):
        server.add("other", lambda x: x, example=np.ones((1, 1))).debug(model.logs().requests[0])
