"""`workbench serve` with TensorFlow Serving's flags."""

import argparse
import json
import shutil
from pathlib import Path

import pytest

from tests.server.protocol.rig import eventually, onnx_doubler
from tests.server.v1.command import serving
from workbench._base.errors import WorkbenchError
from workbench._cli import main, serve, serve_flags
from workbench._models.repository.base_paths import BasePath, LinkedRepository, read_model_list
from workbench._triton.config import parse

TEXT = """model_config_list {
  # The first one.
  config {
    name: 'one'
    base_path: "/models/caf\\303\\251"
    model_platform: "tensorflow"
    model_version_policy { specific { versions: 1 versions: 42 } }
    version_labels { key: "stable" value: 1 }
  },
  config: { name: "two", base_path: "/models/" "two" }
}
"""
JSON = """{
  "model_config_list": [
    {"name": "one", "base_path": "/models/café", "platform": "tensorflow"}
  ]
}
"""


def store(folder):
    folder.mkdir(parents=True)
    (folder / "model.onnx").write_bytes(onnx_doubler())


@pytest.mark.slow
def test_a_base_path_is_served_as_default_and_followed(tmp_path):
    store(tmp_path / "versions/00000123")
    with serving(tmp_path, "--model_base_path=./versions/", "--port=0") as server:

        def detail():
            return server.call("GET", "/v1/models/default").json

        assert server.call("POST", "/", {"data": {"x": [[1, 2, 3]]}}).json == {"y": [[2, 4, 6]]}
        assert detail()["model_base_path"] == str(tmp_path / "versions")
        assert server.call("GET", "/v2/models/default/config").json["max_batch_size"] == 0
        store(tmp_path / "versions/124")
        eventually(lambda: detail()["model_version_list"] == ["123", "124"])
        shutil.rmtree(tmp_path / "versions/00000123")
        eventually(lambda: detail()["model_version_list"] == ["124"])
    assert server.process.returncode == 0
    assert [path.name for path in (tmp_path / "versions").rglob("*")] == ["124", "model.onnx"]


@pytest.mark.slow
def test_a_load_error_names_the_given_path_on_every_route(tmp_path):
    store(tmp_path / "versions/007")
    (file := tmp_path / "versions/007/model.onnx").write_text("cut")
    flags = ("--model_base_path=versions", "--port=0", "--exit-on-error=false")
    with serving(tmp_path, *flags) as server:
        answers = [
            server.call("GET", "/v1/models/default"),
            server.call("POST", "/v2/repository/index", {}),
            server.call("GET", "/v2/models/default"),
        ]
    for text in (server.output, *(answer.body.decode() for answer in answers)):
        assert f"{file} is cut short" in text
        assert "workbench-links" not in text


@pytest.mark.slow
def test_a_model_list_is_served_with_its_policies(tmp_path):
    for version in "123":
        store(tmp_path / "versions" / version)
    (tmp_path / "models.config").write_text(
        """model_config_list {
          config { name: "newest" base_path: "versions" }
          config { name: "file" base_path: "versions/1/model.onnx" }
          config {
            name: "some" base_path: "versions"
            model_version_policy { specific { versions: 1 versions: 2 } }
          }
        }"""
    )
    with serving(tmp_path, "--model_config_file", "models.config", "--rest_api_port=0") as server:
        listed = server.call("GET", "/v1/models").json
    assert {each["model_name"]: each["model_version_list"] for each in listed} == {
        "newest": ["3"],
        "file": ["1"],
        "some": ["1", "2"],
    }


@pytest.mark.parametrize(
    ("flags", "ports", "size"),
    [
        ("", (8500, 8001), 0),
        ("--port 9000 --enable_batching=false", (9000, 8001), 0),
        ("--http-port=8000 --backend-config=default-max-batch-size=5", (8000, 8001), 5),
        ("--rest_api_port=8501 --port=8500 --enable_batching", (8501, 8500), 64),
    ],
)
def test_the_flags_become_tritonservers(flags, ports, size):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    args = parser.parse_args(flags.split())
    serve_flags.translate_tf_serving_flags(args, has_base_paths=True)
    network = serve_flags.with_spare_ports(serve_flags.network_options(args))
    options = serve_flags.runtime_options(args, [])
    assert (network.http.port, network.grpc.port) == ports
    assert (network.http.or_any_free, network.grpc.or_any_free) == (False, ports[1] == 8001)
    assert (options.poll_seconds, options.autofill("tensorflow").max_batch_size) == (1, size)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("", "say what to serve"),
        ("--model_name=m", "give that too"),
        ("--model_base_path=absent", "there is no"),
        ("--model_base_path=models/m/1", "one SavedModel, not a folder of versions; name"),
        ("--model_base_path=models", "--model-repository"),
        ("--model_base_path=s3://bucket/m", "copy it here first"),
        ("--model_base_path=models/m --model_name=../m", "cannot be a model's name"),
        ("--model_config_file=absent", "cannot read"),
    ],
)
def test_a_wrong_start_is_explained(tmp_path, monkeypatch, capsys, flags, phrase):
    (tmp_path / "models/m/1").mkdir(parents=True)
    (tmp_path / "models/m/1/saved_model.pb").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # or later tests could not be interrupted
    assert main(["serve", "--port=0", *flags.split()]) == 1
    assert phrase in capsys.readouterr().err


def test_links_keep_the_folders_own_config_and_take_a_single_file(tmp_path):
    base, links = tmp_path / "base", tmp_path / "links"
    store(base / "1")
    (base / "2").mkdir()
    (base / "labels.txt").touch()
    (base / "config.pbtxt").write_text('name: "base" version_policy { latest { num_versions: 2 } }')
    models = [
        BasePath("m", base, {"all": {}}),
        BasePath("file", base / "1/model.onnx", {"all": {}}),
    ]
    LinkedRepository(links, models).refresh()
    assert sorted(path.name for path in (links / "m").iterdir()) == [
        "1",
        "config.pbtxt",
        "labels.txt",
    ]
    expected = parse("version_policy { latest { num_versions: 2 } }")
    assert parse((links / "m/config.pbtxt").read_text()) == expected
    assert (links / "file/1/model.onnx").read_bytes() == onnx_doubler()


def test_a_single_file_brings_its_weights(tmp_path):
    for name in ("net[1].xml", "net[1].bin", "other.bin"):
        (tmp_path / name).touch()
    LinkedRepository(tmp_path / "links", [BasePath("m", tmp_path / "net[1].xml", {})]).refresh()
    assert {path.name for path in (tmp_path / "links/m/1").iterdir()} == {
        "net[1].xml",
        "net[1].bin",
    }


@pytest.mark.slow
def test_a_load_error_names_the_users_own_file(tmp_path):
    store(tmp_path / "versions/007")
    (file := tmp_path / "versions/007/model.onnx").write_text("not a model")
    with serving(tmp_path, "--model_base_path=versions", "--port=0") as server:
        assert server.process.wait() == 1
    assert server.output.count(f"{file} is cut short") == 2  # in the log and in the table
    assert "workbench-links" not in server.output


def read(tmp_path, text):
    (tmp_path / "models.config").write_bytes(text.encode())
    return read_model_list(tmp_path / "models.config")


@pytest.mark.parametrize(
    "saved",
    [str, lambda t: "\ufeff" + t.replace("\n", "\r\n"), lambda t: t.replace("  ", "\xa0\t")],
    ids=["clean", "windows", "pasted"],
)
def test_both_kinds_of_model_list(tmp_path, saved):
    one = Path("/models/café")
    assert read(tmp_path, saved(JSON)) == ([BasePath("one", one, {"all": {}})], [])
    assert read(tmp_path, saved(TEXT)) == (
        [
            BasePath("one", one, {"specific": {"versions": [1, 42]}}),
            BasePath("two", Path("/models/two"), {"latest": {"num_versions": 1}}),
        ],
        ["version_labels in models.config"],
    )


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "needs a model_config_list"),
        (TEXT.replace("base_path", "basepath"), "did you mean 'base_path'"),
        (TEXT.replace('"two",', '"one",'), "'one' twice"),
        (TEXT.replace("'one'", "'one' name: 'b'"), "'name' is given twice"),
        (TEXT.replace("42", "-4"), "model_version_policy of 'one'"),
        (TEXT[:-2], "never closed"),
        (JSON.replace('"}', '",}'), "models.config:3:.*not JSON"),
        (json.dumps({"model_config_list": [{"name": 1, "base_path": "a"}]}), "both in quotes"),
        (JSON.replace("/models/café", "C:\\temp\\new"), "not a folder on this machine"),
    ],
    ids=range(9),
)
def test_a_wrong_model_list_is_explained(tmp_path, text, phrase):
    with pytest.raises(WorkbenchError, match=phrase):
        read(tmp_path, text)
