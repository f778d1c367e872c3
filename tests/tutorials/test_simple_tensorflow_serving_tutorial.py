"""The public simple_tensorflow_serving tutorial's scripts and commands, read from its text."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from tests.server.protocol import rig
from tests.server.v1.command import serving
from tests.server.v1.graphs import freeze, session
from tests.server.v1.test_rest import ask
from workbench._cli import main


@pytest.fixture(scope="module")
def text(shared):
    return (shared / "tutorials/simple-tensorflow-serving.txt").read_text().replace("\xa0", " ")


def line(text, start):
    return re.search(f"^{start} .*$", text, re.MULTILINE)[0]


def network(tf):
    inputs = tf.placeholder(tf.float32, [None, 32, 32, 3])
    return inputs, tf.reduce_mean(inputs, [1, 2]) + tf.Variable([1.0, 2.0, 3.0])


def test_saving_serving_and_the_generated_client(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with session() as (tf, opened):
        inputs, outputs = network(tf)
        opened.run(tf.global_variables_initializer())
        script = text[text.index("tf.saved_model.simple_save") : text.index("【TensorFlow】")]
        exec(script, {"tf": tf, "sess": opened, "inputs": inputs, "logitic": outputs})
    (tmp_path / "model").rename("models")  # the page saves to one name and serves the other
    _, *flags = shlex.split(line(text, "simple_tensorflow_serving"))
    with serving(tmp_path, *flags, "--port=0") as server:
        address = server.url("HTTPService").replace("127.0.0.1", "localhost")
        subprocess.run(
            line(text, "curl").replace("localhost:8500", address), shell=True, check=True
        )
        printed = subprocess.check_output([sys.executable, "client.py"])
    assert json.loads(printed) == {"myOutput": [[1, 2, 3]]}


def test_the_pb_script_and_convert_give_the_same_model(text, tmp_path, monkeypatch):
    def build(tf):  # shaped like the page's last listing: one row, of any length
        frames = tf.placeholder(tf.float32, [1, None, 161, 1], name="input")
        tf.reduce_sum(frames[..., 0], 2, keepdims=True, name="output")

    monkeypatch.chdir(tmp_path)
    freeze(tmp_path / "freezed.pb", build)
    script = text[text.index("export_dir =") : text.index("【Keras】")]
    from tensorflow.python.saved_model import signature_constants, tag_constants

    with session() as (tf, _):
        names = {"signature_constants": signature_constants, "tag_constants": tag_constants}
        exec(script, {"tf": tf, **names})
    flags = "--input in=input:0 --output out=output:0 --layout tensorflow-serving"
    assert main(["convert", "freezed.pb", "saved_model", *flags.split()]) == 0
    with rig.start(tmp_path) as server:
        for name in ("saved", "saved_model"):
            body = {"inputs": {"in": np.ones((1, 2, 161, 1)).tolist()}}
            answer = ask(lambda *call: rig.call(server.http_url, *call), f"{name}:predict", body)
            assert answer == {"outputs": [[[161], [161]]]}
    _, *flags = line(text, "saved_model_cli").replace("saved_model/0", "saved_model/1").split()
    command = [sys.executable, "-m", "tensorflow.python.tools.saved_model_cli", *flags]
    listing = subprocess.check_output(command, text=True)
    assert "inputs['in'] tensor_info" in listing
    assert "shape: (1, -1, 161, 1)" in listing


def test_the_checkpoint_script_and_convert_give_the_same_model(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with session() as (tf, opened):
        inputs, outputs = network(tf)
        opened.run(tf.global_variables_initializer())
        opened.run(tf.global_variables()[0].assign([4, 5, 6]))
        tf.train.Saver().save(opened, "./model/cifar.ckpt")
        script = text[text.index("print('TESTING") : text.index(".pb转savedmodel")]
        exec(script, {"tf": tf, "inputs": inputs, "logitic": outputs})
    flags = ["--input", "image", "--output", f"scores={outputs.name}"]
    assert main(["convert", "./model/cifar.ckpt", "converted", *flags]) == 0
    with rig.start(tmp_path) as server:
        for name in ("savedmodel", "converted"):
            body = {"model_name": name, "data": {"image": np.ones((1, 32, 32, 3)).tolist()}}
            assert rig.call(server.http_url, "POST", "/", body).json == {"scores": [[5, 6, 7]]}


def test_a_public_config_for_a_frozen_graph(shared, server):
    def build(tf):
        a, b = (tf.placeholder(tf.string, [None, 16], name=f"INPUT{n}") for n in range(2))
        a, b = (tf.strings.to_number(each, tf.int32) for each in (a, b))
        tf.as_string(a + b, name="OUTPUT0"), tf.as_string(a - b, name="OUTPUT1")

    folder = server.repository / "simple_string"
    freeze(folder / "1/model.graphdef", build)
    [config] = shared.glob("configs/*/tensorflow__simple_string__config.pbtxt")
    (folder / "config.pbtxt").write_bytes(config.read_bytes())
    answer = server.load(folder.name).infer({"INPUT0": [["5"] * 16], "INPUT1": [["3"] * 16]})
    assert (answer["OUTPUT0"][0, 0], answer["OUTPUT1"][0, 0]) == (b"8", b"2")
