"""What an export does to the folder that it goes into, and what a failed one does not."""

import numpy as np
import pytest

from tests.models.keras_export.serving import serve
from workbench._base.errors import ConflictError, LoadError, WorkbenchError
from workbench._models.adding.importers.keras import KerasImporter
from workbench._models.adding.sources import export_keras
from workbench._models.backends.tensorflow.savedmodel import SavedModelBackend
from workbench._models.repository import ModelFolder
from workbench._triton.config import ConfigError, parse

CONFIG = (
    "# tuned by hand\r\n"
    'platform: "tensorflow_savedmodel"  # for now\r\n'
    "max_batch_size:   8\r\n"
    'input [{ name: "flatten_input" data_type: TYPE_FP32 dims: [2] }]\r\n'
    'output [{ name: "dense_1" data_type: TYPE_FP32 dims: [3] }]\r\n'
)
X = np.float32([[1, 2]])


@pytest.fixture(scope="module")
def model(keras):
    return keras.Sequential([keras.Input((2,), name="features"), keras.layers.Dense(3)])


def configure(folder, text=CONFIG):
    folder.path.mkdir(exist_ok=True)
    folder.config_path.write_bytes(text.encode())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.path.parent.rglob("*")}


def assert_refused(folder, model, error, message, **options):
    before = contents(folder)
    with pytest.raises(error, match=message):
        export_keras(model, folder, **options)
    assert contents(folder) == before


def test_an_edited_config_is_kept_and_so_are_its_names(model, folder):
    configure(folder)
    (folder.path / "9").mkdir()
    exported = export_keras(model, folder)
    assert folder.config_path.read_bytes() == CONFIG.encode()
    assert (exported.version, folder.versions()) == (10, [9, 10])
    assert "'features' is served as 'flatten_input'" in exported.notes[0]
    outputs = serve(folder, exported, {"flatten_input": X})
    np.testing.assert_allclose(outputs["dense_1"], model(X), atol=1e-6)


def test_a_new_format_changes_one_line_and_then_stays(model, folder):
    configure(folder)
    exported = export_keras(model, folder, format="onnx")
    switched = CONFIG.replace("tensorflow_savedmodel", "onnxruntime_onnx")
    assert folder.config_path.read_bytes() == switched.encode()
    assert 'Changed platform to "onnxruntime_onnx" in config.pbtxt.' in exported.notes
    assert (export_keras(model, folder).path / "model.onnx").is_file()


def test_the_configs_file_name_and_signature_are_honoured(model, folder):
    extra = """backend: "tensorflow" default_model_filename: "net"
        parameters {key: "TF_SIGNATURE_DEF" value {string_value: "predict"}}"""
    configure(folder, CONFIG + extra)
    exported = export_keras(model, folder)
    assert (exported.path / "net/saved_model.pb").is_file()
    assert list(serve(folder, exported, {"flatten_input": X})) == ["dense_1"]
    export_keras(model, folder, format="onnx")
    config = parse(folder.read_config())
    assert (config.backend, config.default_model_filename) == ("onnxruntime", "model.onnx")


def test_without_a_config_the_newest_version_gives_format_and_names(model, folder):
    configure(folder)
    export_keras(model, folder, format="onnx")
    folder.config_path.unlink()
    exported = export_keras(model, folder)
    assert (exported.path / "model.onnx").is_file()
    assert list(serve(folder, exported, {"flatten_input": X})) == ["dense_1"]


@pytest.mark.parametrize(
    "line", ['platform: "tensorflow_graphdef"', 'default_model_filename: "frozen.pb"']
)
def test_a_frozen_graphs_config_is_made_to_name_the_savedmodel(model, folder, line):
    configure(folder, f'backend: "tensorflow" {line}')
    exported = export_keras(model, folder)
    config = parse(folder.read_config())
    SavedModelBackend.fill_in(config, exported.path)
    assert config.platform == "tensorflow_savedmodel"
    assert (exported.path / config.default_model_filename / "saved_model.pb").is_file()


def test_a_new_format_may_not_break_a_version_that_is_still_served(model, folder):
    configure(folder, CONFIG + "version_policy { all {} }")
    export_keras(model, folder)
    assert_refused(folder, model, LoadError, "still serves version 1.*Keep the", format="onnx")


def test_a_version_that_the_policy_leaves_out_gets_a_note(model, folder):
    configure(folder, CONFIG + "version_policy { specific { versions: [1] } }")
    (folder.path / "1").mkdir()
    assert "does not serve version 2" in " ".join(export_keras(model, folder).notes)


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("dims: [3]", "dims: [10]", LoadError, r"(?s)pbtxt:5.*FP32 \[-1,3\].*another name"),
        ("FP32 dims: [2]", "INT32 dims: [2]", LoadError, r"(?s)does not fit.*INT32"),
        ("input [", 'input [{name: "b" data_type: TYPE_FP32 dims: 2},', LoadError, "cannot tell"),
        ("max_batch_size:", "max_batch_sise:", ConfigError, "config.pbtxt:3"),
        ("   8", " -4", ConfigError, "config.pbtxt:3"),
        ('platform: "tensorflow_savedmodel"', 'backend: "python"', LoadError, "is a python model"),
        ("   8", ' 8 default_model_filename: "../../x"', ConfigError, "outside the"),
    ],
)
def test_a_config_that_cannot_fit_is_refused(model, folder, old, new, error, message):
    configure(folder, CONFIG.replace(old, new))
    assert_refused(folder, model, error, message)


def test_an_unknown_format_is_refused(model, folder):
    assert_refused(folder, model, WorkbenchError, '"onnx" or "plan", not \'h5\'', format="h5")


def after_writing(monkeypatch, action):
    write = KerasImporter.write

    def write_then_act(*arguments):
        write(*arguments)
        action()

    monkeypatch.setattr(KerasImporter, "write", write_then_act)


@pytest.mark.parametrize("kind", ["savedmodel", "onnx"])
def test_files_that_disagree_with_the_live_model_are_not_published(
    model, folder, monkeypatch, kind
):
    kernel = model.weights[0]
    after_writing(monkeypatch, lambda: kernel.assign(kernel * 1.01))
    assert_refused(folder, model, WorkbenchError, "disagree.*'dense' differs by", format=kind)


def test_nothing_shows_before_the_check_and_an_interrupt_leaves_nothing(model, folder, monkeypatch):
    def interrupt():
        # What a kill at this moment would leave.
        assert (folder.versions(), folder.read_config()) == ([], CONFIG)
        raise KeyboardInterrupt

    configure(folder)
    after_writing(monkeypatch, interrupt)
    assert_refused(folder, model, KeyboardInterrupt, None, format="onnx")


def test_a_config_that_cannot_be_written_takes_its_version_back(model, folder, monkeypatch):
    def fail(self, text):
        raise OSError("No space left on device")

    configure(folder, CONFIG.replace("tensorflow_savedmodel", "onnxruntime_onnx"))
    monkeypatch.setattr(ModelFolder, "write_config", fail)
    assert_refused(folder, model, WorkbenchError, "No space left", format="savedmodel")


def test_a_config_saved_during_the_export_is_not_overwritten(model, folder, monkeypatch):
    after_writing(monkeypatch, lambda: configure(folder))
    with pytest.raises(ConflictError, match="changed meanwhile"):
        export_keras(model, folder)
    assert (folder.versions(), folder.read_config()) == ([], CONFIG)
