import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from workbench._base.errors import WorkbenchError
from workbench._models.repository import Repository, copy_missing, select_versions
from workbench._triton.config import parse

needs_permissions = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() == 0, reason="permissions do not bind this user"
)


def make(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(path)


def tree(root):
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*"))


@pytest.fixture
def model(tmp_path):
    return Repository(tmp_path).model("m")


@pytest.fixture
def full_disk(monkeypatch):
    def refuse(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", refuse)


def test_clutter_is_neither_a_model_nor_a_version(tmp_path, model):
    make(tmp_path, ".ipynb_checkpoints/x", "__pycache__/x", ".DS_Store", "README.md", "b/1/x")
    make(model.path, "0/x", "2/x", "10/x", "03/x", "abc/x", "-1/x", "\u0663/x", "7", ".git/x")
    assert Repository(tmp_path).names() == ["b", "m"]
    assert model.versions() == [0, 2, 10]


def test_absent_things_are_empty(tmp_path, model):
    assert Repository(tmp_path / "absent").names() == []
    assert not model.exists
    assert (model.versions(), model.files(), model.read_config()) == ([], [], None)


@pytest.mark.parametrize(
    "name", ["", " ", ".", "..", "../m", "a/b", "a\\b", "/m", ".m", "a\0", "m" * 256, None]
)
def test_a_name_is_one_plain_folder(tmp_path, name):
    with pytest.raises(WorkbenchError, match="cannot be a model's name"):
        Repository(tmp_path).model(name)


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { latest { num_versions: 4 } }", [0, 2, 10]),
        ("version_policy { all { } }", [0, 2, 10]),
        ("version_policy { }", [0, 2, 10]),
        ("version_policy { specific { versions: [10, 5, 0, 0] } }", [0, 10]),
    ],
)
def test_version_policy(policy, versions):
    assert select_versions(parse(policy), [10, 0, 2]) == versions
    assert select_versions(parse(policy), []) == []


def test_files_and_fingerprint(model):
    make(model.path, "1/model.py", "1/data/w", "config.pbtxt")
    before = model.fingerprint(1)
    make(model.path, "1/__pycache__/model.pyc", "1/.ipynb_checkpoints/model.py")
    (model.path / "1/loop").symlink_to(model.path / "1")
    (model.path / "1/dangling").symlink_to("nowhere")
    assert hash(model.fingerprint(1)) == hash(before)
    assert model.files() == [("1/data/w", 8), ("1/model.py", 10), ("config.pbtxt", 12)]
    os.utime(model.path / "1/data/w", ns=(1, 1))
    assert model.fingerprint(1) != before


def test_writing_a_config_keeps_bytes_permissions_and_links(tmp_path, model):
    text = 'name: "m" # é\r\n'
    model.write_config("old")
    kept = model.config_path.rename(tmp_path / "kept.pbtxt")
    kept.chmod(0o640)
    model.config_path.symlink_to(kept)
    model.write_config(text)
    assert kept.read_bytes() == text.encode()
    assert model.read_config() == text
    assert stat.S_IMODE(kept.stat().st_mode) == 0o640
    assert tree(tmp_path) == ["kept.pbtxt", "m", "m/config.pbtxt"]


def test_a_new_model_appears_whole(tmp_path, model):
    with model.new_version() as staged:
        make(staged.path, "model.onnx")
        staged.config = "first"
        assert Repository(tmp_path).names() == []
    assert tree(tmp_path) == ["m", "m/1", "m/1/model.onnx", "m/config.pbtxt"]
    with model.new_version() as staged:
        make(staged.path, "model.onnx")
        assert model.versions() == [1]
    assert (staged.number, staged.path) == (2, model.path / "2")
    assert (model.versions(), model.read_config()) == ([1, 2], "first")


@pytest.mark.parametrize("existing", [(), ("m/1/x",)])
def test_a_failed_export_leaves_nothing(tmp_path, model, existing):
    make(tmp_path, *existing)
    before = tree(tmp_path)
    with pytest.raises(KeyboardInterrupt), model.new_version() as staged:
        make(staged.path, "half")
        staged.config = "new"
        raise KeyboardInterrupt
    assert tree(tmp_path) == before


def test_a_killed_export_is_invisible_and_is_swept_later(tmp_path, model):
    script = (
        "import os, sys; from workbench._models.repository import Repository\n"
        "with Repository(sys.argv[1]).model('m').new_version() as staged:\n"
        "    (staged.path / 'half').touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert Repository(tmp_path).names() == []
    [leftover] = tmp_path.iterdir()
    os.utime(leftover, (0, 0))
    with model.new_version():
        pass
    assert tree(tmp_path) == ["m", "m/1"]


def test_simultaneous_exports_each_get_a_version(model):
    def export(label):
        with model.new_version() as staged:
            (staged.path / "label").write_text(label)
        return (model.path / str(staged.number) / "label").read_text()

    with ThreadPoolExecutor(8) as pool:
        assert "".join(pool.map(export, "abcdefgh")) == "abcdefgh"
    assert model.versions() == list(range(1, 9))


def test_a_full_disk_loses_nothing(tmp_path, model, full_disk):
    make(model.path, "config.pbtxt")
    with pytest.raises(WorkbenchError, match="the disk is full"):
        model.write_config("new")
    with pytest.raises(WorkbenchError, match="the disk is full"), model.new_version() as staged:
        make(staged.path, "model.onnx")
    assert model.read_config() == "config.pbtxt"
    assert tree(tmp_path) == ["m", "m/config.pbtxt"]


@needs_permissions
def test_read_only_files_and_folders_are_explained(model):
    make(model.path, "config.pbtxt")
    model.config_path.chmod(0o444)
    with pytest.raises(WorkbenchError, match="permission"), model.new_version() as staged:
        staged.config = "new"
    assert tree(model.path) == ["config.pbtxt"]
    model.path.chmod(0o555)
    with pytest.raises(WorkbenchError, match="permission"), model.new_version():
        pass
    model.path.chmod(0o755)


def test_copies_are_writable_and_overwrite_nothing(tmp_path):
    source, target = tmp_path / "source", tmp_path / "deep" / "target"
    make(source, "m/config.pbtxt", "m/1/model.onnx", "n/1/model.py", "n/1/__pycache__/x")
    make(target / "m", "config.pbtxt")
    for path in source.rglob("*"):
        path.chmod(0o555)
    assert copy_missing(source, target) == [target / "n/1/model.py"]
    assert (target / "m/config.pbtxt").read_text() == "config.pbtxt"
    assert (target / "n/1/model.py").read_text() == "n/1/model.py"
    assert all(path.stat().st_mode & stat.S_IWUSR for path in target.rglob("*"))
    assert copy_missing(source, target) == []
    for path in source.rglob("*"):
        path.chmod(0o755)
