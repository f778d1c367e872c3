"""EXECUTION_ENV_PATH, with a virtual environment that holds NumPy and nothing else."""

import gc
import json
import tarfile
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.models.python_backend.models import NUMBERS, ask, eventually, number, serve, write

REPORTER = """
import importlib.util, json, os, sys

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        assert not importlib.util.find_spec("pytest")
        config.add_input({"name": "X", "data_type": "TYPE_BF16", "dims": [2]})
        config.add_output({"name": "Y", "data_type": "TYPE_BF16", "dims": [2]})
        config.add_output({"name": "FACTS", "data_type": "TYPE_STRING", "dims": [1]})
        return config

    def execute(self, requests):
        names = ["numpy", "pytest", "ml_dtypes", "wire", "tests"]
        facts = {
            "prefix": sys.prefix,
            "found": [name for name in names if importlib.util.find_spec(name)],
            "activated": os.environ.get("ACTIVATED"),
        }
        x = pb.get_input_tensor_by_name(requests[0], "X")
        told = pb.Tensor("FACTS", np.array([json.dumps(facts)], object))
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("Y", x), told])]
"""
DOUBLER = """
class TritonPythonModel:
    def execute(self, requests):
        x = pb.get_input_tensor_by_name(requests[0], "X").as_numpy()
        return [pb.InferenceResponse([pb.Tensor("Y", 2 * x)])]
"""


def naming(path):
    return f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{path}" }} }}\n'


def make_environment(folder, with_numpy=True):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for part in Path(np.__file__).parents[1].glob("numpy*") if with_numpy else ():
        (packages / part.name).symlink_to(part)
    return folder


def pack(folder, archive, mark):
    (folder / "bin/activate").write_text(f"export ACTIVATED={mark}$#\n")
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(folder, ".")


def facts_of(server, name):
    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    outputs = ask(server, name, {"X": x}).outputs
    assert outputs["Y"].tolist() == [1.5, -2]
    return json.loads(outputs["FACTS"].item())


def test_a_model_sees_its_own_packages_and_none_of_the_servers(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(pytest.__file__).parents[1]))
    folder = make_environment(tmp_path / "my env; $HOME")
    (folder / "bin/activate").unlink()  # a conda environment has none
    model = serve(server, "own", REPORTER, naming(folder))
    assert facts_of(server, "own") == {"prefix": str(folder), "found": ["numpy"], "activated": None}
    assert model.notices == []


def test_an_archive_is_unpacked_once_and_again_when_it_changes(server, tmp_path):
    folder = make_environment(tmp_path / "env")
    archive = server.repository / "packed/env.tar.gz"
    pack(folder, archive, "first")
    model = serve(server, "packed", REPORTER, naming("$$TRITON_MODEL_DIRECTORY/env.tar.gz"))
    first = facts_of(server, "packed")
    assert first["activated"] == "first0"
    model.configure(instance_count=2)
    assert {facts_of(server, "packed")["prefix"] for _ in range(4)} == {first["prefix"]}

    pack(folder, archive, "second")
    server.load("packed")
    assert facts_of(server, "packed")["activated"] == "second0"
    eventually(lambda: gc.collect() >= 0 and not Path(first["prefix"]).exists())


def test_a_wrong_environment_is_named_and_the_old_model_goes_on(server, tmp_path):
    serve(server, "wrong", DOUBLER)
    (tmp_path / "cut.tar.gz").write_bytes(b"\x1f\x8b\x08" + bytes(40))
    bare = make_environment(tmp_path / "bare", with_numpy=False)
    causes = {
        tmp_path / "gone": r"config.pbtxt.*5.*gone, which does not exist",
        tmp_path: "has no working bin/python",
        tmp_path / "cut.tar.gz": "cannot be unpacked",
        bare: "has no NumPy; install numpy in it",
    }
    for path, cause in causes.items():
        write(server.repository, "wrong", DOUBLER, NUMBERS + naming(path))
        with pytest.raises(wb.WorkbenchError, match=cause):
            server.load("wrong")
        assert number(ask(server, "wrong", 4)) == 8
