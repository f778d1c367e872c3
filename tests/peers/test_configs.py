"""Both servers accept the same configs and fill them in alike, or refuse them alike."""

import pytest

from tests.peers.repository import PAIR, STEPS, step, store, tensors
from tests.peers.servers import both
from tests.peers.test_http import understood
from tests.server.protocol.rig import eventually, pair_request

WARMUP_INPUTS = """
    inputs { key: "a" value { data_type: TYPE_INT32 dims: [2] zero_data: true } }
    inputs { key: "b" value { data_type: TYPE_INT32 dims: [2] zero_data: true } }
"""
ACCEPTED = {
    "bare": "",
    "no_batching": PAIR.replace("max_batch_size: 4", "") + "dynamic_batching {}",
    "priorities": PAIR
    + """dynamic_batching {
      preferred_batch_size: [4, 2] priority_levels: 2 default_priority_level: 2
      default_queue_policy { max_queue_size: 3 timeout_action: DELAY }
      priority_queue_policy { key: 1 value { default_timeout_microseconds: 9 } }
    }""",
    "groups": PAIR + 'instance_group [{ kind: KIND_AUTO }, { name: "g" kind: KIND_MODEL }]',
    "absent_version": PAIR + "version_policy { specific { versions: [1, 2] } }",
    "extras": PAIR
    + 'parameters { key: "k" value { string_value: "v" } } metric_tags { key: "t" value: "u" }',
    "no_strategy": PAIR + "sequence_batching {}",
    "warmup": PAIR + f'model_warmup {{ name: "w" batch_size: 2 count: 3 {WARMUP_INPUTS} }}',
}
REFUSED = {
    "other_name": PAIR + 'name: "else"',
    "field_twice": PAIR + "max_batch_size: 4",
    "preferred_too_large": PAIR + "dynamic_batching { preferred_batch_size: [5] }",
    "no_default_priority": PAIR + "dynamic_batching { priority_levels: 2 }",
    "two_schedulers": PAIR + "dynamic_batching {} sequence_batching {}",
    "zero_dim": PAIR + tensors("input", "c", "INT32", [0]),
    "no_dims": PAIR + 'input { name: "c" data_type: TYPE_INT32 }',
    "bad_reshape": PAIR + tensors("input", "c", "INT32", [2], "reshape { shape: [3] }"),
    "flat_image": PAIR + tensors("input", "c", "FP32", [2], "format: FORMAT_NHWC"),
    "no_labels": PAIR + tensors("output", "c", "FP32", [2], 'label_filename: "absent.txt"'),
    "gpus_on_cpu": PAIR + "instance_group { kind: KIND_CPU gpus: [0] }",
}


def ensemble(steps, head=PAIR):
    return f"{head} ensemble_scheduling {{ {steps} }}"


SAME = {"sum": "sum", "difference": "difference"}
REFUSED_ENSEMBLES = {
    "absent_member": ensemble(step("absent", {"a": "a", "b": "b"}, SAME)),
    "unknown_tensor": ensemble(step("pair", {"a": "a", "c": "b"}, SAME)),
    "unused_input": ensemble(step("pair", {"a": "a", "b": "a"}, SAME)),
    "other_type": ensemble(STEPS, PAIR.replace("INT32", "INT64")),
    "reshaped_input": ensemble(STEPS, PAIR.replace("[2] ", "[2] reshape { shape: [2, 1] }", 1)),
    "larger_batch": ensemble(STEPS, PAIR.replace("size: 4", "size: 8")),
    "with_batcher": ensemble(STEPS, PAIR + "instance_group { count: 1 }"),
}


@pytest.fixture(scope="module")
def servers(peers, tmp_path_factory):
    repository = tmp_path_factory.mktemp("configs") / "models"
    for name, config in {"pair": PAIR, "member": PAIR, **ACCEPTED, **REFUSED}.items():
        store(repository, name, "pair", config)
    for name, config in REFUSED_ENSEMBLES.items():
        store(repository, name, None, config)
    # A member of its own, because in Triton even a refused ensemble holds on to its members.
    store(repository, "twice", None, ensemble(STEPS.replace('"pair"', '"member"')))
    with both(peers, repository, "--model-control-mode=explicit") as pair:
        yield pair


def control(server, action, name, **parameters):
    return server.call("POST", f"/v2/repository/models/{name}/{action}", {"parameters": parameters})


def counts(server, name):
    (stats,) = server.call("GET", f"/v2/models/{name}/stats").json["model_stats"]
    sizes = {row["batch_size"]: row["compute_infer"]["count"] for row in stats["batch_stats"]}
    return stats["inference_count"], stats["execution_count"], sizes


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_config_is_completed_alike(servers, name):
    def load(server):
        loaded = control(server, "load", name)
        assert loaded.status == 200, loaded.body
        paths = (f"/v2/models/{name}", f"/v2/models/{name}/config")
        return [understood(server.call("GET", path)) for path in paths], counts(server, name)

    theirs, ours = map(load, servers)
    assert ours == theirs


@pytest.mark.parametrize("name", REFUSED | REFUSED_ENSEMBLES)
def test_a_config_is_refused_by_both(servers, name):
    theirs, ours = (control(server, "load", name) for server in servers)
    assert theirs.status in (400, 500)
    assert ours.status == 400


def test_an_ensemble_follows_its_member(servers):
    def life(server):
        def ready():
            return [server.call("GET", f"/v2/models/{m}/ready").status for m in ("twice", "member")]

        control(server, "load", "twice")
        server.call("POST", "/v2/models/twice/infer", pair_request())
        eventually(lambda: counts(server, "twice")[0] and counts(server, "member")[1] == 2)
        seen = [ready(), counts(server, "twice"), counts(server, "member")]
        control(server, "unload", "twice", unload_dependents=True)
        seen.append(ready())
        for action, name in [("load", "twice"), ("unload", "member"), ("load", "member")]:
            control(server, action, name)
            seen.append(ready())
        return seen

    theirs, ours = map(life, servers)
    assert ours == theirs
