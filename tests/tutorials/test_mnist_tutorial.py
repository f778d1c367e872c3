"""The public MNIST tutorial's network, config, client and curl lines, read from its text."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from workbench._base.tensorflow import import_tensorflow


@pytest.fixture(scope="module")
def between(shared):
    text = (shared / "tutorials/mnist-on-triton.txt").read_text()

    def between(start, end):
        return text[text.index(start) : text.index(end, text.index(start)) if end else None]

    return between


@pytest.fixture(scope="module")
def served(between, tmp_path_factory):
    names = {"tf": import_tensorflow()}
    with pytest.warns(UserWarning, match="input_shape"):
        exec(as_python(between("model = tf.keras.models.Sequential", "model.summary()")), names)
    digits = wb.mnist.load("packaged")
    names["model"].fit(digits.train_images, digits.train_labels, epochs=3, verbose=0)
    repository = tmp_path_factory.mktemp("repository")
    (repository / "mnist").mkdir()
    pasted = between('name: "mnist"', "運行 Triton")
    assert "\N{NO-BREAK SPACE}" in pasted
    (repository / "mnist/config.pbtxt").write_text(pasted)
    with wb.serve(repository, http_port=0, grpc_port=0, metrics_port=0) as server:
        assert server.add("mnist", names["model"]).config_text == pasted
        yield server


def as_python(pasted):
    """The web page indents with no-break spaces, which Python itself refuses."""
    return pasted.replace("\N{NO-BREAK SPACE}", " ")


def on_our_ports(text, server):
    for usual, url in (("8000", server.http_url), ("8001", server.grpc_url)):
        text = text.replace(f"localhost:{usual}", url.replace("127.0.0.1", "localhost"))
    return text


def test_the_config_is_served_as_written(served):
    config = served["mnist"].config
    assert config["dynamic_batching"]["preferred_batch_size"] == [4, 8]
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 100
    assert (config["max_batch_size"], config["instance_group"][0]["count"]) == (32, 2)


def test_client_py(between, served, tmp_path):
    client = as_python(between("from PIL import Image", "$ docker run -it"))
    (tmp_path / "client.py").write_text(on_our_ports(client, served))
    seven = np.uint8(wb.mnist.sample(8)[7, :, :, 0] * 255)
    Image.fromarray(seven).resize((112, 112)).save(tmp_path / "input.jpg")
    printed = subprocess.check_output([sys.executable, "client.py"], cwd=tmp_path, text=True)
    assert printed == "7\n"


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_curl_lines(between, served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The script's first lines download MNIST; it is given digits instead.
    script = as_python(between("idx = 1", "$ python mnist_image.py"))
    exec(script, {"np": np, "X_train": wb.mnist.sample(2).astype(float), "y_train": [0, 1]})
    lines = re.findall(r"^\$ (curl .*)$", between("$ sudo apt-get", None), re.MULTILINE)
    metadata, answer = (
        json.loads(subprocess.check_output(on_our_ports(line, served), shell=True))
        for line in lines
    )
    assert metadata == {
        "name": "mnist",
        "versions": ["1"],
        "platform": "tensorflow_savedmodel",
        "inputs": [{"name": "flatten_input", "datatype": "FP32", "shape": [-1, 28, 28, 1]}],
        "outputs": [{"name": "dense_1", "datatype": "FP32", "shape": [-1, 10]}],
    }
    assert np.argmax(answer["outputs"][0]["data"]) == 1
