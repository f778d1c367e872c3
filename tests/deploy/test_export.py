import errno
import itertools
import threading
from pathlib import Path

import numpy as np
import onnx
import PIL
import pytest
import yaml

import workbench as wb
from tests.deploy.models import BATCHING, ECHO, ECHO_CODE, contents, examples, store
from tests.server.runtime.models import write_onnx
from workbench._base.tensorflow import import_tensorflow
from workbench._cli import main
from workbench._deploy import onnx_conversion
from workbench._deploy.export import export
from workbench._triton.config import batching_of, parse

RELU = "g (float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }"


@pytest.fixture
def root(tmp_path):
    """An ONNX model, since that starts no process."""
    write_onnx(tmp_path / "stored", "echo", RELU, "max_batch_size: 16\n" + BATCHING)
    return tmp_path / "stored"


def config_in(exported, name):
    return parse((exported.repository / name / "config.pbtxt").read_text())


def test_the_tuned_savedmodel_becomes_onnx_and_answers_alike(server, tmp_path):
    examples(server.repository, "mnist")
    mnist = server.load("mnist")
    mnist.configure(max_queue_delay_microseconds=1234, preferred_batch_size=[16], instance_count=3)
    exported = server.export(tmp_path / "out", gpu=False)

    config = config_in(exported, "mnist")
    assert batching_of(config) == batching_of(parse(mnist.config_text))
    assert (config.backend, config.HasField("optimization")) == ("onnxruntime", False)
    assert set(contents(exported.repository)) == {"mnist/config.pbtxt", "mnist/1/model.onnx"}
    assert "differ by at most" in exported.notes[0]
    assert "nvidia" not in (exported.path / "compose.yaml").read_text()
    digits = wb.mnist.sample(8)
    with wb.serve(exported.repository, http_port=0, grpc_port=0, metrics_port=0) as copy:
        assert copy["mnist"].notices == []
        answers = [
            each.infer({"flatten_input": digits})["dense_1"] for each in (mnist, copy["mnist"])
        ]
    np.testing.assert_allclose(*answers, atol=1e-4)


def test_a_conversion_that_answers_otherwise_is_refused(tmp_path, monkeypatch):
    def spoiled(source, convert=onnx_conversion.source_to_onnx):
        model = convert(source)
        weights = max(model.graph.initializer, key=lambda each: len(each.raw_data))
        changed = 1.1 * onnx.numpy_helper.to_array(weights)
        weights.CopyFrom(onnx.numpy_helper.from_array(changed, weights.name))
        return model

    monkeypatch.setattr(onnx_conversion, "source_to_onnx", spoiled)
    with pytest.raises(wb.WorkbenchError, match="mnist: as ONNX its output 'dense_1' differs"):
        export([examples(tmp_path / "stored", "mnist")], tmp_path / "out", "triton")
    assert [each.name for each in tmp_path.iterdir()] == ["stored"]


@pytest.mark.slow
def test_a_tensorflow_1_input_may_be_named_like_a_python_keyword(tmp_path):
    v1 = import_tensorflow().compat.v1
    with v1.Graph().as_default(), v1.Session() as session:
        x, bias = (v1.placeholder("float32", [None, 2]) for _ in range(2))
        y = x * v1.Variable(3.0) - bias
        session.run(v1.global_variables_initializer())
        folder = tmp_path / "stored/old/1/model.savedmodel"
        v1.saved_model.simple_save(session, str(folder), {"in": x, "a:0": bias}, {"lambda": y})
    exported = export([tmp_path / "stored"], tmp_path / "out", "triton")
    assert "differ by at most" in exported.notes[0]
    with wb.serve(exported.repository, http_port=0, grpc_port=0, metrics_port=0) as copy:
        answer = copy["old"].infer({"in": [[1, 2]], "a:0": [[1, 1]]})
    assert answer["lambda"].tolist() == [[2, 5]]


def test_tensorflows_own_settings_are_translated_or_named():
    notes = []
    written = """
    parameters { key: "TF_NUM_INTRA_THREADS" value { string_value: "3" } }
    optimization { graph { level: 1 } execution_accelerators { gpu_execution_accelerator [
      { name: "auto_mixed_precision" },
      { name: "tensorrt" parameters { key: "precision_mode" value: "FP16" }
        parameters { key: "minimum_segment_size" value: "5" } } ] } }"""
    config = onnx_conversion.as_onnx(parse(written), notes)
    [kept] = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert dict(kept.parameters) == {"precision_mode": "FP16"}
    assert {k: v.string_value for k, v in config.parameters.items()} == {
        "intra_op_thread_count": "3"
    }
    assert "graph, the auto_mixed_precision accelerator, minimum_segment_size" in notes[0]


def test_files_as_people_save_them_come_out_clean(tmp_path):
    config = ECHO.replace('"x_out"', '"x_out" label_filename: "labels.txt"')
    clean = {"1/model.py": ECHO_CODE, "labels.txt": "a\nb\nc\n"}
    messy = clean | {"labels.txt": "\ufeffa\r\nb\r\nc", ".DS_Store": "", "0/model.py": "old"}
    store(tmp_path / "clean", "m", config, clean)
    store(tmp_path / "messy", "m", "\ufeff" + config.replace("\n", "\r\n\xa0"), messy)
    one, other = (
        contents(export([tmp_path / name], tmp_path / f"{name}-out", "triton").repository)
        for name in ("clean", "messy")
    )
    assert one == other
    assert one["m/labels.txt"] == b"a\nb\nc\n"


def test_only_the_packages_that_a_model_reaches_are_required(tmp_path):
    files = {
        "1/model.py": "import json, numpy, helper\n" + ECHO_CODE,
        "1/helper.py": "from PIL import Image\ndef later():\n    import absent_package\n",
        "1/train.py": "import tensorflow\n",
    }
    store(tmp_path / "stored", "m", ECHO, files)
    exported = export([tmp_path / "stored"], tmp_path / "out", "triton")
    lines = (exported.path / "requirements.txt").read_text().splitlines()
    assert lines == [f"numpy=={np.__version__}", f"pillow=={PIL.__version__}"]
    assert "imports absent_package, which is not installed here" in exported.notes[0]


def test_every_model_that_cannot_travel_is_named_with_its_reason(server, tmp_path):
    root = server.repository
    store(root, "echo")
    store(root, "needy", ECHO, {"1/model.py": "import workbench as wb\n" + ECHO_CODE})
    store(
        root, "venv", ECHO + 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "/e" } }'
    )
    store(root, "labels", ECHO.replace('"x_out"', '"x_out" label_filename: "../echo/config.pbtxt"'))
    state = 'state { input_name: "i" output_name: "o" data_type: TYPE_FP32 dims: [ 3 ] }'
    store(root, "state", ECHO + f"sequence_batching {{ {state} }}")
    store(root, "trees", ECHO.replace("python", "sklearn"), {"1/model.joblib": ""})
    step = 'model_name: "live" model_version: -1 input_map { key: "x" value: "x" } '
    step += 'output_map { key: "output" value: "x_out" }'
    ensemble = ECHO.replace('backend: "python"', 'platform: "ensemble"')
    store(root, "chain", ensemble + f"ensemble_scheduling {{ step {{ {step} }} }}")
    lock = threading.Lock()
    server.add("live", lambda x: x * lock.locked(), example=np.ones((1, 3), np.float32))
    with pytest.raises(wb.WorkbenchError) as refusal:
        server.export(tmp_path / "out")
    reasons = dict(line.strip().split(": ", 1) for line in str(refusal.value).splitlines()[1:-1])
    assert reasons.keys() == {"chain", "labels", "live", "needy", "state", "trees", "venv"}
    assert "never updates the `state`" in reasons["state"]
    assert "cannot be exported" in reasons["chain"]
    assert "outside the model's folder" in reasons["labels"]
    assert "uses 'lock', a lock that cannot be saved" in reasons["live"]
    assert "image has no workbench" in reasons["needy"]
    assert "no sklearn backend" in reasons["trees"]
    assert "conda-pack" in reasons["venv"]
    assert not (tmp_path / "out").exists()
    exported = server.export(tmp_path / "out", models=["echo"])
    assert [each.name for each in exported.repository.iterdir()] == ["echo"]


@pytest.mark.parametrize("failing", range(8))
def test_an_overwrite_that_fails_midway_leaves_the_earlier_export(
    root, tmp_path, monkeypatch, failing
):
    out = export([root], tmp_path / "out", "triton").path
    before, rename, calls = contents(out), Path.rename, itertools.count()

    def full(source, target):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "full")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", full)
    with pytest.raises(wb.WorkbenchError, match="the disk is full"):
        export([root], out, "kserve", overwrite=True)
    assert contents(out) == before


def test_nothing_of_the_users_is_overwritten(root, tmp_path):
    out = export([root], tmp_path / "out", "triton").path
    (out / "notes.txt").write_text("mine")
    with pytest.raises(wb.WorkbenchError, match="holds an earlier export"):
        export([root], out, "kserve")
    before = contents(out)
    store(root, "broken", "max_batch_size: -4")
    with pytest.raises(wb.WorkbenchError, match="broken: "):
        export([root], out, "kserve", overwrite=True)
    assert contents(out) == before
    export([root], out, "kserve", models=["echo"], overwrite=True)
    names = {"Dockerfile", "inferenceservice.yaml", "model_repository", "notes.txt", "samples.json"}
    assert {each.name for each in out.iterdir()} == names
    for place, why in [
        (tmp_path, "holds other files"),
        (root / "inside", "would write into the repository"),
        (out / "notes.txt", "is a file"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=why):
            export([root], place, "triton", models=["echo"], overwrite=True)
    with pytest.raises(wb.WorkbenchError, match="would write into the repository"):
        export([out / "model_repository"], out, "triton", overwrite=True)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("ray", {}, 'target must be "triton" or "kserve"'),
        ("triton", {"replicas": 2}, "runs one server"),
        ("triton", {"model": "echo"}, "no option 'model'"),
        ("triton", {"models": ["ehco"]}, "no model 'ehco'; the repository holds echo"),
        ("triton", {"image": "a; rm ${HOME}"}, "is not an image's name"),
        ("triton", {"cpus": 2}, "cpus limits a replica"),
        ("kserve", {"cpus": 0}, "cpus must be a whole number from 1"),
        ("triton", {"inputs": np.ones(3)}, "a dict of data by model"),
        ("triton", {"inputs": {"ehco": []}}, "'ehco', which is not a model"),
        ("triton", {"recorded": "no"}, "True or False"),
        ("triton", {"gpu": "false"}, "True or False"),
        (
            "kserve",
            {"replicas": 3, "max_replicas": 2},
            "max_replicas must be a whole number from 3",
        ),
    ],
)
def test_bad_options(root, tmp_path, target, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        export([root], tmp_path / "out", target, **options)


def test_the_command_writes_an_autoscaled_service(root, tmp_path, capsys):
    out = tmp_path / "2 Digits: $(v2)"
    command = ["export", str(out), f"--model-repository={root}", "--target=kserve", "--replicas=2"]
    assert main([*command, "--scale-on=concurrency", "--image=example.com/a:1", "--gpu=true"]) == 0
    assert "docker push example.com/a:1" in capsys.readouterr().out
    service = yaml.safe_load((out / "inferenceservice.yaml").read_text())
    predictor = service["spec"]["predictor"]
    assert service["metadata"]["name"] == "digits-v2"
    assert [predictor[key] for key in ("minReplicas", "maxReplicas", "scaleTarget")] == [2, 8, 16]
    assert predictor["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"


def test_a_changed_model_is_rolled_out_within_its_limits(root, tmp_path):
    def container(image, **options):
        result = export([root], tmp_path / "out", "kserve", image=image, overwrite=True, **options)
        service = yaml.safe_load((result.path / "inferenceservice.yaml").read_text())
        [only] = service["spec"]["predictor"]["containers"]
        assert f"docker build --platform linux/amd64 -t {only['image']} ." in str(result)
        return only, result

    images = ("example.com:5000/a", "example.com/a:1")
    before = [container(image)[0] for image in images]
    assert container(images[0])[0] == before[0]
    write_onnx(tmp_path / "other", "echo", RELU.replace("Relu", "Abs"), None)
    (tmp_path / "other/echo/1/model.onnx").replace(root / "echo/1/model.onnx")
    after = [container(image)[0] for image in images]
    assert before[0]["image"] != after[0]["image"]
    assert before[1] != after[1]
    assert (after[1]["image"], after[1]["imagePullPolicy"]) == (images[1], "Always")

    with (root / "echo/config.pbtxt").open("a") as file:
        file.write('parameters { key: "intra_op_thread_count" value { string_value: "32" } }')
    only, result = container(images[0], cpus=6)
    assert only["resources"]["limits"]["cpu"] == "6"
    assert {"name": "OMP_NUM_THREADS", "value": "6"} in only["env"]
    threads = config_in(result, "echo").parameters["intra_op_thread_count"]
    assert threads.string_value == "3"  # for each of the two instances that Triton starts
    assert only["securityContext"]["runAsNonRoot"]
    assert "\nUSER 1000:1000\n" in (result.path / "Dockerfile").read_text()


def test_sequences_are_not_spread_over_replicas(root, tmp_path):
    store(root, "talk", ECHO + "sequence_batching { }")
    reason = r"\(talk\). A sequence's state lives in the replica"
    with pytest.raises(wb.WorkbenchError, match=reason):
        export([root], tmp_path / "out", "kserve")
    with pytest.raises(wb.WorkbenchError, match=reason):
        wb.serve_on_ray(root)
    exported = export([root], tmp_path / "out", "kserve", max_replicas=1)
    assert config_in(exported, "talk").HasField("sequence_batching")
