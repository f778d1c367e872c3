"""Each `workbench` command in the pages runs as it is written, on its default ports."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.docs import shell
from tests.docs.pages import CHECKOUT, PAGES, blocks, code_spans
from tests.server.runtime.models import scaling, write_onnx
from workbench import mnist

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SERVE = "workbench serve --model-repository model_repository"
ASK = "curl -sSf localhost:8000/v2/models/mnist/ready"
# What stands in for each capitalised word of a command in a sentence.
EXAMPLES = {
    "lab [DIR]": "lab",
    "lab DIR": "lab course",
    "--model-repository DIR": "--model-repository model_repository",
    "--model_base_path DIR": "--model_base_path models/m",
    "SOURCE MODEL": "model.h5 models/new",
    "-m MODEL": "-m mnist",
    "verify DIR URL": "verify production localhost:8000",
    "export DIR": "export production",
    "--model-repository MODELS": "--model-repository model_repository",
    "MODEL_FOLDER --concurrency N": "models/mnist --concurrency 4",
    "PATH [--fix] [--json] [--load]": "models --fix --json --load",
    "doctor PATH": "doctor models",
    "FILE": "models/m/1/model.onnx",
}
# A command's name or a flag, where the sentence gives no whole command.
MENTIONS = re.compile(
    r"workbench (serve|convert|doctor|inspect|perf|perf -u \S+|serve --[\w-]+=\w+)"
)
EXTRAS = {"paddlecls": ("paddle",), "workbench ray": ("ray",)}


def scripts():
    """Each shell block that uses the command or its server, and each command in a sentence."""
    for page in PAGES.values():
        for block in blocks(page, "sh", "console"):
            lines = block.replace("\\\n", " ").splitlines()
            if lines[0].startswith("$ "):  # the other lines are output
                lines = [line[2:] for line in lines if line.startswith("$ ")]
            if any(line.startswith(("workbench ", "curl ")) for line in lines):
                yield "\n".join(line for line in lines if not line.startswith("pip "))
        for span in code_spans(page):
            if span.startswith("workbench ") and not MENTIONS.fullmatch(span):
                for words, example in EXAMPLES.items():
                    span = span.replace(words, example)
                yield span


def marked(script):
    marks = [pytest.mark.extra(*extra) for words, extra in EXTRAS.items() if words in script]
    first = next(line for line in script.splitlines() if line.startswith(("workbench", "curl")))
    return pytest.param(script, marks=marks, id=first[:70])


def write_sources(folder):
    """The files that the page on converting takes its reader to have."""
    import keras
    import tensorflow.compat.v1 as tf

    keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]).save(folder / "model.h5")
    with tf.Graph().as_default() as graph:
        tf.identity(2 * tf.placeholder(tf.float32, [None, 4], "input"), "output")
        (folder / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with tf.Graph().as_default(), tf.Session() as session:
        image = tf.placeholder(tf.float32, [None, 4], "image")
        keep = tf.placeholder(tf.float32, [], "keep_prob")
        tf.identity(image * keep * tf.Variable(2.0), "logits")
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(folder / "model/cifar.ckpt"))


def furnish(folder, script):
    """A clone in which the reader has the folders and files that the pages name."""
    shutil.copytree(CHECKOUT / "examples", folder / "examples")
    for name in ("model_repository", "workbench-models", "models"):
        shutil.copytree(CHECKOUT / "model_repository", folder / name)
    write_onnx(folder / "models", "m", scaling(2), None)
    if "--model_base_path=./models/" in script:
        shutil.rmtree(folder / "models")
        shutil.copytree(CHECKOUT / "model_repository/mnist/1/model.savedmodel", folder / "models/1")
    seven = Image.fromarray((255 * mnist.sample(8)[7, ..., 0]).astype("uint8"))
    seven.save(folder / "digit.png")
    seven.convert("RGB").save(folder / "photo.jpg")
    if "workbench convert" in script:
        write_sources(folder)


@pytest.mark.parametrize("script", list(map(marked, dict.fromkeys(scripts()))))
def test_it_runs_as_written(script, tmp_path):
    if why := shell.why_not_isolated():
        pytest.skip(why)
    furnish(tmp_path, script)
    lines = script.replace("/tmp/", f"{tmp_path}/").splitlines()
    if script.startswith(("curl", "workbench perf")):
        lines.insert(0, SERVE)
    elif script.startswith("workbench verify"):
        export = "workbench export production --model-repository model_repository --model add_sub"
        lines[:0] = [export, SERVE]
    elif re.fullmatch(r"workbench serve --model-repository.model_repository", script):
        lines.append(ASK)
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "BROWSER": "true",
    }
    printed = shell.run(lines, tmp_path, variables)
    assert "Traceback" not in printed
    assert '"error"' not in printed  # curl succeeds whatever the answer
