"""Files that no backend reads, and folders that are no repository."""

import io
import pickle
import re
import shlex
import zipfile

import numpy as np
import pytest

import workbench as wb
from tests.models.doctor.patients import PYTHON, diagnose, errors, onnx_model, store
from workbench._base.errors import WorkbenchError
from workbench._base.tensorflow import import_tensorflow
from workbench._cli import main

PORTS = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}


def archive(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as opened:
        for name in names:
            opened.writestr(name, "x")
    return buffer.getvalue()


FILES = {
    "net.keras": (archive("config.json", "model.weights.h5"), "Keras file.*workbench convert"),
    "net.h5": (b"\x89HDF\r\n\x1a\n model_config", "Keras file.*workbench convert"),
    "net.weights.h5": (b"\x89HDF\r\n\x1a\n", "weights, without.*load_weights"),
    "net.pt": (archive("net/data.pkl", "net/data/0"), "torch.save.*torch.jit.save"),
    "net.pth": (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "torch.save"),
    "net.tflite": (b"\x1c\0\0\0TFL3", "TensorFlow Lite.*tf2onnx"),
    "net.safetensors": (b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors.*server.add"),
    "net.pickle": (pickle.dumps({"weights": [1.0]}), "pickle"),
    "net.zip": (archive("net/saved_model.pb"), "archive; unpack"),
    "net.onnx": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "net.bin": (b"\n<!DOCTYPE html>", "web page"),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with wb.serve(tmp_path_factory.mktemp("formats"), **PORTS) as server:
        yield server


def refusal(server, name):
    with pytest.raises(WorkbenchError) as failure:
        server.load(name)
    return str(failure.value)


@pytest.mark.parametrize("renamed", ["", "model.onnx", "model.savedmodel", "model.pt"])
@pytest.mark.parametrize("file", FILES)
def test_a_file_is_known_by_its_content(served, file, renamed):
    content, words = FILES[file]
    name = f"{file}-{renamed}"
    folder = store(served.repository / name, {f"1/{renamed or file}": content})
    assert re.search(words, refusal(served, name))
    [finding] = errors(diagnose(folder))
    assert re.search(words, finding.message)
    assert finding.message.partition("run: ")[2] == refusal(served, name).partition("run: ")[2]
    assert not finding.fixes  # no name would make it load


@pytest.mark.parametrize(
    ("parts", "words"), [("index", "weights but no graph"), ("meta", "workbench convert")]
)
def test_a_checkpoint_is_converted_only_if_it_has_a_graph(served, parts, words):
    files = {f"1/net.{part}": "x" for part in ("data-00000-of-00001", "index", parts)}
    store(served.repository / parts, files)
    assert words in refusal(served, parts)


def test_a_model_under_another_kinds_name_loads_once_it_is_renamed(served):
    folder = store(served.repository / "renamed", {"1/model.savedmodel": onnx_model()})
    assert re.search(r"is an ONNX model.*rename it to model\.onnx", refusal(served, "renamed"))
    (folder / "1/model.savedmodel").rename(folder / "1/model.onnx")
    assert served.load("renamed").state == "READY"


@pytest.mark.parametrize(
    ("name", "files", "words"),
    [
        ("no_code", {"1/weights.pt": FILES["net.pt"][0]}, "model.py"),
        ("no_version", {"env.tar.gz": b"\x1f\x8b\x08"}, "no version folder"),
    ],
)
def test_a_python_models_own_files_are_not_blamed(served, name, files, words):
    store(served.repository / name, {"config.pbtxt": 'backend: "python"'} | files)
    assert words in refusal(served, name)


@pytest.mark.slow
def test_the_advised_conversion_gives_the_keras_models_answers(served):
    import_tensorflow()
    import keras

    net = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, name="y")])
    version = store(served.repository / "a b", {"1": None}) / "1"
    net.save(version / "model.keras")
    (version / "model.keras").rename(version / "model.onnx")
    advice = re.search(r"rename it to (\S+), then run: workbench (.*)", refusal(served, "a b"))
    (version / "model.onnx").rename(version / advice[1])
    assert main(shlex.split(advice[2])) == 0
    x = np.ones((2, 5), np.float32)
    np.testing.assert_allclose(served.load("a b").infer(x)["y"], net(x), atol=1e-5)


@pytest.mark.parametrize("below", ["models", "project/models"])
def test_a_folder_above_the_repository_points_to_it(tmp_path, capsys, below):
    store(tmp_path / below, {"m/1/model.py": PYTHON, "m/config.pbtxt": 'backend: "python"'})
    with wb.serve(tmp_path, **PORTS) as server:
        [name] = server
        assert f"serve {tmp_path / below} instead" in server[name].reason
        [finding] = server[name].doctor().findings
        assert "is a model repository" in finding.message
    main(["doctor", str(tmp_path)])
    assert f"{below}: warning: this is the model repository" in capsys.readouterr().out


def test_a_models_folder_points_to_its_repository(tmp_path):
    store(tmp_path, {"m/1/model.onnx": onnx_model()})
    with wb.serve(tmp_path / "m", **PORTS) as server:
        assert server["1"].reason.endswith(f"not a repository; serve {tmp_path}")


def test_a_model_with_a_number_for_a_name_is_still_told_of_its_version(tmp_path):
    store(tmp_path, {"m/1/model.onnx": onnx_model(), "2024": None})
    with wb.serve(tmp_path, **PORTS) as server:
        assert "has no version folder" in server["2024"].reason
