"""Ensembles: on an ideal server against what can be worked out on paper, and then for real."""

import json
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.lab.simulation.models import ensemble, joiner, sleeper
from tests.lab.simulation.test_live import PORTS, files, run_command
from workbench._api.change import diff_of
from workbench._lab.simulation import pipeline_engine
from workbench._lab.simulation.engine import BatchTiming, ModelCosts, Overheads
from workbench._lab.simulation.pipeline_engine import PipelineCosts
from workbench._lab.simulation.scenarios import BaseConfig
from workbench._lab.simulation.simulator import Simulator
from workbench._lab.traffic import Traffic
from workbench._lab.tuning import tuner
from workbench._lab.tuning.result import ConfigEditor
from workbench._lab.tuning.tuner import Tuner
from workbench._models.loading.pipeline_steps import PipelineStep

CHAIN = {"a": "", "b": "a", "c": "b"}
DIAMOND = {"a": "", "b": "a", "c": "a", "d": "bc"}


def ideal(graph, cores=0, limits="", **ms):
    """`graph` gives the steps before each. "A" is a second step that uses the model "a"."""
    steps = [PipelineStep(name, name.lower(), None, tuple(after)) for name, after in graph.items()]
    curves = {name: wb.CostCurve(c if isinstance(c, dict) else {1: c}) for name, c in ms.items()}
    models, bases = {}, {}
    for name, curve in curves.items():
        models[name] = ModelCosts(
            {1: BatchTiming({n: t * 1e6 for n, t in curve.ms.items()}, cores)}
        )
        plain = BaseConfig.plain(max(curve.ms))
        bases[name] = BaseConfig(plain.text.replace("{ }", f"{{ {limits} }}"), plain.complete)
    whole = BaseConfig.plain(1)
    costs = PipelineCosts(steps, models, [[(1, (), 0, 0)] * len(steps)])
    return Simulator(BaseConfig(whole.text, whole.complete, bases), curves, costs, Overheads())


@pytest.fixture
def two_cores(monkeypatch):
    for module in (pipeline_engine, tuner):
        monkeypatch.setattr(module, "core_count", lambda: 2)
    monkeypatch.setattr(tuner, "_PIPELINE_REQUESTS", 200)


def test_a_chain_is_as_slow_as_its_slowest_step_and_queues_there():
    alone, crowded = ideal(CHAIN, a=2, b=20, c=3).simulate([1, 8])
    assert alone.latency_ms["mean"] == pytest.approx(25)
    assert crowded.throughput == pytest.approx(50)
    steps = crowded.steps
    assert [step.compute_ms for step in steps.values()] == pytest.approx([2, 20, 3])
    assert (steps["b"].queue_ms, crowded.queue_ms) == pytest.approx((135, 135), rel=0.02)
    assert [step.busy for step in steps.values()] == pytest.approx([0.1, 1, 0.15], abs=0.01)


def test_a_padded_model_stands_idle_while_the_other_steps_hold_the_interpreter():
    chain = replace(ideal(CHAIN, a=1, b={1: 10, 8: 10}, c=1), overheads=Overheads(handover=10**6))
    chain.base_config.steps["b"] = BaseConfig.plain(8, variable_shapes=True)
    plain, padded = chain.simulate(1, steps={"b": {"pad_to": [None, "longest"]}})
    assert padded.steps["b"].compute_ms - plain.steps["b"].compute_ms == pytest.approx(2, abs=0.01)


def test_a_join_waits_for_its_slowest_branch():
    prediction = ideal(DIAMOND, a=1, b=7, c=4, d=2).simulate(1)
    assert prediction.latency_ms["mean"] == pytest.approx(1 + 7 + 2)
    assert prediction.compute_ms == pytest.approx(1 + 7 + 4 + 2)


def test_two_steps_that_use_one_model_share_its_instances():
    twice = ideal({"a": "", "A": "a"}, a=5)
    predictions = twice.simulate(8, steps={"a": {"instance_count": [1, 2]}})
    assert [each.throughput for each in predictions] == pytest.approx([100, 200], rel=0.01)
    assert "instances 2" in repr(predictions)


def test_each_step_follows_its_own_batching():
    change = {"b": {"max_queue_delay_microseconds": 50_000, "preferred_batch_size": [4]}}
    prediction = ideal(CHAIN, a=1, b={1: 10, 8: 10}, c=1).simulate(4, steps=change)
    assert [step.mean_batch_size for step in prediction.steps.values()] == [1, 4, 1]
    assert prediction.settings["b"]["preferred_batch_size"] == [4]


@pytest.mark.parametrize(("cores", "throughput"), [(0.01, 250), (1, 2000 / 12), (2, 1000 / 12)])
def test_steps_that_compute_share_the_cores(two_cores, cores, throughput):
    prediction = ideal(CHAIN, cores, a=4, b=4, c=4).simulate(30)
    assert prediction.throughput == pytest.approx(throughput, rel=0.03)


def test_a_request_that_two_steps_refuse_fails_once():
    limited = ideal(
        DIAMOND, limits="default_queue_policy { max_queue_size: 1 }", a=1, b=9, c=9, d=1
    )
    prediction = limited.simulate(rate=500, arrivals="even")
    assert prediction.throughput == pytest.approx(1000 / 9, rel=0.01)
    assert (prediction.requests + prediction.errors) / prediction.seconds == pytest.approx(
        500, 0.02
    )


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"instance_count": 2}, r"steps=\{'a': \{'instance_count': 2\}\}"),
        ({"steps": {"z": {}}}, "the models are a, b, c"),
        ({"steps": {"a": 2}}, "a dict of settings for each model"),
        ({"steps": {"a": {"instances": 2}}}, "no setting 'instances'"),
    ],
)
def test_bad_settings_name_the_fix(options, fix):
    with pytest.raises(wb.WorkbenchError, match=fix):
        ideal(CHAIN, a=1, b=1, c=1).simulate(1, **options)


def tuned(simulator):
    editor = ConfigEditor(diff_of, dict, {}.get)
    return Tuner(lambda *_: simulator, Traffic._of(concurrency=16), 500, editor).result()


def test_the_tuner_changes_equal_bottlenecks_together_and_leaves_the_rest(two_cores):
    found = tuned(ideal(CHAIN, a=8, b=1, c=8))
    assert [each["instance_count"] for each in found.winner.settings.values()] == [4, 1, 4]
    assert found.winner.throughput == pytest.approx(500, rel=0.02)
    assert [name in found.diff for name in ("a/config", "b/config", "c/config")] == [1, 0, 1]


def test_the_tuner_adds_no_instance_that_has_no_core(two_cores):
    found = tuned(ideal({"a": "", "b": "a"}, cores=1, a=8, b=1))
    assert {s["instance_count"] for point in found.points for s in point.settings.values()} == {1}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    sleeper(root / "quick", batch_ms=1, request_ms=0)
    sleeper(root / "slow", batch_ms=20, request_ms=0)
    joiner(root / "join", batch_ms=1, request_ms=0)
    ensemble(root / "inner", quick="x", slow="quick")
    ensemble(root / "outer", inner="x", quick="x", join="inner quick")
    return root


@pytest.mark.slow
def test_a_nested_ensemble_is_predicted_measured_and_tuned(repository, monkeypatch, brief):
    monkeypatch.setattr(tuner, "_MEASURE_SECONDS", (0.1, 0.1))
    monkeypatch.setattr(tuner, "_FINALISTS", 1)
    monkeypatch.setattr(tuner, "_PIPELINE_REQUESTS", 100)
    with wb.serve(repository, **PORTS) as server:
        outer, slow, join = server["outer"], server["slow"], server["join"]
        for model in (slow, join):
            model.configure(max_queue_delay_microseconds=150_000)
        before = files(repository), [server[name].statistics() for name in ("outer", "slow")]
        change = {"join": {"max_queue_delay_microseconds": 0}}
        prediction = outer.simulate(2, steps=change)
        measured = prediction.measure(0.5).result().measured
        assert list(prediction.steps) == list(measured.steps)
        assert set(prediction.steps) == {"inner/quick", "inner/slow", "quick", "join"}
        assert prediction.steps["inner/slow"].queue_ms > 100 < measured.steps["inner/slow"].queue_ms
        assert "slow" in repr(prediction.recording.explain())
        with pytest.raises(wb.WorkbenchError, match="quick, slow, join"):
            outer.stepper()

        found = outer.tune(p99_ms=250, concurrency=2).result()
        assert (files(repository), [outer.statistics(), slow.statistics()]) == before
        texts = slow.config_text, join.config_text
        join.apply(join.config_text + "\n# an edit\n")
        with pytest.raises(wb.WorkbenchError, match="Search again"):
            found.apply()
        assert (slow.config_text, found.applied) == (texts[0], False)
        join.apply(texts[1])
        assert found.apply().diff == found.diff
        assert found.applied
        assert outer.simulate(2).settings == found.winner.settings
        join.configure(max_batch_size=7)
        assert not found.applied


@pytest.mark.slow
def test_a_step_is_timed_with_what_the_steps_before_give_it(server, brief):
    def twice(ids):
        return np.hstack([ids, ids])

    texts = [{"ids": np.ones((1, length), np.float32)} for length in (5, 40)]
    pipeline = server.add_pipeline("text", [twice, np.negative], example=texts)
    curves = pipeline.cost_curve(inputs=texts)
    assert [list(curve.by_length) for curve in curves.values()] == [[5, 40], [10, 80]]
    assert "text_negative" in repr(curves)


@pytest.mark.slow
def test_the_command_takes_an_ensemble(repository):
    step = ("--step", "slow:max_batch_size=1")
    done = run_command(repository / "inner", "--concurrency", 3, *step, "--json")
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert figures["steps"]["slow"]["mean_batch_size"] == 1
    assert figures["steps"]["slow"]["queue_ms"] > figures["steps"]["quick"]["queue_ms"]
