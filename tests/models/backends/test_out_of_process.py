from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from tests.models.backends.fragile import Fragile
from tests.server.protocol.rig import eventually
from workbench._base.errors import LoadError, ModelError, RequestError
from workbench._models.backends.base import ModelSource, NoHost, Placement
from workbench._models.backends.python.backend import PythonBackend
from workbench._triton.config import parse

BACKEND = Fragile(PythonBackend(NoHost()))
CONFIG = parse('name: "m" default_model_filename: "f" instance_group { name: "m" }')


def test_a_crash_while_the_file_is_read_is_a_load_error(tmp_path):
    with pytest.raises(LoadError, match="was ended by signal 11"):
        BACKEND.describe(ModelSource(tmp_path, 1, CONFIG))


def test_errors_keep_their_kind_and_an_interrupted_instance_serves_on(tmp_path):
    with closing(BACKEND.load(ModelSource(tmp_path, 1, CONFIG), Placement("m_0"))) as instance:

        def run(x):
            return instance.execute({"x": np.array([x])})["y"].tolist()

        with pytest.raises(RequestError, match=r"^not one$"):
            run(1)
        with pytest.raises(ModelError, match="ZeroDivisionError"):
            run(0)
        with ThreadPoolExecutor() as pool:
            hung = pool.submit(run, 2)
            eventually(instance._child._serving._calling.locked)
            assert instance.interrupt("it took too long")
            with pytest.raises(ModelError, match="because it took too long"):
                hung.result()
        assert run(3) == [4]
