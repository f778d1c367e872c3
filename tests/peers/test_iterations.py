"""Iterative sequences make the same batches on Triton, on the workbench and in the pure policy."""

import contextlib
import json
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc

from tests.models.python_backend.models import eventually
from tests.peers.repository import store, tensors
from tests.peers.servers import both
from tests.server.scheduling.test_iterative import generate, prompts

RUN_MS = 300
# Triton loses a request that has waited for a slot for longer than the idle limit.
ITERATIVE = "iterative_sequence: true max_sequence_idle_microseconds: 60000000"
DECOUPLED = "model_transaction_policy { decoupled: true }"
OLDEST = "oldest { max_candidate_sequences: 3 max_queue_delay_microseconds: 200000 }"
MODELS = {
    "direct": ("direct {}", DECOUPLED),
    "direct_whole": ("direct {}", ""),
    "oldest": (OLDEST, DECOUPLED),
    "oldest_whole": (OLDEST, ""),
}
# Under `oldest`, one that arrives in mid-iteration races those that come back in Triton.
ARRIVALS = {"direct {}": "0:6 150:1 200:3 250:2 1000:1", OLDEST: "0:4 20:1 40:2 200:2"}


def config(scheduler, run_ms):
    return (
        f"max_batch_size: 3 {scheduler}\n"
        f'parameters {{ key: "ms" value {{ string_value: "{run_ms}" }} }}\n'
        + tensors("input", "n", "INT32", [1])
        + tensors("output", "batches", "BYTES", [1])
    )


@pytest.fixture(scope="module")
def pair(peers, tmp_path_factory):
    repository = tmp_path_factory.mktemp("iterations") / "models"
    for name, (strategy, policy) in MODELS.items():
        scheduler = f"sequence_batching {{ {ITERATIVE} {strategy} }} {policy}"
        store(repository, name, "iterate", config(scheduler, RUN_MS))
    store(repository, "stepwise", "iterate", config("sequence_batching {}", 0))
    with both(peers, repository, "--disable-auto-complete-config") as servers:
        yield servers


@contextlib.contextmanager
def stream(server):
    """The client, and a queue of its results and errors."""
    results = queue.SimpleQueue()
    with grpc.InferenceServerClient(server.grpc) as client:
        client.is_server_live()
        client.start_stream(lambda result, error: results.put(error or result))
        try:
            yield client, results
        finally:
            client.stop_stream(cancel_requests=True)


def send(client, model, length, **options):
    n = grpc.InferInput("n", [1, 1], "INT32").set_data_from_numpy(np.int32([[length]]))
    client.async_stream_infer(model, [n], **options)


def perform(server, model):
    """Each batch's members in the order that they ran, and how many responses came."""
    sent, batches, responses = prompts(ARRIVALS[MODELS[model][0]]), {}, 0
    with stream(server) as (client, results):
        start = time.monotonic()
        for each in sent:
            time.sleep(max(0, start + each.queued_ns / 1e9 - time.monotonic()))
            send(client, model, each.length, request_id=each.name)
        unfinished = len(sent)
        while unfinished:
            result = results.get(timeout=15)
            responses += 1
            unfinished -= result.get_response().parameters["triton_final_response"].bool_param
            for batch in json.loads(result.as_numpy("batches").item()):
                batches[batch["began"]] = batch["members"]
    return [batches[began] for began in sorted(batches)], responses


def test_both_servers_form_the_iterations_that_the_policy_predicts(pair):
    def agrees(model):
        strategy, decoupled = MODELS[model]
        sent = prompts(ARRIVALS[strategy])
        predicted = generate(strategy, sent, size=3, run_ms=RUN_MS)[0].groups.split()
        seen = []
        for server in pair:
            for _ in range(5):  # a busy machine can move an arrival to another iteration
                batches, responses = perform(server, model)
                groups = [sorted("".join(name for name, _ in batch)) for batch in batches]
                if groups == list(map(sorted, predicted)):
                    break
            assert groups == list(map(sorted, predicted)), (model, server.log.name)
            assert responses == sum(each.length if decoupled else 1 for each in sent)
            seen.append(batches if "direct" in model else list(map(sorted, batches)))
        assert seen[0] == seen[1]  # with the flags and, under direct, each request's row

    with ThreadPoolExecutor() as pool:
        list(pool.map(agrees, MODELS))


def test_a_request_that_cannot_be_rescheduled_fails_where_triton_only_logs_it(pair):
    phrase = "Request is released with TRITONSERVER_REQUEST_RELEASE_RESCHEDULE"
    with stream(pair[0]) as (triton, _), stream(pair[1]) as (ours, results):
        for client in (triton, ours):
            send(client, "stepwise", 2, sequence_id=900, sequence_start=True)
        assert phrase in str(results.get(timeout=15))
        assert eventually(lambda: phrase in pair[0].log.read_text())


def test_each_iteration_counts_in_the_statistics(pair):
    def counts(server):
        with grpc.InferenceServerClient(server.grpc) as client:
            stats = client.get_inference_statistics("oldest_whole").model_stats[0]
        return np.array(
            [stats.inference_count, stats.execution_count, stats.inference_stats.success.count]
        )

    for server in pair:
        before = counts(server)
        with stream(server) as (client, results):
            send(client, "oldest_whole", 3)
            results.get(timeout=15)
        time.sleep(0.2)  # Triton counts after it has answered
        assert (counts(server) - before).tolist() == [3, 3, 3], server.log.name
