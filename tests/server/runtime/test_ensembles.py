import threading

import numpy as np
import pytest

import workbench as wb
from tests.server.runtime.models import ROW, row, scaling, submit, write_onnx
from workbench._base.errors import LoadError, ModelError, NotFoundError


def step(model, inputs, outputs):
    maps = [f'input_map {{ key: "{key}" value: "{value}" }}' for key, value in inputs.items()]
    maps += [f'output_map {{ key: "{key}" value: "{value}" }}' for key, value in outputs.items()]
    return f'step {{ model_name: "{model}" model_version: -1 {" ".join(maps)} }}\n'


def write_ensemble(server, steps, name="flow", outputs=("out",), size=4, dims="2"):
    folder = server.repository / name
    (folder / "1").mkdir(parents=True, exist_ok=True)
    tensor = f"data_type: TYPE_FP32 dims: [{dims}]"
    (folder / "config.pbtxt").write_text(
        f'platform: "ensemble" max_batch_size: {size} input {{ name: "x" {tensor} }}\n'
        + "".join(f'output {{ name: "{output}" {tensor} }}\n' for output in outputs)
        + f"ensemble_scheduling {{\n{''.join(steps)}}}"
    )


@pytest.fixture
def chain(server):
    write_onnx(server.repository, "double", scaling(2))
    write_onnx(server.repository, "triple", scaling(3))
    steps = [step("triple", {"x": "mid"}, {"y": "out"}), step("double", {"x": "x"}, {"y": "mid"})]
    write_ensemble(server, steps)
    return server.load("flow")


def test_loading_loads_the_members_and_steps_run_in_any_written_order(server, chain):
    assert chain.infer([[1, 2], [3, 4]])["out"].tolist() == [[6, 12], [18, 24]]
    counts = [server[name].statistics()["model_stats"][0]["inference_count"] for name in server]
    assert counts == [2, 2, 2]


def test_it_follows_its_members_state_and_version(server, chain):
    server.unload("double")
    assert (chain.state, "'double'" in chain.reason) == ("UNAVAILABLE", True)
    with pytest.raises(NotFoundError, match="depends on 'double'"):
        chain.infer([[1, 1]])
    write_onnx(server.repository, "double", scaling(20), version=2)
    server.load("double")
    assert chain.infer([[1, 1]])["out"].tolist() == [[60, 60]]


def test_an_ensemble_can_be_a_step(server, chain):
    steps = [step("flow", {"x": "x"}, {"out": "mid"}), step("flow", {"x": "mid"}, {"out": "out"})]
    write_ensemble(server, steps, name="twice")
    assert server.load("twice").infer([[1, 0]])["out"].tolist() == [[36, 0]]


def test_independent_steps_run_in_parallel(server):
    both_running = threading.Barrier(2, timeout=20)

    def meet(x):
        if x.any():
            both_running.wait()
        return x

    server.add("left", meet, example=ROW)
    server.add("right", meet, example=ROW)
    server.add("add", lambda a, b: a + b, example={"a": ROW, "b": ROW})
    write_ensemble(
        server,
        [
            step("left", {"x": "x"}, {"output": "l"}),
            step("right", {"x": "x"}, {"output": "r"}),
            step("add", {"a": "l", "b": "r"}, {"output": "out"}),
        ],
    )
    assert server.load("flow").infer([[1, 2]])["out"].tolist() == [[2, 4]]


def test_each_step_goes_through_its_own_batcher(server, chain):
    server["triple"].configure(max_queue_delay_microseconds=600_000_000)
    futures = [submit(server, "flow", row(value)) for value in range(4)]
    assert [future.result(20)["out"][0, 0] for future in futures] == [0, 6, 12, 18]
    assert server["triple"].statistics()["model_stats"][0]["execution_count"] == 1


def test_an_error_names_the_step_and_unneeded_steps_do_not_run(server):
    server.add("fine", lambda x: x, example=ROW)
    server.add("faulty", lambda x: 1 / 0 if x.any() else x, example=ROW)
    steps = [step(name, {"x": "x"}, {"output": name}) for name in ("fine", "faulty")]
    write_ensemble(server, steps, outputs=("fine", "faulty"))
    with pytest.raises(ModelError, match=r"^in ensemble 'flow', step 'faulty'.*ZeroDivisionError"):
        server.load("flow").infer([[1, 1]])
    assert list(submit(server, "flow", row(1), outputs={"fine": {}}).result(20)) == ["fine"]


def test_an_ensemble_that_does_not_batch_can_use_a_member_that_does(server):
    write_onnx(server.repository, "double", scaling(2))
    write_ensemble(server, [step("double", {"x": "x"}, {"y": "out"})], size=0)
    assert server.load("flow").infer(np.float32([1, 2]))["out"].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([step("absent", {"x": "x"}, {"y": "out"})], {}, "depends on 'absent'"),
        ([step("flow", {"x": "x"}, {"out": "out"})], {}, "flow -> flow|itself"),
        ([step("double", {"in": "x"}, {"y": "out"})], {}, "config.pbtxt:4.*no input 'in', only x"),
        ([step("double", {"x": "x"}, {"y": "out"})], {"dims": "3"}, r"\[-1,3\].*\[-1,2\]"),
        ([step("double", {"x": "x"}, {"y": "out"})], {"size": 8}, "'double' only 4"),
    ],
)
def test_steps_that_do_not_fit_fail_the_load(server, steps, options, message):
    write_onnx(server.repository, "double", scaling(2))
    write_ensemble(server, steps, **options)
    with pytest.raises(LoadError, match=message):
        server.load("flow")


def test_stopping_lets_a_request_finish_all_its_steps(server, chain):
    server["double"].configure(max_queue_delay_microseconds=200_000)
    future = submit(server, "flow", row(1))
    server.stop()
    assert future.result(0)["out"][0, 0] == 6


def test_a_circle_of_ensembles_fails_at_start_without_hanging(server):
    write_ensemble(server, [step("b", {"x": "x"}, {"out": "out"})], name="a")
    write_ensemble(server, [step("a", {"x": "x"}, {"out": "out"})], name="b")
    server.stop()
    with wb.serve(server.repository, http_port=0, grpc_port=0, metrics_port=0) as again:
        assert "a -> b -> a" in again["a"].reason
        assert "b -> a -> b" in again["b"].reason


def test_unloading_with_dependents_spares_a_member_that_was_loaded_for_itself(server, chain):
    server.load("double")
    server._core._runtime.unload("flow", with_members=True)
    assert {name: server[name].versions for name in server} == {
        "double": [1],
        "flow": [],
        "triple": [],
    }


def test_applying_its_config_leaves_the_members_as_they_are(server, chain):
    write_onnx(server.repository, "double", scaling(20), version=2)
    chain.apply("# a comment\n" + chain.config_text)
    assert chain.infer([[1, 1]])["out"].tolist() == [[6, 6]]
