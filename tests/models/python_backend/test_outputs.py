"""An output that differs from the config is passed on, and named once."""

import numpy as np
import pytest

from tests.models.python_backend.models import NUMBERS, ask, log_of, place, serve, write
from workbench._base.errors import ModelError
from workbench._cli import main

HALVES = """
    class TritonPythonModel:
        def execute(self, requests):
            x = requests[0].inputs()[0].as_numpy()
            tensors = [] if x < 0 else [pb.Tensor("Y", np.array([x, x]) / 2)]  # halved
            return [pb.InferenceResponse(tensors)]
"""


def pipeline(server, name, *steps):
    maps = [
        f'step {{ model_name: "halves" model_version: -1 input_map {{ key: "X" value: "{source}" }}'
        f' output_map {{ key: "Y" value: "{target}" }} }}'
        for source, target in steps
    ]
    config = NUMBERS.replace('backend: "python"', 'platform: "ensemble"')
    (server.repository / name / "1").mkdir(parents=True)
    text = f"{config} ensemble_scheduling {{ {' '.join(maps)} }}"
    (server.repository / name / "config.pbtxt").write_text(text)
    return server.load(name)


@pytest.fixture(scope="module")
def halves(server):
    return serve(server, "halves", HALVES, NUMBERS + "instance_group { count: 2 }")


def test_it_keeps_its_real_type_and_shape_and_is_named_once(server, halves):
    for _ in range(4):
        np.testing.assert_array_equal(halves.infer([3])["Y"], [[1.5], [1.5]], strict=True)
    (notice,) = [each for each in halves.notices if "returned output" in each]
    assert "'Y' as FP64, but its config says INT32" in notice
    assert place(server, "halves", "# halved") in notice
    assert log_of(server, "halves") == [notice]
    assert [each.message for each in halves.doctor().findings].count(notice) == 1


def test_the_doctor_finds_it_with_no_server(tmp_path, capsys):
    write(tmp_path, "halves", HALVES)
    assert main(["doctor", "--load", str(tmp_path)]) == 0
    assert "'Y' as FP64" in capsys.readouterr().out


def test_a_missing_output_is_an_error_only_if_it_was_asked_for(server, halves):
    response = ask(server, "halves", -1)
    assert (response.outputs, response.error) == ({}, None)
    assert "did not return its output 'Y'" in str(
        ask(server, "halves", -1, outputs={"Y": {}}).error
    )


def test_a_pipeline_passes_it_to_the_client_but_not_to_a_step(server, halves):
    assert pipeline(server, "once", "XY").infer([3])["Y"].tolist() == [[1.5], [1.5]]
    with pytest.raises(ModelError, match="the step that makes 'T' did not follow its config"):
        pipeline(server, "twice", "XT", "TY").infer([3])


def test_answers_that_passed_do_not_vouch_for_one_that_differs(server):
    code = """
        class TritonPythonModel:
            def execute(self, requests):
                tensors = [pb.Tensor("Y", np.zeros(1, requests[0].request_id()))]
                return [pb.InferenceResponse(tensors + [pb.Tensor("unlisted", np.zeros(1))])]
    """
    config = NUMBERS.replace("dims: 1 }\n", "dims: [1, 1] reshape { shape: 1 } }\n")
    model = serve(server, "changing", code, config)
    for dtype in ("int32", "int32", "int64"):
        assert not any("returned output" in each for each in model.notices)
        outputs = ask(server, "changing", [[0]], id=dtype).outputs
        assert {name: array.shape for name, array in outputs.items()} == {"Y": (1, 1)}
    assert any("'Y' as INT64" in each for each in model.notices)
