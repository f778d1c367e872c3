import pytest

from workbench._base.tensorflow import import_tensorflow
from workbench._models.repository import Repository


@pytest.fixture(scope="session")
def keras():
    import_tensorflow()
    import keras

    return keras


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    return Repository(tmp_path / "models").model("m")
