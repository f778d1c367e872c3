import os
import subprocess
import sys

import pytest

from tests.server.runtime.models import scaling, write_onnx
from workbench._base.frameworks import importing_frameworks


@pytest.mark.parametrize(
    ("framework", "command"),
    [("tensorflow", ["demo"]), ("onnxruntime", ["inspect", "net/1/model.onnx"])],
)
def test_a_broken_framework_gets_one_line_with_the_fix(framework, command, tmp_path):
    write_onnx(tmp_path, "net", scaling(2))
    (tmp_path / f"{framework}.py").write_text("import math\nmath.gone")
    done = subprocess.run(
        [sys.executable, "-m", "workbench", *command],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    (line,) = done.stderr.splitlines()
    assert f"{framework} cannot be imported (AttributeError: module 'math' has no" in line
    assert f"{sys.executable} -m pip install -e " in line


def test_other_errors_pass_unchanged():
    with pytest.raises(ModuleNotFoundError, match="no_framework"), importing_frameworks():
        import no_framework  # noqa: F401
