"""The step that pads requests of different lengths into one batch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.api.test_pipelines import FREE, graph
from workbench._models.adding.padding_checks import padder_in
from workbench._models.adding.padding_step import FolderWatch, config_digest
from workbench._triton.config import parse

TEXTS = [[3], [1, 2, 3, 4, 5], [9, 8], [4, 4, 7]]
REQUESTS = [{"ids": np.int64([ids]), "mask": np.int64([[1] * len(ids)])} for ids in TEXTS]
# Each token's answer holds the mean of the tokens that are not masked. Only 0 to 9 are tokens.
ENCODER = """g (int64[N, L] ids, int64[N, L] mask) => (float[N, L] each, float[N, 1] mean)
<float[10] table = {10, 1, 2, 3, 4, 5, 6, 7, 8, 9}, int64[1] axis = {1}> {
    values = Gather(table, ids)  weights = Cast<to = 1>(mask)  kept = Mul(values, weights)
    total = ReduceSum(kept, axis)  count = ReduceSum(weights, axis)
    mean = %s  each = Add(values, mean)
}"""
LOWEST = "g (int64[N, L] ids) => (int64[N, 1] y) { y = ReduceMin<axes = [1]>(ids) }"
LAST = """g (float[N, L] x, float[N, L] mask) => (float[N] y, float[N, L] each)
<int64 last = {-1}> { y = Gather<axis = 1>(x, last)  each = Neg(x) }"""
LABEL = """g (int64[N, L] ids, int64[N, L] mask) => (bool[N, 1] y) <int64 three = {3}> {
    mean = ReduceMean<axes = [1]>(ids)  y = Greater(mean, three) }"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with wb.serve(tmp_path_factory.mktemp("models"), **FREE) as running:
        running.add("encoder", graph(ENCODER % "Div(total, count)"))
        running.add("careless", graph(ENCODER % "ReduceMean<axes = [1]>(values)"))
        running.add("lowest", graph(LOWEST))
        running.add("label", graph(LABEL))
        running.add_pipeline("ensemble", ["encoder"])
        running.add("fixed", lambda x: x, example=np.float32([[1, 2]]))
        yield running


def at_once(model, requests):
    """Each request's answer, or its error."""
    with ThreadPoolExecutor(len(requests)) as pool:
        futures = [pool.submit(model.infer, request) for request in requests]
    return [future.exception() or future.result() for future in futures]


def wait_for_four(model):
    model.configure(preferred_batch_size=[4], max_queue_delay_microseconds=60_000_000)


def assert_right(answers, texts=TEXTS):
    for answer, ids in zip(answers, texts, strict=True):
        np.testing.assert_allclose(answer["mean"], [[np.mean(ids)]], rtol=1e-6)
        np.testing.assert_allclose(answer["each"], [np.add(ids, np.mean(ids))], rtol=1e-6)


@pytest.mark.parametrize(("to", "length"), [("longest", 5), (8, 8), (4, 5)])
def test_requests_of_any_length_reach_the_model_as_one_batch(server, to, length):
    padded = server["encoder"].pad(to)
    assert "padded answers equal unpadded ones" in padded.notices[0]
    wait_for_four(padded)
    assert_right(at_once(padded, REQUESTS))
    masks = server["encoder"].logs().requests[0].inputs["mask"].tolist()
    assert sorted(masks) == [[1] * n + [0] * (length - n) for n in (1, 2, 3, 5)]


def test_a_bad_request_fails_alone(server):
    padded = server["encoder"].pad()
    wait_for_four(padded)
    unknown = {"ids": np.int64([[77]]), "mask": np.int64([[1]])}
    uneven = {"ids": np.int64([[1, 2, 3]]), "mask": np.int64([[1, 1]])}
    *good, first, second = at_once(padded, [*REQUESTS[:2], unknown, uneven])
    assert_right(good, TEXTS[:2])
    assert isinstance(first, wb.WorkbenchError)
    assert isinstance(second, wb.WorkbenchError)


def test_a_model_with_no_mask_is_padded_with_a_value_that_is_harmless(server):
    data = {"ids": TEXTS}
    with pytest.raises(wb.WorkbenchError, match=r"padding changes the answers.*values="):
        server["lowest"].pad(inputs=data)
    padded = server["lowest"].pad(inputs=data, values={"ids": 99}, name="lowest_99")
    wait_for_four(padded)
    answers = at_once(padded, [[ids] for ids in TEXTS])
    assert [answer["y"].item() for answer in answers] == [3, 1, 8, 4]


def test_a_model_that_answers_from_its_last_position_is_padded_on_the_left(server):
    padded = server.add("last", graph(LAST)).pad()
    wait_for_four(padded)
    answers = at_once(padded, [{"x": [ids], "mask": [[1] * len(ids)]} for ids in TEXTS])
    assert [answer["y"].item() for answer in answers] == [3, 5, 8, 7]
    assert [(-answer["each"][0]).tolist() for answer in answers] == TEXTS
    assert server["last"].statistics()["model_stats"][0]["batch_stats"][-1]["batch_size"] == 4


def test_a_new_version_gets_no_padding_until_it_is_checked(server):
    careful = graph(ENCODER % "Div(total, count)")
    padded = server.add("changing", careful).pad()
    wait_for_four(padded)
    model = server.add("changing", graph(ENCODER % "ReduceMean<axes = [1]>(values)"))
    assert any("'changing_padded' will not pad" in each for each in model.notices)
    assert_right(at_once(padded, REQUESTS))

    server.add("changing", careful).pad()  # which keeps the step's own batching
    assert_right(at_once(padded, REQUESTS))
    assert model.logs().requests[0].inputs["mask"].shape == (4, 5)


def is_padded(server, name):
    """Whether four requests reach the model as one batch. Their answers must be right anyway."""
    assert_right(at_once(server[f"{name}_padded"], REQUESTS))
    is_one_batch = server[name].logs().requests[0].inputs["mask"].shape == (4, 5)
    assert any("call pad() again" in n for n in server[f"{name}_padded"].notices) != is_one_batch
    return is_one_batch


def test_a_model_that_is_replaced_in_place_gets_no_padding(tmp_path):
    careless = graph(ENCODER % "ReduceMean<axes = [1]>(values)").SerializeToString()
    with wb.serve(tmp_path, **FREE) as server:
        model = server.add("encoder", graph(ENCODER % "Div(total, count)"))
        wait_for_four(model.pad())
        model.configure(max_batch_size=64, instance_count=2, preferred_batch_size=[1])
        model.serve_versions("all")
        assert is_padded(server, "encoder")

        file = tmp_path / "encoder/1/model.onnx"
        careful = file.read_bytes()
        file.write_bytes(careless)
        server.load("encoder")
        file.write_bytes(careful)  # what counts is the model that is served
        assert not is_padded(server, "encoder")
        assert "call pad() again" in server["encoder_padded"].logs().lines[-1].text
        server.load("encoder")
        file.write_bytes(careless)
        other = server.add("other", graph(ENCODER % "Div(total, count)"))
        (tmp_path / "other/1/model.onnx").write_bytes(careless)
        with pytest.raises(wb.WorkbenchError, match=r"server.load\('other'\)"):
            other.pad()
    with wb.serve(tmp_path, **FREE) as server:
        assert not is_padded(server, "encoder")
        file.write_bytes(careful)
        server.load("encoder")
        assert is_padded(server, "encoder")
    file.touch()
    with wb.serve(tmp_path, **FREE) as server:
        file.write_bytes(careful)  # as a checkout does, before the first request
        assert is_padded(server, "encoder")


def test_a_config_that_chooses_another_file_gets_no_padding(server):
    model = server.add("two", graph(ENCODER % "Div(total, count)"))
    careless = graph(ENCODER % "ReduceMean<axes = [1]>(values)")
    (server.repository / "two/1/other.onnx").write_bytes(careless.SerializeToString())
    wait_for_four(server.load("two").pad())
    model.apply(model.config_text + 'default_model_filename: "other.onnx"')
    assert not is_padded(server, "two")


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ('name:"m" # why {\n parameters: { key: "k", value { string_value: "a" } }', True),
        ("max_batch_size: 4 %s instance_group [{ kind: KIND_CPU }] dynamic_batching <>", True),
        ('instance_group [{ name: "}" }] %s backend: "python"', False),
        ('name: "m" parameters { key: "k" value { string_value: "a # b" } }', False),
    ],
)
def test_only_the_layout_and_the_scheduling_of_a_config_may_change(other, is_same):
    text = 'name: "m" parameters { key: "k" value { string_value: "a" } }'
    assert (config_digest(other.replace("%s", text)) == config_digest(text)) == is_same


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("careless", {}, "padding changes the answers of 'careless'"),
        ("lowest", {}, "takes no mask"),
        ("lowest", {"inputs": [[1, 2], [3, 4]]}, "at least two lengths"),
        ("label", {}, "gives no scores"),
        ("label", {"inputs": REQUESTS}, "padding changes the answers"),
        ("ensemble", {}, "one of its steps, 'encoder'"),
        ("fixed", {}, "none varies"),
        ("encoder", {"to": "max"}, "whole number"),
        ("encoder", {"values": {"id": 1}}, "no input 'id'"),
        ("encoder", {"values": {"ids": 50}}, "fails on a batch padded to 16"),
        ("encoder", {"name": "lowest"}, "pad did not write"),
    ],
)
def test_padding_that_would_be_wrong_is_refused(server, model, options, message):
    before = list(server)
    with pytest.raises(wb.WorkbenchError, match=message):
        server[model].pad(**options)
    assert list(server) == before


@pytest.mark.slow
def test_an_exported_step_pads_only_for_the_copy_of_the_model_that_was_checked(server, tmp_path):
    def encode(ids, mask):
        mean = (ids * mask).sum(1, keepdims=True) / mask.sum(1, keepdims=True)
        return {"each": ids + mean, "mean": mean}

    def exported(folder):
        root = server.export(tmp_path / folder, target="kserve", models=[step.name]).repository
        padder = padder_in(parse((root / step.name / "config.pbtxt").read_text()))
        return not FolderWatch(root / model.name, padder).has_changed()

    server.add_pipeline("text", [encode], example=REQUESTS)
    model = server["text_encode"]
    step = model.pad()
    assert exported("first")
    model.apply(model.config_text + 'parameters { key: "a" value { string_value: "b" } }')
    assert not exported("second")
