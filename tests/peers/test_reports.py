"""What both servers report after the same history: statistics, metrics and the index."""

import json
import uuid

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import shared_memory

from tests.server.protocol.rig import A, call, eventually, pair_request, tensor


def without_times(value):
    if isinstance(value, list):
        return [without_times(item) for item in value]
    if isinstance(value, dict):
        times = ("ns", "last_inference")
        return {k: type(v) if k in times else without_times(v) for k, v in value.items()}
    return value


def send_history(server, model):
    """A request, the same again, another of one row, one that fails and one that is invalid."""
    bodies = [pair_request(), pair_request()]
    bodies += [{"inputs": [tensor(name, [[n, 0]]) for name in "ab"]} for n in (5, -2)]
    for body in [*bodies, {"inputs": [tensor("a", [[1, 2]])]}]:
        server.call("POST", f"/v2/models/{model}/infer", body)

    def statistics():
        (stats,) = server.call("GET", f"/v2/models/{model}/stats").json["model_stats"]
        # Triton counts a request a moment after it has answered.
        return stats["inference_stats"]["fail"]["count"] and without_times(stats)

    return eventually(statistics)


def scrape(server):
    text = call(server.metrics, "GET", "/metrics").body.decode()
    return {family.name: family for family in text_string_to_metric_families(text)}


def counts(server, model):
    return {
        (name, sample.labels.get("reason")): sample.value
        for name, family in scrape(server).items()
        for sample in family.samples
        if sample.labels.get("model") == model and name.startswith("nv_") and "duration" not in name
    }


def control(server, action, **parameters):
    reply = server.call("POST", f"/v2/repository/models/spare/{action}", {"parameters": parameters})
    assert reply.status == 200, reply.body


def index(server):
    rows = server.call("POST", "/v2/repository/index").json
    return [row for row in rows if row["name"] == "spare"]


def test_a_models_life_from_load_to_unload(servers):
    def life(server):
        seen = {"before": index(server)}
        control(server, "load")
        seen |= {"loaded": index(server), "statistics": send_history(server, "spare")}
        seen["metrics"] = counts(server, "spare")
        config = server.call("GET", "/v2/models/spare/config").json | {"max_batch_size": 16}
        control(server, "load", config=json.dumps(config))
        seen["override"] = server.call("GET", "/v2/models/spare/config").json
        control(server, "unload")
        eventually(lambda: index(server)[0]["state"] == "UNAVAILABLE")
        seen["unloaded"] = index(server)
        return seen | {
            "status": server.call("POST", "/v2/models/spare/infer", pair_request()).status
        }

    theirs, ours = map(life, servers)
    for stage in theirs:
        assert ours[stage] == theirs[stage], stage
    assert ours["statistics"]["inference_count"] == 5


def test_a_cache_hit_is_counted_alike(servers):
    theirs, ours = (send_history(server, "counted") for server in servers)
    assert ours == theirs
    assert ours["inference_stats"]["cache_hit"]["count"] == 1


def test_the_metrics_have_the_same_names_types_and_labels(servers):
    theirs, ours = (
        {
            name: (f.type, sorted(f.samples[0].labels))
            for name, f in scrape(server).items()
            if f.samples
        }
        for server in servers
    )
    whole_cache = {name for name in theirs if "_cache_" in name and "per_model" not in name}
    assert theirs.keys() - ours.keys() - whole_cache == {
        "nv_pinned_memory_pool_total_bytes",
        "nv_pinned_memory_pool_used_bytes",
    }
    assert ours.keys() - theirs.keys() == {
        "nv_model_load_duration_secs",  # later versions of Triton have it
        "workbench_batch_size",
        "workbench_request_duration_seconds",
    }
    for name in ours.keys() & theirs.keys():
        assert ours[name] == theirs[name], name


def test_the_extensions_differ_only_by_cuda(servers):
    theirs, ours = (server.call("GET", "/v2").json for server in servers)
    assert ours["name"] == theirs["name"]
    assert ours["extensions"] == [e for e in theirs["extensions"] if e != "cuda_shared_memory"]


def test_shared_memory_is_answered_alike(servers):
    key = f"/workbench-test-{uuid.uuid4().hex}"
    handle = shared_memory.create_shared_memory_region("r", key, 64)
    region = "/v2/systemsharedmemory/region/r"
    place = {"shared_memory_region": "r", "shared_memory_byte_size": 16}
    body = pair_request(
        outputs=[{"name": "sum", "parameters": place | {"shared_memory_offset": 16}}]
    )
    body["inputs"][0] = {"name": "a", "datatype": "INT32", "shape": [2, 2], "parameters": place}

    def use(server):
        shared_memory.set_shared_memory_region(handle, [A, A])
        server.call("POST", f"{region}/register", {"key": key, "offset": 0, "byte_size": 64})
        seen = [server.call("GET", f"{region}/status").json]
        seen.append(server.call("POST", "/v2/models/pair/infer", body).json)
        seen.append(shared_memory.get_contents_as_numpy(handle, np.int32, [4], 16).tolist())
        return [*seen, server.call("POST", f"{region}/unregister").status]

    try:
        theirs, ours = map(use, servers)
    finally:
        shared_memory.destroy_shared_memory_region(handle)
    assert ours == theirs
    assert ours[2] == [11, 22, 33, 44]


def test_an_ensembles_compute_is_the_sum_of_its_steps_and_its_queue_is_not(servers):
    parts = ("queue", "compute_input", "compute_infer", "compute_output")

    def read(server, model):
        (stats,) = server.call("GET", f"/v2/models/{model}/stats").json["model_stats"]
        times = stats["inference_stats"]
        in_batches = sum(batch["compute_infer"]["ns"] for batch in stats["batch_stats"])
        counts = [times["success"]["count"], stats["inference_count"], stats["execution_count"]]
        return np.array([*counts, *(times[part]["ns"] for part in parts), in_batches])

    def gained(server):
        before = [read(server, model) for model in ("twice", "pair")]
        for _ in range(20):
            assert server.call("POST", "/v2/models/twice/infer", pair_request()).status == 200
        eventually(lambda: read(server, "twice")[2] == before[0][2] + 20)
        eventually(lambda: read(server, "pair")[2] == before[1][2] + 40)
        return read(server, "twice") - before[0], read(server, "pair") - before[1]

    for server in servers:
        ensemble, member = gained(server)
        assert ensemble[:3].tolist() == [20, 40, 20]
        assert ensemble[4:].tolist() == member[4:].tolist()
        assert ensemble[3] < member[3]
