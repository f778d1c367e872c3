"""A change is tried before it goes live, and can be undone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.server.runtime.models import ROW, scaling, write_onnx
from workbench._models.repository import ModelFolder, config_history
from workbench._notebook import magics

EXAMPLES = Path(__file__).parents[2] / "model_repository"
FREE = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
ONES = np.ones((1, 16), np.int32)
BATCHED = """\
max_batch_size: 32
dynamic_batching {
  preferred_batch_size: [ 4, 8 ]  # mine
}
"""
ENSEMBLE = """\
platform: "ensemble"
input { name: "x" data_type: TYPE_FP32 dims: [ -1, -1 ] }
output { name: "y" data_type: TYPE_FP32 dims: [ -1, -1 ] }
ensemble_scheduling { step {
  model_name: "member" model_version: -1
  input_map { key: "x" value: "x" }
  output_map { key: "y" value: "y" }
} }
"""
TENSORS = """\
backend: "python"
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: [ -1 ] }
output { name: "y" data_type: TYPE_FP32 dims: [ -1 ] }
"""
CODE = """\
import triton_python_backend_utils as pb_utils
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([self.answer(r.inputs()[0])]) for r in requests]
    def answer(self, x):
        {}
        return pb_utils.Tensor("y", x.as_numpy())
"""


def store(server, name, config, code=None):
    (server.repository / name / "1").mkdir(parents=True)
    (server.repository / name / "config.pbtxt").write_text(config)
    if code is not None:
        (server.repository / name / "1" / "model.py").write_text(CODE.format(code))
    return server[name]


def onnx_model(server, name="m", config=BATCHED):
    write_onnx(server.repository, name, scaling(2))
    (server.repository / name / "config.pbtxt").write_text(config)
    return server.load(name)


@pytest.fixture(scope="module")
def add_sub(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    shutil.copytree(EXAMPLES / "add_sub", root / "add_sub")
    with wb.serve(root, **FREE) as server:
        yield server["add_sub"]


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ('"INPUT0"', '"INPUT_0"', 10),
        ('"OUTPUT1"', '"DIFFERENCE"', 29),
        ('"OUTPUT0"\n    data_type: TYPE_INT32', '"OUTPUT0"\n    data_type: TYPE_FP32', 25),
        ("dims: [ 16 ]", "dims: [ -1, 16 ]", 12),
    ],
)
def test_tensors_that_the_code_does_not_have_are_stopped(add_sub, old, new, line):
    text, statistics = add_sub.config_text, add_sub.statistics()
    with pytest.raises(wb.WorkbenchError, match=r"(?s)trial request failed.*force=True") as caught:
        add_sub.apply(text.replace(old, new, 1))
    assert caught.value.findings[0].line == line
    assert add_sub.config_text == text
    assert add_sub.statistics() == statistics
    assert not add_sub.logs().failures
    assert add_sub.infer({"INPUT0": ONES, "INPUT1": ONES})["OUTPUT0"].sum() == 32


@pytest.mark.parametrize("cell", ["", "dynamic_batching { }"])
def test_a_fragment_does_not_replace_the_config(add_sub, cell, monkeypatch):
    monkeypatch.setattr(magics, "_server", lambda _: add_sub._server)
    text = add_sub.config_text
    with pytest.raises(wb.WorkbenchError, match=r"(?s)no inputs.*%%pbtxt --force add_sub"):
        magics.WorkbenchMagics().pbtxt("add_sub", cell)
    assert [each.severity for each in add_sub.check(cell)][:1] == ["error"]
    assert add_sub.config_text == text


def test_force_goes_ahead_and_restore_comes_back(add_sub, monkeypatch):
    monkeypatch.setattr(magics, "_server", lambda _: add_sub._server)
    text = add_sub.config_text
    magics.WorkbenchMagics().pbtxt("--force add_sub", text.replace("INPUT0", "INPUT_0"))
    forced = add_sub.config_history()[-1].number
    add_sub.configure(max_queue_delay_microseconds=5)
    assert "trial request failed (input 'INPUT0' is now 'INPUT_0')" in add_sub.notices[0]
    change = add_sub.restore(forced - 1)
    assert change.notes == ["Its clients must change: input 'INPUT_0' is now 'INPUT0'."]
    assert (add_sub.config_text, add_sub.notices) == (text, [])


def test_a_trial_leaves_no_trace_in_the_models_that_it_calls(server):
    member = server.add("member", lambda x: {"y": x}, example=ROW)
    call = (
        "pb_utils.InferenceRequest(model_name='member', requested_output_names=['y'], "
        "inputs=[pb_utils.Tensor('x', x.as_numpy())])"
    )
    config = TENSORS.replace("[ -1 ]", f"[ {ROW.shape[1]} ]")
    caller = store(server, "caller", config, f"return {call}.exec().output_tensors()[0]")
    server.load("caller")
    with pytest.raises(wb.WorkbenchError, match=r"trial request failed.*'z'"):
        caller.apply(config.replace('"y"', '"z"'))
    change = caller.apply(config.replace('"x"', '"row"'))
    assert "clients must change: input 'x' is now 'row'" in repr(change)
    assert member.statistics()["model_stats"][0]["inference_count"] == 0


def test_a_sequence_model_is_sent_nothing(server, tmp_path):
    config = TENSORS + "sequence_batching { }"
    model = store(server, "m", config, f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    server.load("m")
    assert "is a sequence model" in model.apply(config.replace('"x"', '"row"')).notes[1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_model_that_refuses_made_up_inputs_is_tried_on_a_real_one(server):
    model = store(server, "m", TENSORS, "assert x.as_numpy().min() == 7")
    server.load("m")
    assert "not tried" in model.apply(TENSORS.replace('"x"', '"row"')).notes[1]
    model.infer([[7]])
    with pytest.raises(wb.WorkbenchError, match=r"trial request failed.*'z'"):
        model.apply(TENSORS.replace('"y"', '"z"'))
    assert len(model.apply(TENSORS).notes) == 1


@pytest.mark.parametrize("process", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_ensemble_breaks_only_by_force_and_then_says_so(tmp_path, process):
    with wb.serve(tmp_path, process=process, **FREE) as server:
        member = server.add("member", lambda x: {"y": x}, example=ROW)
        store(server, "whole", ENSEMBLE)
        whole, text = server.load("whole"), member.config_text
        with pytest.raises(wb.WorkbenchError, match=r"whole/config.pbtxt, line 7\).*no output 'y'"):
            server.add("member", lambda x: {"z": x}, example=ROW)
        assert [each.version for each in member.stored_versions] == [1]
        assert (member.config_text, member.reason, whole.state) == (text, "", "READY")

        server.add("member", lambda x: {"z": x}, example=ROW, force=True)
        assert "output 'y' is now 'z'" in " ".join(member.notices)
        assert (whole.state, "no output 'y'" in whole.reason) == ("UNAVAILABLE", True)
        server.add("member", lambda x: {"y": x}, example=ROW)
        assert whole.state == "READY"


def test_a_version_that_an_ensemble_names_stays_served(server):
    onnx_model(server, "member")
    store(server, "whole", ENSEMBLE.replace("version: -1", "version: 1"))
    server.load("whole")
    with pytest.raises(wb.WorkbenchError, match="version 1 would no longer be served"):
        server.add("member", server.repository / "member" / "1" / "model.onnx")
    assert server["whole"].infer(ROW)["y"].shape == ROW.shape


def test_an_ensemble_is_mended_with_its_member(server):
    write_onnx(server.repository, "member", scaling(2))
    config = server.repository / "member" / "config.pbtxt"
    config.write_text("max_bach_size: 4")
    whole = store(server, "whole", ENSEMBLE)
    with pytest.raises(wb.WorkbenchError, match="max_bach_size"):
        server.load("whole")
    config.write_text("max_batch_sise: 4")
    with pytest.raises(wb.WorkbenchError):
        server.load("member")
    assert "max_batch_sise" in whole.reason
    server["member"].doctor().fix()
    assert (whole.state, whole.reason) == ("READY", "")


def test_the_history_outlives_the_server_and_stays_out_of_exports(server, tmp_path):
    model = onnx_model(server)
    assert not model.config_history()
    with pytest.raises(wb.WorkbenchError, match="no earlier config"):
        model.restore()
    model.configure(max_queue_delay_microseconds=50)
    config = server.repository / "m" / "config.pbtxt"
    config.write_text("# theirs\n")
    model.apply("", overwrite=True)
    assert not config.exists()
    server.export(tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*history*"))
    server.stop()
    with wb.serve(server.repository, **FREE) as again:
        history = again["m"].config_history()
        assert [each.text for each in history][2:] == ["# theirs\n", ""]
        assert history[1].summary == "changed dynamic_batching"
        assert "+  max_queue_delay_microseconds: 50" in history[1].diff
        with pytest.raises(wb.WorkbenchError, match="no revision 9"):
            again["m"].restore(9)
        again["m"].restore(1)
        assert config.read_text() == BATCHED


def test_the_history_is_bounded_and_keeps_the_first_config(tmp_path):
    folder = ModelFolder(tmp_path)
    config_history.record(folder, [f"max_batch_size: {n}" for n in range(150)])
    assert [each.number for each in config_history.read_history(folder)] == [1, *range(52, 151)]
    config_history.record(folder, [f"#{n}" + "x" * 900_000 for n in range(5)])
    assert (tmp_path / ".config-history.json").stat().st_size < 3_100_000


@pytest.mark.parametrize(
    ("content", "cause"), [("{", "damaged"), (json.dumps({"version": 2}), "newer workbench")]
)
def test_a_history_that_cannot_be_read_is_left_alone(server, content, cause):
    model, file = onnx_model(server), server.repository / "m" / ".config-history.json"
    file.write_text(content)
    model.configure(max_batch_size=8)
    with pytest.raises(wb.WorkbenchError, match=cause):
        model.config_history()
    assert file.read_text() == content


def test_lowering_the_maximum_and_raising_it_again_loses_nothing(server):
    model = onnx_model(server)
    for size in (4, 1, 32):
        model.configure(max_batch_size=size)
    assert model.config_text == BATCHED
    model.configure(max_batch_size=2, max_queue_delay_microseconds=9)
    model.configure(max_batch_size=4)
    assert model.config["dynamic_batching"]["preferred_batch_size"] == [4]


@pytest.mark.parametrize(
    "config", [BATCHED, "max_batch_size: 32\ninstance_group [ { count: 1 }, { count: 1 } ]\n"]
)
def test_sliders_that_go_back_end_on_the_first_config(server, config):
    model = onnx_model(server, config=config)
    first = model._panel_batching()
    assert first["instance_count"] == 2
    assert first["preferred_batch_size"] == [4, 8] * (config == BATCHED)
    moves = {
        "max_queue_delay_microseconds": 500,
        "instance_count": 3 if config == BATCHED else 1,
        "preferred_batch_size": [2, 16],
        "max_batch_size": 2,
    }
    for name, value in moves.items():
        model._slide({name: value})
    assert model._panel_batching().items() >= (moves | {"preferred_batch_size": [2]}).items()
    for name in reversed(moves):
        model._slide({name: first[name]})
    assert model.config_text == config


def test_several_configs_are_applied_together_or_not_at_all(server):
    first, second = onnx_model(server, "a"), onnx_model(server, "b")
    good = (BATCHED.replace("32", "16"), BATCHED)
    for bad in [(BATCHED.replace("32", "2"), BATCHED), (good[0], "# another base")]:
        with pytest.raises(wb.WorkbenchError):
            server._apply_all({"a": good, "b": bad})
        assert (first.config_text, first.config["max_batch_size"]) == (BATCHED, 32)
    server._apply_all({"a": good, "b": good})
    assert first.config["max_batch_size"] == second.config["max_batch_size"] == 16


def test_configure_does_not_slip_in_a_breaking_edit_from_the_disk(add_sub):
    text, file = add_sub.config_text, add_sub._server.repository / "add_sub" / "config.pbtxt"
    file.write_text(text.replace("OUTPUT0", "SUM"))
    try:
        with pytest.raises(wb.WorkbenchError, match=r"(?s)trial request failed.*server\.load"):
            add_sub.configure(max_queue_delay_microseconds=5)
    finally:
        file.write_text(text)


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [("TYPE_FP32", "TYPE_INT8", 2), ("[ -1, -1 ] }\nens", "[ 7 ] }\nens", 3)],
)
def test_a_mistake_in_an_ensembles_tensor_is_marked_on_its_own_line(server, old, new, line):
    onnx_model(server, "member")
    broken = ENSEMBLE.replace(old, new, 1)
    panel = store(server, "whole", ENSEMBLE).editor()
    [found] = panel._on_check(broken, ENSEMBLE)["findings"]
    assert found["line"] == line
    mended = panel._on_fix(broken, found["message"], line, found["fixes"][0]["title"])
    assert server["whole"].check(mended) == []


def test_a_draft_outlives_the_server_and_another_editor_leaves_it(server):
    model = onnx_model(server)
    idle = model.editor()
    model.editor()._on_check("# mine", BATCHED)
    idle._on_check(BATCHED, BATCHED)
    server.stop()
    with wb.serve(server.repository, **FREE) as again:
        assert again["m"].config_draft == "# mine"
        panel = again["m"].editor()
        assert panel._state["draft"] == {"text": "# mine", "base": BATCHED}
        panel._on_check(BATCHED, BATCHED)
        assert again["m"].config_draft is None


@pytest.mark.slow
def test_a_version_of_the_code_that_does_not_fit_is_not_served(server, tmp_path):
    model = store(server, "m", TENSORS, "pass")
    server.load("m")
    (tmp_path / "model.py").write_text(CODE.format("x = pb_utils.Tensor('x', x.as_numpy() > 0)"))
    with pytest.raises(wb.WorkbenchError, match="BOOL"):
        server.add("m", tmp_path / "model.py")
    assert [each.version for each in model.stored_versions] == [1]
    assert model.infer([[2]])["y"].item() == 2
