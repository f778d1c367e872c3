"""Saving a model's code reloads it."""

import threading

import pytest

import workbench as wb
from tests.debug.replay.broken import ints
from tests.models.python_backend.models import NUMBERS, eventually, serve, write
from workbench._base.errors import ConflictError


def constant(value):
    return f"""
import helper
class TritonPythonModel:
    def execute(self, requests):
        y = pb.Tensor("Y", np.array([{value}], np.int32))
        return [pb.InferenceResponse([y]) for _ in requests]
"""


def answer(model):
    return model.infer(ints(0))["Y"].item()


def texts(model):
    return [line.text for line in model.logs().lines]


def test_a_save_drops_no_request_and_a_broken_one_changes_nothing(server):
    model = serve(server, "saved", constant(1), helper="")
    write(server.repository, "saved", constant(22), None)
    eventually(lambda: answer(model) == 22)  # an error from any of these requests fails the test
    eventually(lambda: texts(model) == ["1/model.py changed, and the model was reloaded"])

    write(server.repository, "saved", "rate = 1 / 0", None)
    assert "rate = 1 / 0" in eventually(lambda: model.logs().load_error)
    assert (model.state, answer(model)) == ("READY", 22)

    write(server.repository, "saved", "print('stuck')\nimport time; time.sleep(600)", None)
    eventually(lambda: "stuck" in texts(model))
    write(server.repository, "saved", constant(3), None)
    eventually(lambda: answer(model) == 3)
    eventually(lambda: model.logs().load_error == "")


@pytest.mark.parametrize("place", ["1/helper.py", "helper.py"])
def test_a_helper_counts_and_a_changed_config_stays_a_conflict(server, place):
    name = f"helped{len(place)}"
    folder = write(server.repository, name, constant("helper.VALUE")).parents[1]
    (folder / place).write_text("VALUE = 1")
    model = server.load(name)
    (folder / "config.pbtxt").write_text(NUMBERS + "max_batch_size: 4")
    (folder / place).write_text("VALUE = 22")
    eventually(lambda: answer(model) == 22)
    assert model.config["max_batch_size"] == 0
    assert "config.pbtxt changed too" in texts(model)[0]
    with pytest.raises(ConflictError):
        model.apply(NUMBERS + "# an edit of the old text")


def test_a_failed_model_is_retried_but_no_unloaded_one_and_no_checkpoint_counts(server):
    unloaded = serve(server, "unloaded", constant(1), helper="")
    server.unload("unloaded")
    tidy = serve(server, "tidy", constant(1), helper="")
    with pytest.raises(wb.WorkbenchError):
        serve(server, "failed", "import no_such_module", helper="")
    assert "import no_such_module" in server["failed"].logs().load_error

    write(server.repository, "unloaded", constant(22), None)
    for stray in ("1/.ipynb_checkpoints/model-checkpoint.py", "1/.~model.py", "2/model.py"):
        path = server.repository / "tidy" / stray
        path.parent.mkdir(exist_ok=True)
        path.write_text("raise SystemExit")
    write(server.repository, "failed", constant(3), None)
    eventually(lambda: server["failed"].state == "READY")
    assert answer(server["failed"]) == 3
    assert (unloaded.reason, texts(unloaded), texts(tidy)) == ("unloaded", [], [])


def test_stopping_during_a_reload_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    with wb.serve(tmp_path, http_port=0, grpc_port=0, metrics_port=0) as server:
        model = serve(server, "stuck", constant(1), helper="")
        write(tmp_path, "stuck", "print('stuck')\nimport time; time.sleep(600)", None)
        eventually(lambda: "stuck" in texts(model))
    left = {thread.name for thread in set(threading.enumerate()) - before}
    assert not left & {"workbench-save", "workbench-models"}
    eventually(lambda: set(threading.enumerate()) <= before)
