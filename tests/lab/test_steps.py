"""Tracing a request through a pipeline's steps, and saying which step limits it."""

import json
import threading
import zipfile

import numpy as np
import pytest

import workbench as wb
from tests.lab.pipelines import diamond, pipeline, step
from tests.models.python_backend.models import DECOUPLED, NUMBERS, ask, eventually, serve
from workbench._models.loading.pipeline_steps import pipeline_steps
from workbench._triton.config import parse

ONE = np.int32([1])
SIGNATURE = NUMBERS.replace('backend: "python"', "")


def ensemble_text(*steps):
    """Each step is a model, the tensors that it reads and the one that it writes."""
    written = []
    for model, reads, writes in steps:
        maps = [
            f'input_map {{ key: "{k}" value: "{v}" }}' for k, v in zip("XZ", reads, strict=False)
        ]
        maps.append(f'output_map {{ key: "Y" value: "{writes}" }}')
        written.append(f'step {{ model_name: "{model}" model_version: -1 {" ".join(maps)} }}')
    return f'platform: "ensemble" {SIGNATURE} ensemble_scheduling {{ {" ".join(written)} }}'


def serve_ensemble(server, name, *steps):
    (server.repository / name / "1").mkdir(parents=True)
    (server.repository / name / "config.pbtxt").write_text(ensemble_text(*steps))
    return server.load(name)


def test_nested_steps_wait_for_what_their_ensemble_waits_for():
    configs = {"inner": parse(ensemble_text(("a", "X", "p"), ("b", "X", "q"), ("c", "p", "Y")))}
    outer = parse(ensemble_text(("a", "tu", "Y"), ("inner", "t", "u"), ("a", "X", "t")))
    found = pipeline_steps(outer, lambda name, _: configs.get(name))
    assert [(each.name, each.model, each.after) for each in found] == [
        ("a (2)", "a", ()),
        ("inner/a", "a", ("a (2)",)),
        ("inner/b", "b", ("a (2)",)),
        ("inner/c", "c", ("inner/a",)),
        ("a (1)", "a", ("a (2)", "inner/b", "inner/c")),
    ]


def test_another_servers_circle_of_ensembles_ends():
    loop = parse(ensemble_text(("loop", "X", "Y")))
    assert [each.name for each in pipeline_steps(loop, lambda *_: loop)] == ["loop/loop"]


def test_each_step_has_its_own_figures_also_after_saving(tmp_path):
    diamond().save(tmp_path / "saved.wbrun")
    steps = wb.read(tmp_path / "saved.wbrun").steps
    assert steps == diamond().steps
    assert [(name, s.queue_ms, s.compute_ms) for name, s in steps.items()] == [
        ("split", 0, 1),
        ("quick", 0, 8),
        ("slow", 30, 10),
        ("join", 0, 2),
    ]
    assert steps["slow"].busy == pytest.approx(400 / 433)
    with pytest.raises(KeyError, match=r"no step 'slw'.*'slow'"):
        steps["slw"]


def test_a_saved_call_to_no_request_is_refused(tmp_path):
    recording = diamond()
    recording._pipeline.calls.request[0] = 40
    recording.save(tmp_path / "saved.wbrun")
    assert "calls/request" in zipfile.ZipFile(tmp_path / "saved.wbrun").namelist()
    with pytest.raises(wb.WorkbenchError, match=r"damaged.*request is unknown"):
        wb.read(tmp_path / "saved.wbrun")


def test_the_limiting_step_leads_and_a_branch_beside_it_is_not_blamed():
    first, *_, path = found = diamond().explain()
    assert (first.kind, first.step) == ("limiting_step", "slow")
    assert "40 ms of its 43 ms there: 30 ms in the queue and 10 ms computing" in first.text
    assert first.advice.startswith("In slow: Add dynamic_batching")
    assert "slow 40 ms (30 ms of it in the queue)" in path.text
    assert "quick" not in path.text
    assert {each.step for each in found} == {"slow", ""}


def test_the_path_follows_the_graph_and_not_the_last_step_to_end():
    steps = {step("a"): (0, 0, 5), step("side"): (0, 0, 5.5), step("b", "a"): (6, 6, 9)}
    first, path = pipeline(steps, every_ms=20).explain()
    assert first.step == "a"
    assert "Make the model itself faster" in first.advice
    assert "side" not in path.text


def test_two_steps_that_share_a_model_limit_together():
    steps = {
        step("m (1)", model="m"): (0, 0, 4),
        step("other", "m (1)"): (4, 4, 10),
        step("m (2)", "other", model="m"): (10, 10, 14),
    }
    recording = pipeline(steps, every_ms=20)
    first = recording.explain()[0]
    assert first.step == "m"
    assert "m (1) and m (2) share its queue" in first.text
    assert recording.steps["m (1)"].busy == pytest.approx(8 * 40 / 794)


@pytest.mark.parametrize(("called", "limit"), [((21, 21, 29), "pad/net"), ((21, 21, 23), "pad")])
def test_a_step_that_mostly_waits_for_its_call_passes_the_blame_on(called, limit):
    steps = {step("pad"): (0, 20, 30), step("pad/net", model="net", caller="pad"): called}
    first = pipeline(steps, every_ms=10).explain()[0]
    assert first.step == limit
    assert ("In pad: Add instances" in first.advice) == (limit != "pad")


def test_a_step_that_waits_for_its_calls_is_not_told_to_add_instances_for_that_alone():
    recording = pipeline({step("net"): (21, 21, 29)}, every_ms=10)
    caller = pipeline({step("pad"): (0, 20, 30)}, every_ms=10)._pipeline.members["pad"]
    assert "saturated" in [each.kind for each in caller.explain()]
    caller._pipeline = recording._pipeline
    kinds = [each.kind for each in caller.explain()]
    assert kinds[0] == "limiting_step"
    assert "saturated" not in kinds


def test_perfetto_gets_each_step_and_the_critical_path(tmp_path):
    diamond().to_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    slices = [e for e in events if e["ph"] == "X"]
    slow = [e for e in slices if names[e["pid"]] == "pipe: step slow" and e["name"] == "model"]
    assert [e["dur"] for e in slow] == [10_000] * 40
    path = [(e["name"], e["ts"], e["dur"]) for e in slices if e.get("args", {}).get("request") == 0]
    assert path == [
        ("split: compute", 0, 1000),
        ("slow: queue", 1000, 30_000),
        ("slow: compute", 31_000, 10_000),
        ("join: compute", 41_000, 2000),
    ]


NAP = """
import time
class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.01)
        return [pb.InferenceResponse([pb.Tensor("Y", np.int32([1]))]) for _ in requests]
"""
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        for name in ("inner", "nap", "nap"):
            sent = {"requested_output_names": ["Y"], "inputs": requests[0].inputs()}
            assert not pb.InferenceRequest(model_name=name, **sent).exec().has_error()
        return [pb.InferenceResponse([pb.Tensor("Y", np.int32([1]))]) for _ in requests]
"""
ANSWERS_EARLY = """
import time
class TritonPythonModel:
    def execute(self, requests):
        answer = pb.InferenceResponse([pb.Tensor("Y", np.int32([1]))])
        requests[0].get_response_sender().send(answer, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        time.sleep(0.03)
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    free = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    with wb.serve(tmp_path_factory.mktemp("models"), **free) as server:
        serve(server, "nap", NAP)
        serve_ensemble(server, "inner", ("nap", "X", "Y"))
        serve_ensemble(server, "outer", ("nap", "X", "t"), ("inner", "t", "Y"))
        yield server


def compute_ns(model):
    [entry] = model.statistics()["model_stats"]
    parts = ("compute_input", "compute_infer", "compute_output")
    return sum(entry["inference_stats"][part]["ns"] for part in parts)


def test_an_ensembles_compute_is_its_steps_and_never_their_queues(served):
    outer, nap = served["outer"], served["nap"]
    before = compute_ns(outer), compute_ns(nap)
    clients = [threading.Thread(target=outer.infer, args=[ONE]) for _ in range(4)]
    for client in clients:
        client.start()
    for client in clients:
        client.join()
    assert compute_ns(outer) - before[0] == compute_ns(nap) - before[1] >= 8 * 10**7


@pytest.mark.parametrize("remote", [False, True])
def test_a_run_gives_each_steps_queue_and_compute(served, remote, tmp_path):
    model = (wb.connect(served.http_url) if remote else served)["outer"]
    run = model.start_load(6, seconds=0.5, warmup=0.1).result()
    assert list(run.steps) == ["nap", "inner/nap"]
    assert all(each.queue_ms > each.compute_ms >= 10 for each in run.steps.values())
    assert run.queue_ms > run.compute_ms >= 20
    assert "Step inner/nap" in repr(run)
    run.save(tmp_path / "run.wbrun")
    assert wb.read(tmp_path / "run.wbrun").steps == run.steps
    if not remote:
        assert wb.read(tmp_path / "run.wbrun").explain()[0].step == "nap"


def test_calls_from_a_python_model_are_traced_to_any_depth(served):
    caller = serve(served, "caller", CALLER)
    top = serve_ensemble(served, "top", ("caller", "X", "Y"))
    for _ in range(3):
        top.infer(ONE)
    assert {name: (s.calls, s.caller) for name, s in top.trace().steps.items()} == {
        "caller": (1, ""),
        "caller/inner/nap": (1, "caller"),
        "caller/nap": (2, "caller"),
    }
    assert list(caller.trace().steps) == ["inner/nap", "nap"]
    assert caller.trace().steps["nap"].compute_ms >= 10


def test_a_step_that_answers_before_its_batch_ends_is_still_counted(served):
    early = serve(served, "early", ANSWERS_EARLY, NUMBERS + DECOUPLED)
    serve_ensemble(served, "streamed", ("early", "X", "Y"))
    outer = serve_ensemble(served, "around", ("streamed", "X", "Y"))
    assert ask(served, "around", 1).error is None
    assert eventually(lambda: compute_ns(outer)) == compute_ns(early) >= 3 * 10**7
    assert list(outer.trace().steps) == ["streamed/early"]


def test_a_single_model_has_no_steps(served):
    served["nap"].infer(ONE)
    assert not served["nap"].trace().steps


def test_an_excerpt_keeps_the_calls_of_its_requests():
    steps = {step("pad"): (0, 2, 9), step("pad/net", model="net", caller="pad"): (3, 4, 8)}
    part = pipeline(steps, every_ms=10)._excerpt(7, 5)
    assert [len(member) for member in part._pipeline.members.values()] == [5, 5]
    assert [(s.queue_ms, s.compute_ms, s.calls) for s in part.steps.values()] == [
        (2, 7, 1),
        (1, 4, 1),
    ]


def test_every_iteration_of_a_step_is_on_the_path():
    first, again = step("loop", "a"), step("again", "a", model="loop")
    recording = pipeline({step("a"): (0, 0, 3), first: (3, 3, 5), again: (5, 5, 7)}, every_ms=10)
    numbers = recording._pipeline.calls.step
    numbers[numbers == 2] = 1
    assert "4 ms of its 7 ms there" in recording.explain()[0].text
