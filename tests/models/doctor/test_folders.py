"""Files in the wrong place, Python models and ensembles."""

import numpy as np
import onnx
import pytest

from tests.models.doctor.patients import (
    CONFIG,
    PYTHON,
    contents,
    diagnose,
    errors,
    onnx_model,
    store,
    with_changes,
)
from tests.triton.config.samples import public_configs
from workbench import WorkbenchError
from workbench._base import frameworks
from workbench._models.backends.base import Backend
from workbench._models.doctor import Depth, trial
from workbench._models.loading.planning import read_label_file

MODEL = onnx_model()
LABELLED = with_changes(CONFIG, "[ 2 ]", '[ 2 ] label_filename: "labels.txt"')
SCRIPTED = with_changes(CONFIG, "onnxruntime", "python")
CLUTTER = {".ipynb_checkpoints/config-checkpoint.pbtxt": "}", "1/.DS_Store": "", "__MACOSX": None}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"1/resnet.onnx": MODEL}, "1/resnet.onnx has the wrong name"),
        ({"1/Model.ONNX": MODEL, "config.pbtxt": ""}, "looks for 1/model.onnx"),
        ({"model.onnx": MODEL}, "outside a version folder"),
        ({"net.onnx": MODEL}, "outside a version folder"),
        ({"model.onnx": MODEL, "1": None}, "in the wrong place"),
        ({"1/export/model.onnx": MODEL}, "in the wrong place"),
        ({"v1/model.onnx": MODEL}, "'v1' is not a version folder"),
        ({"01/net.onnx": MODEL}, "'01' is not a version folder"),
        ({"1/model.onnx": MODEL, "1/labels.txt": "a\nb", "config.pbtxt": LABELLED}, "label file"),
        ({"1/model.onnx": MODEL, "label.txt": "a\nb", "config.pbtxt": LABELLED}, "label file"),
        ({"1/main.py": PYTHON, "1/tools.py": "", "config.pbtxt": SCRIPTED}, "1/main.py has the"),
        ({"model.py": PYTHON, "config.pbtxt": SCRIPTED}, "outside a version folder"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_a_misplaced_file_is_moved_and_then_loads(server, files, words):
    folder = store(server.repository / "m", {"config.pbtxt": CONFIG} | files)
    before = contents(folder)
    with pytest.raises(WorkbenchError):
        server.load("m")
    report = diagnose(folder, Depth.PLAN)
    [finding] = report.findings
    assert words in finding.message
    assert contents(folder) == before
    assert report.fix().findings == []
    kept = {content for name, content in before.items() if content and name != "config.pbtxt"}
    assert kept <= set(contents(folder).values())
    assert server.load("m").state == "READY"


def test_external_weights_move_with_their_model(server):
    folder = store(server.repository / "m", {"config.pbtxt": CONFIG})
    settings = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(onnx_model(), folder / "net.onnx", **settings)
    assert diagnose(folder).fix().findings == []
    assert server.load("m").infer(np.ones((1, 3), np.float32))["scores"].tolist() == [[3, 3]]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"1/a.onnx": MODEL, "1/b.onnx": MODEL}, "wrong name"),
        ({"1/model.onnx": MODEL, "2": None}, "does not fall back to version 1"),
        ({"1/model.onnx": MODEL, "config.pbtxt": SCRIPTED}, "is for the backend onnxruntime"),
    ],
)
def test_a_doubtful_move_is_made_only_when_chosen(server, files, words):
    folder = store(server.repository / "m", {"config.pbtxt": CONFIG} | files)
    before = contents(folder)
    report = diagnose(folder).fix()
    [finding] = report.findings
    assert words in finding.message
    assert contents(folder) == before
    assert report.fix(finding.fixes[0]).ok
    assert server.load("m").state == "READY"


def test_a_move_never_replaces_a_file_that_came_meanwhile(tmp_path):
    report = diagnose(store(tmp_path / "m", {"1/a.onnx": MODEL}))
    before = contents(store(tmp_path / "m", {"1/model.onnx": "theirs"}))
    with pytest.raises(WorkbenchError, match="nothing is overwritten"):
        report.fix(report.findings[0].fixes[0])
    assert contents(tmp_path / "m") == before


@pytest.mark.parametrize(
    ("files", "severity", "words"),
    [
        (CLUTTER | {"config.pbtxt": CONFIG}, "error", "version 1 is empty; put model.onnx"),
        ({"1/model.onnx": "not a model"}, "error", "is not an ONNX model"),
        ({"1/model.onnx": MODEL, "config.pbtxt": b"\xff\xfe#\0"}, "warning", "UTF-16"),
        ({"1/model.onnx": MODEL, "config.pbtxt.txt": CONFIG}, "warning", "is not read"),
        ({"1/model.onnx": MODEL, "1/config.pbtxt": CONFIG}, "warning", "is not read"),
        ({"1/model.onnx": MODEL, "v2/model.onnx": MODEL}, "warning", "is skipped"),
        ({"2/model.onnx": MODEL, "1": None}, "warning", "is empty"),
        (
            {"1/model.plan": "", "config.pbtxt": 'platform: "tensorrt_plan"'},
            "warning",
            "Triton may",
        ),
        (
            {"1/model.onnx": MODEL, "config.pbtxt": LABELLED, "labels.txt": "name\na\nb\n"},
            "warning",
            "has 3 lines, but output 'scores' has 2 classes",
        ),
    ],
)
def test_a_folder_gets_one_finding(tmp_path, files, severity, words):
    [finding] = diagnose(store(tmp_path / "m", files)).findings
    assert finding.severity == severity
    assert words in finding.message


@pytest.mark.parametrize(
    ("backend", "files", "names"),
    [
        ("pytorch", {"net.pt": "a"}, ["model.pt"]),
        ("pytorch", {"net.pt2": "a"}, ["model.pt2"]),
        ("openvino", {"n.xml": "<net >", "n.bin": "b"}, ["model.xml", "model.bin"]),
        (
            "fastdeploy",
            {"n.pdmodel": "a", "n.pdiparams": "b"},
            ["model.pdmodel", "model.pdiparams"],
        ),
        (
            "fastdeploy",
            {"n.json": '{"base_code"', "labels.json": "{}"},
            ["model.json", "labels.json"],
        ),
        ("xgboost", {"model.json": '{"learner"'}, ["xgboost.json"]),
        ("dali", {"pipeline.dali": "a"}, ["model.dali"]),
    ],
)
def test_files_are_renamed_even_without_their_extra(tmp_path, monkeypatch, backend, files, names):
    monkeypatch.setattr(
        Backend, "require", lambda self: frameworks.require(self.extra[0], "absent")
    )
    folder = store(tmp_path / "m", {"config.pbtxt": f'backend: "{backend}"'})
    store(folder / "1", files)
    report = diagnose(folder)
    assert f"looks for 1/{names[0]}" in repr(report)
    report = report.fix()
    assert report.ok
    assert "-m pip install -e" in repr(report)
    assert contents(folder / "1") == {
        n: c.encode() for n, c in zip(names, files.values(), strict=True)
    }


def test_a_function_model_is_sound(server):
    model = server.add("double", lambda x: 2 * x, example=np.ones((1, 3), np.float32))
    assert model.doctor().findings == []


def test_clutter_and_saved_forms_change_nothing(tmp_path):
    files = {
        "config.pbtxt": LABELLED,
        "1/model.onnx": MODEL,
        "labels.txt": "猫 \nb\n\n",
    }
    store(tmp_path / "m", CLUTTER | files)
    store(tmp_path, {".ipynb_checkpoints": None, "README.md": ""})
    for path in (tmp_path, tmp_path / "m", tmp_path / "m/1"):
        assert repr(diagnose(path)) == "Checked 1 model: no errors, no warnings."
    assert read_label_file(tmp_path / "m", "labels.txt", 0)[:2] == ["猫", "b"]


@pytest.mark.parametrize(
    ("change", "depth", "line", "words"),
    [
        (("import triton", "import no_such_package, triton"), Depth.IMPORT, 1, "no_such_package"),
        (("args):", "args)"), Depth.IMPORT, 5, "SyntaxError"),
        (("pass", "1 / 0"), Depth.LOAD, 6, "ZeroDivisionError"),
    ],
)
def test_a_python_error_has_its_line_beside_the_configs(tmp_path, change, depth, line, words):
    config = SCRIPTED if depth is Depth.LOAD else with_changes(SCRIPTED, "[ 4 ]", "[ 9 ]")
    files = {"config.pbtxt": config, "1/model.py": with_changes(PYTHON, *change)}
    before = contents(store(tmp_path / "m", files))
    first, *others = diagnose(tmp_path, depth).findings
    assert (first.severity, first.file, first.line) == ("error", tmp_path / "m/1/model.py", line)
    assert words in first.message
    assert len(others) == (config != SCRIPTED)
    assert contents(tmp_path / "m") == before


@pytest.mark.parametrize(
    ("code", "seconds", "words"),
    [
        ("__import__('time').sleep(600)", 0.2, "still loading"),
        ("pb_utils.load_model('other')", 60, "runs no server"),
    ],
)
def test_a_trial_that_cannot_finish_is_a_warning(tmp_path, monkeypatch, code, seconds, words):
    monkeypatch.setattr(trial, "_SECONDS", seconds)
    store(tmp_path / "m", {"config.pbtxt": SCRIPTED, "1/model.py": PYTHON.replace("pass", code)})
    [finding] = diagnose(tmp_path, Depth.LOAD).findings
    assert finding.severity == "warning"
    assert words in finding.message


ENSEMBLE = """\
platform: "ensemble"
max_batch_size: 8
input { name: "IMAGE" data_type: TYPE_FP32 dims: 3 }
output { name: "RESULT" data_type: TYPE_FP32 dims: 2 }
ensemble_scheduling {
  step {
    model_name: "m"
    model_version: -1
    input_map { key: "pixels" value: "IMAGE" }  # kept
    output_map { key: "scores" value: "RESULT" }
  }
}
"""
SECOND_STEP = """step { model_name: "m" model_version: -1 input_map { key: "pixels" value: "%s" }
    output_map { key: "scores" value: "%s" } } step {"""


def pipeline(root, text):
    member = {"m/config.pbtxt": CONFIG, "m/1/model.onnx": MODEL}
    return store(root, member | {"e/config.pbtxt": text, "e/1": None}) / "e"


@pytest.mark.parametrize(
    ("changes", "line", "words", "is_fixed"),
    [
        (('value: "IMAGE"', 'value: "IMAGES"'), 9, "nothing produces", True),
        (('value: "RESULT"', 'value: "RESULTS"'), 10, "nothing uses", True),
        (('"pixels"', '"input"'), 9, "has no input 'input'", True),
        (
            ('"pixels" value: "IMAGE"', '"IMAGE" value: "pixels"'),
            9,
            "the key is the member's",
            True,
        ),
        (('"m"', '"M"'), 7, "did you mean 'm'?", True),
        (("size: 8", "size: 16"), 2, "only 8", True),
        (('"m"', '"absent"'), 7, "no such model", False),
        (("version: -1", "version: 3"), 7, "version 3 is not served", False),
        (("FP32 dims: 3", "INT32 dims: 3"), 3, "INT32 [-1,3] for 'e' but FP32", False),
        (
            ('value: "IMAGE"', 'value: "MID"', "step {", SECOND_STEP % ("IMAGE", "MID")),
            10,
            "[-1,2] for 'm' but FP32 [-1,3]",
            False,
        ),
        (
            ('value: "IMAGE"', 'value: "MID"', "step {", SECOND_STEP % ("RESULT", "MID")),
            6,
            "in a cycle",
            False,
        ),
    ],
)
def test_an_ensembles_mistake_is_diagnosed(server, changes, line, words, is_fixed):
    folder = pipeline(server.repository, with_changes(ENSEMBLE, *changes))
    with pytest.raises(WorkbenchError):
        server.load("e")
    report = diagnose(folder)
    assert [each.line for each in errors(report) if words in each.message] == [line]
    assert server["e"].doctor().findings == report.findings
    assert report.fix().ok == is_fixed
    if is_fixed:
        assert (folder / "config.pbtxt").read_text() == ENSEMBLE
        assert server.load("e").state == "READY"


def test_a_repository_is_mended_member_and_ensemble_alike(server):
    pipeline(server.repository, ENSEMBLE).joinpath("1").rmdir()
    store(server.repository, {"m/config.pbtxt": with_changes(CONFIG, '"pixels"', '"x"')})
    report = diagnose(server.repository)
    assert "depends on 'm', which does not load" in repr(report)
    assert report.fix().findings == []
    assert server.load("e").state == "READY"
    assert (server.repository / "e/config.pbtxt").read_text() == ENSEMBLE


def test_ensembles_in_a_circle_are_named(tmp_path):
    pipeline(tmp_path, ENSEMBLE)
    store(tmp_path, {"m/config.pbtxt": with_changes(ENSEMBLE, '"m"', '"e"')})
    assert "circle: e -> m -> e" in repr(diagnose(tmp_path / "e"))


def test_public_configs_get_no_false_error(shared, tmp_path):
    flagged = {each.file.name.split("__")[-2] for each in errors(diagnose(shared / "configs"))}
    assert flagged == {"whisper", "preprocess", "postprocess", "decoupled_cache"}
    for name, text in public_configs(shared).items():
        *parents, model, file = name.replace("/", "__").split("__")
        store(tmp_path.joinpath("__".join(parents), model), {file: text, "1": None})
    causes = ("is empty", "no such model", "label file", "differs from the model's folder")
    for repository in tmp_path.iterdir():
        for each in errors(diagnose(repository)):
            assert each.file.parent.name in flagged or any(c in each.message for c in causes), each
