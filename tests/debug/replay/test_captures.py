import gc
import json
import subprocess
import weakref

import numpy as np
import pytest
import requests

import workbench as wb
from tests.debug.replay.broken import HELPER, SHARES, fail, ints
from tests.models.python_backend.models import DECOUPLED, NUMBERS, Call, serve
from workbench._base.errors import ModelError
from workbench._server.telemetry import KEPT_BATCHES, KEPT_BYTES, Captures
from workbench._triton.config import parse, set_field
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest

ROW = np.array([[1, 2, 3, 4]], np.float32)


def curl(saved):
    return subprocess.run(saved.curl, shell=True, capture_output=True, check=True).stdout


def test_a_python_models_failure_has_its_traceback_and_prints(server):
    model = serve(server, "shares", SHARES, helper=HELPER)
    model.infer(ints(2))
    messages = [fail(model, ints(0)) for _ in range(3)]
    log = model.logs()
    [failure] = log.failures
    assert failure.error == messages[0]
    assert "return total // people" in failure.traceback
    assert "workbench/_" not in failure.traceback
    assert [each.inputs["X"].item() for each in log.requests] == [0, 0, 0, 2]
    assert [bool(each.error) for each in log.requests] == [True, True, True, False]
    assert log.requests[-1].send()["Y"] == 42
    beginnings = [line.text[:15] for line in log.lines[:7]]
    assert beginnings == ["sharing among 2", *["sharing among 0", "model 'shares' "] * 3]
    for form in (repr(log), log._repr_html_()):
        assert "3 times" in form
        assert "return total // people" in form


def test_a_functions_failure_has_its_source_and_stays_text(server):
    def picky(x):
        if x.sum() < 0:
            raise ValueError("<b>negative</b>")
        return x

    model = server.add("picky", picky, example=ROW)
    fail(model, -ROW)
    [failure] = model.logs().failures
    assert 'raise ValueError("<b>negative</b>")' in failure.traceback
    assert "workbench/_" not in failure.traceback
    assert "<b>negative" not in model.logs()._repr_html_() + failure._repr_html_()
    with pytest.raises(wb.WorkbenchError, match="negative"):
        failure.send()
    server.add("picky", lambda x: x, example=ROW)
    assert failure.send().version == 2


def test_a_refused_request_is_kept_as_it_came(server, tmp_path):
    model = server.add("strict", lambda x: x, example=ROW)
    message = fail(model, ROW.astype(np.float64))
    [refused] = model.logs().failures
    assert refused.inputs["x"].dtype == np.float64
    assert model.logs().requests == []
    assert json.loads(curl(refused.save(tmp_path / "input.json"))) == {"error": message}
    with pytest.raises(wb.WorkbenchError, match=r"refused before the model runs.*FP64"):
        model.debug()


def test_a_saved_request_is_what_the_client_sent(server, tmp_path, monkeypatch):
    model = server.add("reshaped", lambda x: x.sum((1, 2))[:, None], example=ROW.reshape(1, 2, 2))
    text = set_field(model.config_text, "input[0].dims", [4])
    model.apply(set_field(text, "input[0].reshape.shape", [2, 2]))
    tensor = {"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [0.5, 2, 3, 4]}
    outputs = [{"name": "output", "parameters": {"classification": 1}}]
    body = {"id": "it's", "parameters": {"who": "é"}, "inputs": [tensor], "outputs": outputs}
    first = requests.post(f"http://{server.http_url}/v2/models/reshaped/infer", json=body).json()
    monkeypatch.chdir(tmp_path)
    [capture] = model.logs().requests
    saved = capture.save()
    assert json.loads(saved.path.read_text()) == body
    assert json.loads(curl(saved)) == first
    assert [saved.path.name, capture.save().path.name] == ["input.json", "input-2.json"]
    assert capture.send()["output"].item() == b"9.500000:0"


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (np.array([[np.nan, 0.1]], np.float32), "input.json"),
        (np.array([["é".encode()]], object), "input.json"),
        (np.array([[b"\xff"]], object), "input.bin"),
        (np.array([[1.5]], np.float16), "input.bin"),
    ],
)
def test_any_tensor_can_be_saved_and_sent_with_curl(server, tmp_path, monkeypatch, value, name):
    seen = []
    model = server.add("any", lambda x: seen.append(x) or np.ones((1, 1)), example=value)
    model.infer(value)
    monkeypatch.chdir(tmp_path)
    saved = model.logs().requests[0].save()
    assert saved.path.name == name
    assert "outputs" in json.loads(curl(saved))
    np.testing.assert_array_equal(seen[2], value, strict=True)


def test_a_function_that_works_in_place_does_not_change_its_capture(server):
    def shout(text):
        text[0, 0] = text[0, 0].upper()
        return text

    quiet = np.array([[b"quiet"]], object)
    model = server.add("shout", shout, example=quiet)
    assert model.infer(quiet)["output"].item() == b"QUIET"
    assert model.logs().requests[0].inputs["text"].item() == b"quiet"


def test_an_ensemble_and_its_step_both_keep_a_failure(server):
    step = serve(server, "step", SHARES, helper=HELPER)
    steps = """ensemble_scheduling { step { model_name: "step" model_version: -1
        input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" } } }"""
    config = NUMBERS.replace('backend: "python"', 'platform: "ensemble"') + steps
    ensemble = serve(server, "ensemble", "", config)
    message = fail(ensemble, ints(0))
    assert [each.error for each in ensemble.logs().requests] == [message]
    assert "ZeroDivisionError" in step.logs().failures[0].traceback
    with pytest.raises(wb.WorkbenchError, match="one of step"):
        ensemble.debug()


def test_a_decoupled_models_late_failure_is_kept(server):
    code = """
    class TritonPythonModel:
        async def execute(self, requests):
            x = requests[0].inputs()[0].as_numpy()
            sender = requests[0].get_response_sender()
            for _ in range(2 // int(x[0])):
                sender.send(pb.InferenceResponse([pb.Tensor("Y", x)]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    model = serve(server, "late", code, NUMBERS + DECOUPLED)
    Call(server, "late", 1).rest()
    assert [each["Y"].item() for each in model.logs().requests[0].send()] == [1, 1]
    Call(server, "late", 0).rest()
    assert "range(2 // int(x[0]))" in model.logs().failures[0].traceback


@pytest.mark.parametrize(
    ("make", "kept"),
    [
        (lambda: np.zeros(1, np.uint8), KEPT_BATCHES),
        (lambda: np.zeros(KEPT_BYTES // 4, np.uint8), 4),
        (lambda: np.zeros(KEPT_BYTES // 4, np.uint8)[:1], 4),
        (lambda: np.array([bytes(KEPT_BYTES // 4)], object), 3),
        (lambda: np.zeros(KEPT_BYTES + 1, np.uint8), 0),
    ],
    ids=["small", "large", "a view", "bytes", "too large"],
)
def test_what_is_kept_is_bounded(make, kept):
    captures, contract, arrays = Captures(), Contract(parse(NUMBERS)), []
    for number in range(KEPT_BATCHES + 5):
        request = InferRequest("m", 1, {"X": make()})
        arrays.append(weakref.ref(request.inputs["X"]))
        captures.fail(captures.keep(1, contract, [request]), [ModelError(f"fault {number}")])
    del request
    gc.collect()
    assert sum(array() is not None for array in arrays) == kept
    assert captures.failures()[0].errors == [f"fault {KEPT_BATCHES + 4}"]
