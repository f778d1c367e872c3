"""Loads on decoupled models and on sequence models."""

import csv
import json
import time

import numpy as np
import pytest

import workbench as wb
from workbench._cli import main

TENSORS = """backend: "python" max_batch_size: 2
input { name: "X" data_type: TYPE_INT32 dims: 1 }
output { name: "Y" data_type: TYPE_INT32 dims: 1 }
"""
SEQUENCES = """sequence_batching {
  max_sequence_idle_microseconds: 600000000
  control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } }
}"""
WRITES_DOWN = """import json, triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            x = pb.get_input_tensor_by_name(request, "X").as_numpy()
            if request.correlation_id():
                with open(%r, "a") as file:
                    step = [request.correlation_id(), request.flags(), x.item()]
                    print(json.dumps(step), file=file)
            responses.append(pb.InferenceResponse([pb.Tensor("Y", x)]))
        return responses
"""
ITERATIVE = """model_transaction_policy { decoupled: true }
sequence_batching { iterative_sequence: true oldest { max_candidate_sequences: 2 } }"""
COUNTS_DOWN = """import time, numpy as np, triton_python_backend_utils as pb
class TritonPythonModel:
    left = {}
    def execute(self, requests):
        time.sleep(0.002)
        for request in requests:
            key = request.correlation_id()
            x = pb.get_input_tensor_by_name(request, "X").as_numpy().item()
            left = self.left[key] = self.left.get(key, x) - 1
            response = pb.InferenceResponse([pb.Tensor("Y", np.int32([[left]]))])
            request.get_response_sender().send(response, int(left == 0))
            if left:
                request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""
WRAPS_TOKENS = """platform: "ensemble"
input { name: "n" data_type: TYPE_INT64 dims: -1 }
output { name: "output" data_type: TYPE_INT64 dims: -1 }
ensemble_scheduling { step { model_name: "tokens" model_version: -1
  input_map { key: "n" value: "n" } output_map { key: "output" value: "output" } } }"""
START, END = 1, 2


def tokens(n):
    time.sleep(0.02)
    for number in range(abs(int(n[0]))):
        time.sleep(0.002)
        yield number
    if n[0] < 0:
        raise ValueError("out of tokens")
    time.sleep(0.01)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m")
    for name, config, code in (
        ("steps", SEQUENCES, WRITES_DOWN % str(folder / "seen")),
        ("iterative", ITERATIVE, COUNTS_DOWN),
    ):
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(TENSORS + config)
        (folder / name / "1/model.py").write_text(code)
    with wb.serve(folder, http_port=0, grpc_port=0, metrics_port=0) as server:
        server.add("tokens", tokens, example=np.array([1]))
        yield server


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_stream_is_timed_to_its_first_and_last_response(server, protocol, tmp_path):
    options = {"inputs": [{"n": [5]}, {"n": [-2]}], "arrivals": [0, 0.01, 0.02, 0.03]}
    run = server["tokens"].start_load(protocol=protocol, **options).result()
    assert (run.requests, run.errors, run.responses) == (2, 2, 10)
    assert "out of tokens" in run.notices[-1]
    assert run.responses_per_second == pytest.approx(5 * run.throughput)
    first, between = run.first_response_ms["mean"], run.between_responses_ms["mean"]
    assert first > 22
    assert run.latency_ms["mean"] == pytest.approx(first + 4 * between)

    run.save(tmp_path / "a.wbrun")
    saved = wb.read(tmp_path / "a.wbrun")
    assert (saved.responses, saved.first_response_ms) == (10, run.first_response_ms)
    assert saved.between_responses_ms == run.between_responses_ms
    [row] = csv.DictReader(wb.compare(saved).to_csv().splitlines())
    assert float(row["first_response_mean_ms"]) == pytest.approx(first, rel=1e-4)


def test_an_iterative_model_needs_no_options_and_its_iterations_are_recorded(server):
    model = server["iterative"]
    run = model.start_load(arrivals=[0] * 6).result()
    assert (run.requests, run.errors, run.responses) == (6, 0, 48)
    recording = model.trace()
    responses, places = recording.responses, recording.places
    assert np.bincount(responses["request"]).tolist() == [8] * 6
    assert np.bincount(places["request"]).tolist() == [8] * 6
    assert len(set(zip(places["batch"], places["slot"], strict=True))) == 48
    assert recording.requests["replied_ms"].tolist() == responses["at_ms"][7::8].tolist()
    assert "of 2 places" in model.explain()[-1].text
    time.sleep(0.26)  # until the last window of the activity has closed
    assert sum(window["throughput"] for window in model.activity().windows) == 6 * 4


def test_an_ensemble_that_streams_is_explained_to_its_last_response(server):
    (server.repository / "wraps/1").mkdir(parents=True)
    (server.repository / "wraps/config.pbtxt").write_text(WRAPS_TOKENS)
    server.load("wraps")
    model = server["wraps"]
    assert [len(list(model.stream([4]))) for _ in range(3)] == [4] * 3
    assert np.bincount(model.trace().responses["request"]).tolist() == [4] * 3
    assert "It got 4 responses" in model.explain()[-1].text


def test_perf_reports_responses_a_second(server, tmp_path, capsys):
    file = tmp_path / "out.csv"
    main(
        [
            "perf",
            "-m",
            "tokens",
            "-u",
            server.http_url,
            "--async",
            "--streaming",
            "-p",
            "100",
            "-f",
            str(file),
        ]
    )
    [row] = csv.DictReader(file.read_text().splitlines())
    assert float(row["Response Throughput"]) == pytest.approx(
        8 * float(row["Inferences/Second"]), rel=1e-3
    )
    assert "First ms" in capsys.readouterr().out


def sequences_seen(server):
    """Each sequence's values. Every one must have been started once and ended once."""
    by_id = {}
    for line in (file := server.repository / "seen").read_text().splitlines():
        name, flags, value = json.loads(line)
        by_id.setdefault(name, []).append((flags, value))
    file.unlink()
    for steps in by_id.values():
        flags = [flags for flags, _ in steps]
        assert flags == ([START, *[0] * (len(flags) - 2), END] if flags[1:] else [START | END])
    return [[value for _, value in steps] for steps in by_id.values()]


def test_more_clients_than_slots_take_turns_and_a_stop_ends_every_sequence(server):
    load = server["steps"].start_load(3, sequence_length=4, protocol="grpc", warmup=0)
    while not (load.windows or load.done):
        time.sleep(0.02)
    load.stop()
    assert load.result().errors == 0
    lengths = [len(values) for values in sequences_seen(server)]
    assert max(lengths) == 4
    assert sum(length < 4 for length in lengths) <= 3


def test_the_streams_of_a_file_are_the_sequences(server, tmp_path):
    scripts = [[1, 2, 3], [7]]
    (file := tmp_path / "d.json").write_text(
        json.dumps({"data": [[{"X": [x]} for x in each] for each in scripts]})
    )
    assert server["steps"].start_load(1, inputs=file, seconds=0.2, warmup=0).result().errors == 0
    *whole, _ = sequences_seen(server)
    assert whole == (scripts * len(whole))[: len(whole)]


def test_a_sequence_length_is_refused_for_other_models(server):
    with pytest.raises(wb.WorkbenchError, match="takes no sequences"):
        server["tokens"].start_load(sequence_length=3)


def test_requests_that_come_together_get_sequences_of_their_own(server):
    run = server["steps"].start_load(arrivals=[0, 0, 0.05, 0.05, 0.1], sequence_length=4).result()
    assert (run.requests, run.errors) == (5, 0)
    assert len(sequences_seen(server)) >= 2


def test_a_load_gives_up_on_streams_that_never_end(server, monkeypatch):
    monkeypatch.setattr("workbench._lab.load.runner._FIRST_STREAM_SECONDS", 0.5)
    with pytest.raises(wb.WorkbenchError, match="no stream ended within"):
        server["tokens"].benchmark(2, inputs=[[10**9]], seconds=0.1).result()
    assert len(list(server["tokens"].stream([2]))) == 2
