"""TensorFlow Serving's layout and signatures, and frozen graphs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tests.server.protocol import rig
from tests.server.v1.graphs import freeze, save_half_plus, session
from tests.server.v1.test_rest import ask
from workbench._base.errors import LoadError


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    save_half_plus(repository / "half/2", 3)
    with rig.start(repository) as server:
        yield server


@pytest.fixture
def http(served):
    return partial(rig.call, served.http_url)


def test_the_layout_loads_as_it_is_for_both_protocols(http, served):
    assert ask(http, "half:predict", {"instances": [1, 2, 5]}) == {"predictions": [3.5, 4, 5.5]}
    assert served["half"].infer([[2]])["y"].tolist() == [[4]]
    assert [path.name for path in (served.repository / "half").iterdir()] == ["2"]


def test_metadata_lists_every_signature(http):
    answer = http("GET", "/v1/models/half/metadata").json
    assert answer["model_spec"] == {"name": "half", "signature_name": "", "version": "2"}
    signatures = answer["metadata"]["signature_def"]["signature_def"]
    assert list(signatures) == ["serving_default", "classify", "negate", "regress", "total"]
    assert signatures["regress"]["method_name"] == "tensorflow/serving/regress"
    shape = {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}
    assert signatures["serving_default"]["inputs"] == {
        "x": {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "Placeholder:0"}
    }


def test_regress_and_classify_send_examples(http):
    body = {"signature_name": "regress", "examples": [{"x": 1.0}, {"x": [2.0]}] * 3}
    assert ask(http, "half:regress", body) == {"results": [3.5, 4] * 3}
    examples = [{"x": 2.0, "word": {"b64": "bG93"}}, {"x": 4.0}]
    assert ask(http, "half:classify", {"examples": examples, "context": {"times": 2}}) == {
        "results": [[["low", 8], ["low?", -8]], [["high", 10], ["high?", -10]]]
    }
    for example, phrase in [({"x": "a"}, "types don't match"), ({"times": 2**63}, "whole numbers")]:
        reply = http("POST", "/v1/models/half:regress", {"examples": [example]})
        assert (reply.status, phrase in reply.json["error"]) == (400, True), reply.body


def test_a_signature_that_sums_its_rows_is_never_cut_up(http):
    body = {"signature_name": "total", "inputs": list(range(10))}
    assert ask(http, "half:predict", body) == {"outputs": 45}
    reply = http("POST", "/v1/models/half:predict", {"signature_name": "total", "instances": [1]})
    assert "Send 'inputs'" in reply.json["error"]


def test_a_batch_holds_one_signature_and_takes_the_direct_call(http, served, monkeypatch):
    save_half_plus(served.repository / "slow/1", 0)
    config = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    (served.repository / "slow/config.pbtxt").write_text(config)
    with session() as (tf, _):
        monkeypatch.setattr(tf.Session, "make_callable", None)
    model = served.load("slow")

    def send(signature, x):
        return ask(http, "slow:predict", {"signature_name": signature, "inputs": x})["outputs"]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(send, ["negate"] * 2, [[1], [2]])) == [[-1], [-2]]
        assert model.statistics()["model_stats"][0]["execution_count"] == 1
        waiting = pool.submit(send, "negate", [4])
        rig.eventually(lambda: served._core._runtime.route("slow", None).waiting)
        assert (send("", [4, 8]), waiting.result()) == ([2, 4], [-4])
    assert "x" in repr(model.logs())


def test_tensors_of_unknown_rank_take_any(http, served):
    with session() as (tf, opened):
        x = tf.placeholder(tf.int32)
        tf.saved_model.simple_save(opened, str(served.repository / "any/0"), {"x": x}, {"y": -x})
    served.load("any")
    for sent, expected in [(1, -1), ([[[1], [2]]], [[[-1], [-2]]])]:
        assert ask(http, "any:predict", {"inputs": sent}) == {"outputs": expected}


def scores(tf):
    with tf.device("/GPU:3"):  # where it was trained
        x = tf.placeholder(tf.float32, [None, 2], name="input")
        hidden = tf.matmul(x, [[1.0, 2.0], [3.0, 4.0]], name="net/hidden")
        tf.nn.softmax(hidden, name="net/scores")


def store(server, name, build, config=None, file="model.graphdef", **options):
    freeze(server.repository / name / "1" / file, build, **options)
    if config is not None:
        (server.repository / name / "config.pbtxt").write_text(config)
    return server.load(name)


def test_a_frozen_graph_needs_no_config_and_batches(served, monkeypatch):
    x = np.float32([[1, 0], [0, -1]])
    with session() as (tf, _):
        monkeypatch.setattr(tf.Session, "make_callable", None)
        scores(tf)
        config = tf.ConfigProto(allow_soft_placement=True)
        expected = tf.Session(config=config).run("net/scores:0", {"input:0": x})
    model = store(served, "frozen", scores)
    assert model.metadata()["platform"] == "tensorflow_graphdef"
    model.configure(max_batch_size=2, max_queue_delay_microseconds=60_000_000)
    with ThreadPoolExecutor() as pool:
        answers = [each["net/scores"] for each in pool.map(model.infer, x[:, None])]
    np.testing.assert_allclose(np.concatenate(answers), expected, rtol=1e-6)
    assert model.statistics()["model_stats"][0]["execution_count"] == 1


def test_a_config_may_name_any_node_of_a_frozen_graph(served):
    config = 'default_model_filename: "frozen.pb" output { name: "net/hidden" }'
    model = store(served, "inner", scores, config, "frozen.pb", as_text=True)
    assert model.infer([[1, 1]])["net/hidden"].tolist() == [[4, 6]]
    model.apply('default_model_filename: "frozen.pb" input { name: "net/hidden:0" }')
    assert model.infer([[0, 0]])["net/scores"].tolist() == [[0.5, 0.5]]
    [finding] = model.check(config.replace("hidden", "hiden"))
    assert "no tensor 'net/hiden'; did you mean 'net/hidden'?" in finding.message


def test_a_graph_frozen_for_one_row_with_a_table_serves_batches(served):
    def build(tf):
        words = tf.placeholder(tf.string, [1, 1], name="words")
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), -1)
        tf.identity(table.lookup(words), name="ids")

    config = 'platform: "tensorflow_graphdef" max_batch_size: 8 output { name: "ids" dims: 1 }'
    model = store(served, "table", build, config)
    assert model.infer([["a"], ["b"]])["ids"].tolist() == [[7], [-1]]


def test_a_wrong_graph_is_explained(served):
    with pytest.raises(LoadError, match="not frozen: 'weight' is a variable"):
        store(served, "thawed", lambda tf: tf.Variable(1.0, name="weight"))
    for content in (b"", b"\xff words", b"\x0a\x40cut"):
        (served.repository / "thawed/1/model.graphdef").write_bytes(content)
        with pytest.raises(LoadError, match="cut short or is not a GraphDef"):
            served.load("thawed")
