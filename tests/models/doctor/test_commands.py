import json
import subprocess
import sys

import pytest

from tests.models.doctor.patients import CONFIG, PYTHON, diagnose, onnx_model, store, with_changes
from workbench._cli import main
from workbench._models.doctor import Depth
from workbench._models.doctor.editor import completed_lines
from workbench._triton.config import parse


def test_json_is_all_that_is_printed_and_the_exit_code_follows_errors(tmp_path, capfd):
    text = with_changes(CONFIG, "onnxruntime", "python", "[ 4 ]", "[ 4, 9 ]")
    store(tmp_path, {"m/config.pbtxt": text, "m/1/model.py": "print('noise')\n" + PYTHON})
    assert main(["doctor", str(tmp_path), "--json"]) == 1
    report = json.loads(capfd.readouterr().out)
    [finding] = report["findings"]
    assert (report["format_version"], report["ok"]) == (1, False)
    assert (finding["file"], finding["line"]) == (str(tmp_path / "m/config.pbtxt"), 20)
    assert [fix["certain"] for fix in finding["fixes"]] == [True, False]

    assert main(["doctor", str(tmp_path), "--fix"]) == 0
    printed = capfd.readouterr().out
    assert "fixed: remove the size 9" in printed
    assert "+  preferred_batch_size: [ 4 ]" in printed


@pytest.mark.parametrize(
    ("name", "words"),
    [("absent", "there is no"), ("empty", "holds no model"), ("a.onnx", "workbench inspect")],
)
def test_a_path_that_is_no_model_is_explained(tmp_path, capsys, name, words):
    store(tmp_path, {"empty": None, "a.onnx": ""})
    assert main(["doctor", str(tmp_path / name)]) == 1
    assert words in capsys.readouterr().err
    assert main(["doctor", str(tmp_path / name), "--json"]) == 1
    assert words in json.loads(capsys.readouterr().out)["findings"][0]["message"]


def test_a_member_of_an_ensemble_is_tried_again_only_after_a_change(tmp_path):
    runs = tmp_path / "runs"
    code = f"open({str(runs)!r}, 'a').write('.')\n{PYTHON}"
    config = with_changes(CONFIG, "onnxruntime", "python")
    tensors = parse(config)
    [given], [answer] = tensors.input, tensors.output
    ensemble = f"""platform: "ensemble" max_batch_size: 1 input {{ {given} }} output {{ {answer} }}
    ensemble_scheduling {{ step {{ model_name: "m" model_version: -1
      input_map {{ key: "{given.name}" value: "{given.name}" }}
      output_map {{ key: "{answer.name}" value: "{answer.name}" }} }} }}"""
    files = {"m/config.pbtxt": config, "m/1/model.py": code, "e/config.pbtxt": ensemble}
    models = store(tmp_path / "models", files | {"e/1": None})
    report = diagnose(models, Depth.IMPORT)
    assert (report.ok, runs.read_text()) == (True, ".")
    (models / "m/1/model.py").write_text("import absent_module")
    assert {each.file.parts[-2] for each in report.fix().findings} == {"e", "1"}


def test_a_lone_config_needs_no_framework(tmp_path):
    text = 'platform: "tensorflow_savedmodel" instance_group { kind: KIND_GPU }'
    store(tmp_path, {"a.pbtxt": text})
    program = (
        "import sys; from workbench._cli import main; code = main(['doctor', sys.argv[1]]); "
        "assert not {'tensorflow', 'onnxruntime', 'onnx', 'workbench._api'} & set(sys.modules); "
        "sys.exit(code)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.pbtxt"], check=True)


@pytest.mark.parametrize(("first", "size"), [("N", 32), (1, 0)])
def test_inspect_writes_a_config_that_loads_and_overwrites_nothing(server, capsys, first, size):
    folder = store(server.repository / "m", {"1/net.onnx": onnx_model(first)})
    assert main(["inspect", str(folder / "1/net.onnx")]) == 0
    printed = capsys.readouterr().out
    assert f"pixels  TYPE_FP32  [{-1 if size else 1},3]" in printed
    assert main(["inspect", str(folder), "-o", str(folder)]) == 0
    assert parse(server["m"].config_text) == parse(printed)
    assert server.load("m").config["max_batch_size"] == size
    assert server["m"].doctor().findings == []

    store(folder, {"config.pbtxt": "# mine"})
    assert main(["inspect", str(folder), "-o", str(folder)]) == 1
    assert server["m"].config_text == "# mine"
    assert main(["inspect", str(folder / "config.pbtxt")]) == 1
    assert "is neither a model file" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["doctor {}", "inspect {}", "convert {} m", "export out --model-repository={}"]
)
def test_a_path_under_an_unknown_users_home_is_only_a_missing_path(line, capsys):
    assert main(line.format("~models/m").split()) == 1
    assert "~models/m" in capsys.readouterr().err


def test_a_savedmodel_is_inspected_and_moved_into_its_folder(server, capsys):
    from workbench._base.tensorflow import import_tensorflow

    tf = import_tensorflow()
    spec = tf.TensorSpec([None, 3], name="pixels")
    double = tf.function(lambda pixels: {"scores": 2 * pixels}, input_signature=[spec])
    folder = server.repository / "m"
    tf.saved_model.save(tf.Module(), str(folder / "1"), signatures=double)
    assert main(["doctor", str(folder), "--fix"]) == 0
    assert "move the SavedModel's files into 1/model.savedmodel" in capsys.readouterr().out
    assert (folder / "1/saved_model.pb").exists()  # TensorFlow Serving may be reading it
    report = diagnose(folder, Depth.PLAN)
    report.fix(next(each for each in report.findings if "Serving" in each.message).fixes[0])
    assert main(["inspect", str(folder / "1/model.savedmodel"), "-o", str(folder)]) == 0
    assert server.load("m").infer([[1, 2, 3]])["scores"].tolist() == [[2, 4, 6]]


def test_the_completed_config_marks_what_was_not_written():
    written = parse('input { name: "x" } instance_group { kind: KIND_GPU }')
    served = parse('input { name: "x" dims: 3 } instance_group { kind: KIND_CPU count: 2 }')
    marked = {line.strip(): origin for line, origin in completed_lines(written, served) if origin}
    assert marked == {"dims: [ 3 ]": "model", "kind: KIND_CPU": "changed", "count: 2": "default"}
