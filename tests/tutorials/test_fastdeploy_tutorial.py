"""The Paddle ensemble in examples/, started and asked as FastDeploy's XPU tutorial does."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.cli.test_serve import Serve
from tests.server.protocol.rig import eventually

pytestmark = pytest.mark.extra("paddle")

EXAMPLE = Path(__file__).parents[2] / "examples/paddlecls"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddlecls") / "models"
    subprocess.run([sys.executable, EXAMPLE / "build.py", folder], check=True)
    return folder


def classify_and_log(repository, flags):
    server = Serve(repository, flags)
    with server.process:
        try:
            # It imports Paddle twice and starts two Python models first.
            eventually(lambda: "Started" in server.output or server.process.poll(), seconds=280)
            url = server.url("GRPCInferenceService")
            for label, colour in ((1, "limegreen"), (2, "navy")):
                Image.new("RGB", (50 * label, 70), colour).save(file := repository.parent / "a.jpg")
                command = [sys.executable, EXAMPLE / "client.py", file, url]
                answer = ast.literal_eval(subprocess.check_output(command, text=True))
                assert answer["label_ids"] == [label]
                assert 0.5 < answer["scores"][0] <= 1
        finally:
            server.process.kill()
    ready = re.findall(r"^(\w+) +1 +READY$", server.output, re.M)
    assert ready == ["paddlecls", "postprocess", "preprocess", "runtime"]
    return server.output


def test_the_example_answers_a_grpc_client(built):
    assert "Paddle sees no XPU" in classify_and_log(built, [])


def test_the_tutorials_config_and_flags(shared, built, tmp_path):
    text = (shared / "tutorials/fastdeploy-xpu.txt").read_text()
    xpu = text[text.index("\ninstance_group [") : text.index("\n5. ")]
    tensorrt = text[text.index("# # Number of instances") : text.index("\ninstance_group [")]
    _, _, *flags = shlex.split(re.search(r"^fastdeployserver --model-repo.*", text, re.M)[0])
    repository = shutil.copytree(built, tmp_path / "models")
    config = repository / "runtime/config.pbtxt"
    tensors = config.read_text().partition("# An XPU")[0]

    config.write_text(tensors + xpu)
    output = classify_and_log(repository, flags)
    assert "Paddle runs the model on the CPU" in output
    assert "the parameter" not in output

    config.write_text(tensors + re.sub(r"^# ?", "", tensorrt, flags=re.M))
    assert "the tensorrt accelerator has no effect" in classify_and_log(repository, flags)
