"""A config sent with a load call runs and reads nothing new, unless uploads are allowed."""

import json

import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import workbench as wb
from tests.server.faults.test_access import PORTS
from tests.server.protocol import rig
from workbench._base.errors import RequestError
from workbench._server.frontends.overrides import check_override
from workbench._triton.config import from_json

LABELLED = 'max_batch_size: 4 output { name: "y" label_filename: "labels.txt" }'
TENSORS = """
input { name: "x" data_type: TYPE_FP32 dims: [3] }
output { name: "y" data_type: TYPE_FP32 dims: [3] }
"""
X = {"name": "x", "data_type": "TYPE_FP32", "dims": [3]}
Y = X | {"name": "y"}


def parameter(key, value):
    return {"parameters": {key: {"string_value": value}}}


def warmup(**data):
    sample = {"data_type": "TYPE_FP32", "dims": [3], **data}
    return {"model_warmup": [{"name": "w", "batch_size": 1, "inputs": {"x": sample}}]}


def accelerator(name, **parameters):
    blocks = {"cpu_execution_accelerator": [{"name": name, "parameters": parameters}]}
    return {"optimization": {"execution_accelerators": blocks}}


def state(file):
    kind = {"data_type": "TYPE_FP32", "dims": [3]}
    initial = [kind | {"name": "first", "data_file": file}]
    entry = kind | {"input_name": "x", "output_name": "y", "initial_state": initial}
    return {"sequence_batching": {"state": [entry]}}


def load(server, name, config):
    body = {"parameters": {"config": json.dumps(config)}}
    return rig.call(server.http_url, "POST", f"/v2/repository/models/{name}/load", body)


def store(repository):
    folder = rig.store_doubler(repository, config=LABELLED)
    (folder / "labels.txt").write_text("cat\ndog\n")
    (folder / "secret.txt").write_text("a\nb\nsecret\n")
    (folder / "1/other.onnx").write_bytes(rig.onnx_doubler())
    (folder / "1/model.py").write_text("raise SystemExit")
    return repository


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    repository = store(tmp_path_factory.mktemp("models"))
    with wb.serve(repository, **PORTS) as server:
        # These come after the start and are never loaded, which would take seconds.
        for name, file, config in [
            ("script", "model.py", 'parameters { key: "a" value { string_value: "b" } }'),
            ("frozen", "model.graphdef", ""),
        ]:
            (repository / name / "1").mkdir(parents=True)
            (repository / name / "1" / file).touch()
            (repository / name / "config.pbtxt").write_text(TENSORS + config)
        yield server


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"output": [{"name": "y", "label_filename": "secret.txt"}]}, "output.label_filename"),
        ({"default_model_filename": "other.onnx"}, "other.onnx"),
        ({"backend": "python"}, "model.py to the python backend"),
        ({"default_model_filename": "model.py"}, "model.py to the python backend"),
        ({"backend": "sklearn", "default_model_filename": "model.onnx"}, "the sklearn backend"),
        ({"runtime": "model.py"}, "runtime"),
        ({"cc_model_filenames": {"7.5": "other.onnx"}}, "cc_model_filenames"),
        ({"model_operations": {"op_library_filename": ["a.so"]}}, "op_library_filename"),
        ({"model_repository_agents": {"agents": [{"name": "a"}]}}, "agents.name"),
        (warmup(input_data_file="../secret.txt"), "input_data_file"),
        (state("../secret.txt"), "initial_state.data_file"),
        (parameter("EXECUTION_ENV_PATH", "/tmp"), "parameter EXECUTION_ENV_PATH"),
        (accelerator("paddle_xpu", autotune_file="a"), "parameter autotune_file"),
    ],
)
def test_what_names_something_new_is_refused(guarded, config, named):
    before = guarded["double"].config
    reply = load(guarded, "double", config)
    assert reply.status == 400
    assert named in reply.json["error"]
    assert "--allow-model-upload" in reply.json["error"]
    assert guarded["double"].config == before


def test_grpc_is_checked_too(guarded):
    with (
        tritonclient.grpc.InferenceServerClient(guarded.grpc_url) as client,
        pytest.raises(InferenceServerException, match="allow-model-upload"),
    ):
        client.load_model("double", config='{"default_model_filename": "other.onnx"}')


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"max_batch_size": 16, "dynamic_batching": {"max_queue_delay_microseconds": 50}},
        {"instance_group": [{"name": "two", "count": 2, "kind": "KIND_CPU"}]},
        {"version_policy": {"all": {}}, "metric_tags": {"team": "a"}},
        parameter("intra_op_thread_count", "1"),
        warmup(zero_data=True),
    ],
)
@pytest.mark.parametrize("loaded", [True, False])
def test_the_served_config_may_be_sent_back_with_ordinary_changes(guarded, change, loaded):
    config = guarded.load("double").config | change
    if not loaded:
        guarded.unload("double")
    assert load(guarded, "double", config).status == 200
    assert guarded["double"].config["max_batch_size"] == config["max_batch_size"]


@pytest.mark.parametrize(
    ("name", "config", "named"),
    [
        ("script", parameter("a", "b"), None),
        ("script", {"max_batch_size": 8}, None),
        ("script", parameter("a", "c"), "parameter a"),
        ("script", parameter("a", ""), "parameter a"),
        ("script", parameter("threshold", "1"), "parameter threshold"),
        ("frozen", {"input": [X], "output": [Y], "max_batch_size": 8}, None),
        ("frozen", {"input": [X], "output": [X | {"name": "weights"}]}, "output.name"),
        ("frozen", {"input": [X | {"name": "save/Const"}], "output": [Y]}, "input.name"),
        ("frozen", {"input": [X]}, "leave out"),
    ],
)
def test_a_scripts_parameters_and_a_frozen_graphs_tensors_stay(guarded, name, config, named):
    arguments = guarded._core._runtime, name, from_json(json.dumps(config))
    if named:
        with pytest.raises(RequestError, match=named):
            check_override(*arguments)
    else:
        assert check_override(*arguments) is None


def test_the_option_allows_it(tmp_path):
    with wb.serve(store(tmp_path), allow_model_upload=True, **PORTS) as server:
        assert load(server, "double", {"default_model_filename": "other.onnx"}).status == 200
        assert server["double"].config["default_model_filename"] == "other.onnx"
