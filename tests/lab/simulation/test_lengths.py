"""Inputs of varying length: what they cost, how they split batches, and what padding would do."""

from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import workbench as wb
from workbench._lab.simulation.engine import BatchTiming, ModelCosts
from workbench._lab.simulation.profiling import Profiler
from workbench._lab.simulation.scenarios import BaseConfig, cases_of
from workbench._lab.simulation.simulator import Simulator
from workbench._server import BatchTimes

# A batch takes 4 ms, and 0.01 ms for each position in it.
BY_LENGTH = {n: {rows: 4e6 + 1e4 * rows * n for rows in (1, 16)} for n in (10, 30)}
MIXED = [(1, (("x", (n,)),), 0, n) for n in (10, 30)]
TEXTS = [{"x": np.ones((1, length), np.float32)} for length in (10, 10, 10, 90)]


def simulate(specs, pads=1, **options):
    costs = ModelCosts({1: BatchTiming(BY_LENGTH[10], by_length=BY_LENGTH)}, pads=pads)
    simulator = replace(Simulator.ideal(wb.CostCurve({1: 4, 16: 5})), costs=costs)
    full = {"max_queue_delay_microseconds": 10_000}
    return simulator.predict(cases_of(BaseConfig.plain(16, True), specs, 16, **full, **options))


def test_lengths_split_the_batches_and_each_padding_has_its_price():
    plain, longest, fixed = predictions = simulate(MIXED, pad_to=[None, "longest", 40])
    assert [each.mean_batch_size for each in predictions] == [1, 16, 16]
    assert plain.compute_ms == pytest.approx(4.2, rel=0.001)
    assert (longest.compute_ms, fixed.compute_ms) == pytest.approx((4 + 4.8, 4 + 6.4))
    assert [each.padding for each in predictions] == pytest.approx([0, 1 / 3, 1 / 2])
    assert "Padded to" in repr(predictions)
    with pytest.raises(wb.WorkbenchError, match=r"pad\(\)"):
        fixed.measure()


@pytest.mark.parametrize(("pads", "ms"), [(0, 4 + 3.2), (1, 4 + 4.8)])
def test_a_ragged_batch_costs_as_its_mean_or_as_its_longest(pads, ms):
    assert simulate([(1, (), 0, 10), (1, (), 0, 30)], pads).compute_ms == pytest.approx(ms)


@pytest.mark.parametrize("pad_to", [0, "shortest", 2.5, True])
def test_a_bad_padding_is_refused(pad_to):
    with pytest.raises(wb.WorkbenchError, match="'longest'"):
        simulate(MIXED, pad_to=pad_to)


def test_fixed_shapes_have_nothing_to_pad():
    with pytest.raises(wb.WorkbenchError, match="nothing to pad"):
        wb.CostCurve({1: 1}).simulate(2, pad_to=8)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    (root / "text/1").mkdir(parents=True)
    (root / "text/1/model.py").write_text(
        "import time, triton_python_backend_utils as pb\n"
        "class TritonPythonModel:\n"
        "    def execute(self, requests):\n"
        "        xs = [pb.get_input_tensor_by_name(each, 'x').as_numpy() for each in requests]\n"
        "        time.sleep(max(x.size for x in xs) / 5000)\n"
        "        return [pb.InferenceResponse([pb.Tensor('y', x)]) for x in xs]\n"
    )
    (root / "text/config.pbtxt").write_text(
        'backend: "python" max_batch_size: 4 dynamic_batching { }\n'
        'input { name: "x" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true }\n'
        'output { name: "y" data_type: TYPE_FP32 dims: -1 }'
    )
    with wb.serve(root, http_port=0, grpc_port=0, metrics_port=0) as server:
        yield server["text"]


@pytest.mark.parametrize("inputs", [TEXTS, TEXTS[::-1]])
@pytest.mark.parametrize(("combine", "pair_ms"), [(max, 10 + 80 * (1 - 0.75**2)), (sum, 60)])
def test_the_curve_is_the_mean_over_all_the_inputs(text, monkeypatch, inputs, combine, pair_ms):
    def on_a_virtual_clock(self, instances, batches, **how):
        times = [combine(row["x"].size for row in batch) * 10**6 for batch in batches]
        return BatchTimes([[(ns, ns)] for ns in times], 0.01, 0)

    monkeypatch.setattr(Profiler, "_time", on_a_virtual_clock)
    monkeypatch.setattr(text._core, "open_instances", lambda *_: text._core.hold_collections())
    curve = text.cost_curve(inputs=inputs)
    assert (curve(1), curve(2)) == pytest.approx((30, pair_ms))
    assert {length: each(1) for length, each in curve.by_length.items()} == {10: 10, 90: 90}
    assert "inputs of length 10 to 90" in repr(curve)


@pytest.mark.slow
def test_a_real_model_is_timed_and_simulated_with_its_mix(text, brief):
    plain, padded = text.simulate(1, inputs=TEXTS, pad_to=[None, 180])
    assert plain._simulator.curve.by_length[90](1) > 18
    assert plain.compute_ms < padded.compute_ms
    assert padded.padding == pytest.approx(1 - 30 / 180, abs=0.001)
    assert "The cost of lengths above 90 is extrapolated." in padded.notices


@pytest.mark.slow
def test_a_guessed_size_is_mentioned(server, brief):
    model = server.add("centred", lambda x: x - x.mean(), example=np.ones((3, 2)))
    notice = model.benchmark(1, seconds=0.1).result()[0].notices[-1]
    assert "were made up" in notice
    assert notice in repr(model.cost_curve())
    assert notice in model.simulate(1, requests=100).notices


@pytest.mark.slow
def test_measuring_a_step_that_pads_leaves_the_model_behind_it_alone(server, brief, caplog):
    graph = "g (float[N, L] x) => (float[N, L] y) { y = Neg(x) }"
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = server.add("encode", onnx.parser.parse_model(f"{header} {graph}"))
    padded = model.pad(inputs=TEXTS)
    before = model.statistics()
    measured = padded.simulate(4, inputs=TEXTS).measure(0.3).result().measured
    assert model.statistics() == before
    assert not caplog.records
    assert "shared" not in measured.marks
