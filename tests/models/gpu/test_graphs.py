"""What goes into a build: the ONNX graph, the optimisation profile and the cache's key."""

import os
from dataclasses import replace

import numpy as np
import onnx.parser
import onnx.reference
import pytest

from tests.server.runtime.models import scaling, write_onnx
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.base import ModelSource
from workbench._models.backends.conversion import source_to_onnx
from workbench._models.backends.tensorrt import cache
from workbench._models.backends.tensorrt.backend import _why_unsuited
from workbench._models.backends.tensorrt.settings import BuildSettings
from workbench._triton.config import parse

X = 'input {{ name: "x" data_type: TYPE_{} dims: {} }} '.format


def evaluate(model, **inputs):
    onnx.checker.check_model(model, full_check=True)
    with np.errstate(over="ignore"):
        return onnx.reference.ReferenceEvaluator(model).run(None, inputs)[0]


def test_a_tensorflow_1_model_keeps_its_signatures_names(tmp_path):
    tf = import_tensorflow().compat.v1
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder("float32", [None, 2], "Placeholder_7")
        y = x * tf.Variable(3.0)
        session.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(session, str(tmp_path / "1" / "s"), {"Pixels": x}, {"scores": y})
    config = parse('backend: "tensorflow" default_model_filename: "s"')
    model = source_to_onnx(ModelSource(tmp_path, 1, config))
    assert [output.name for output in model.graph.output] == ["scores"]
    assert evaluate(model, Pixels=np.float32([[1, 2]])).tolist() == [[3, 6]]


@pytest.mark.parametrize(
    ("config", "in_graph", "expected"),
    [
        ("max_batch_size: 8 " + X("FP32", 3), (-1, -1), [(1, 3), (8, 3), (8, 3)]),
        (
            "max_batch_size: 8 dynamic_batching { preferred_batch_size: [2, 4] }" + X("FP32", 3),
            (-1, 3),
            [(1, 3), (4, 3), (8, 3)],
        ),
        (X("FP32", [5, 3]), (-1, 3), [(5, 3)] * 3),
        ("max_batch_size: 8 " + X("FP32", "1 reshape { }"), (-1,), [(1,), (8,), (8,)]),
        ("max_batch_size: 2", (-1, 1), [(1, 1), (2, 1), (2, 1)]),  # a sequence's control input
    ],
)
def test_the_profile_comes_from_the_config(config, in_graph, expected):
    assert list(BuildSettings.of(parse(config), {}).range_of("x", in_graph)) == expected


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (X("STRING", 1), "TensorRT has no BYTES for 'x'"),
        (X("FP32", -1), "input 'x' has an axis of any size"),
        ('platform: "tensorflow_graphdef"', "not GraphDefs"),
    ],
)
def test_a_model_that_tensorrt_cannot_take_is_left_to_its_framework(config, reason):
    assert reason in _why_unsuited(parse(config), BuildSettings.of(parse(config), {}))


def test_the_key_follows_content_options_and_machine_but_not_the_name(tmp_path):
    config = parse('default_model_filename: "model.onnx" max_batch_size: 4')
    recipe = BuildSettings.of(config, {})

    def key(name, factor=2, recipe=recipe, machine=("11.4", "L4")):
        write_onnx(tmp_path, name, scaling(factor))
        return cache.key_of(ModelSource(tmp_path / name, 1, config), recipe, *machine)

    assert key("a") == key("b")
    changes = [{"precision": "FP16"}, {"workspace_bytes": 1}, {"batch_sizes": (1, 4, 8)}]
    keys = [
        key("a"),
        key("a", 3),
        key("a", machine=("10.3", "L4")),
        key("a", machine=("11.4", "T4")),
    ]
    keys += [key("a", recipe=replace(recipe, **change)) for change in changes]
    (tmp_path / "a" / "1" / "weights.bin").write_bytes(b"external data")
    assert len({*keys, key("a")}) == 8


def test_the_cache_drops_what_was_used_longest_ago(engine_cache, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 300)
    for age, key in enumerate(["read again", "forgotten"]):
        cache.write(key, bytes(100))
        os.utime(engine_cache / f"{key}.engine", (age, age))
    assert cache.read("read again") == bytes(100)
    cache.write("new", bytes(100))
    assert sorted(path.stem for path in engine_cache.iterdir()) == ["new", "read again"]


def test_a_cache_that_cannot_be_written_is_no_error(engine_cache):
    engine_cache.parent.mkdir(parents=True)
    engine_cache.write_text("a file in the folder's place")
    cache.write("key", b"plan")
    assert cache.read("key") is None
