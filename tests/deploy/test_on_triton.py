"""An export in real Triton, and the views of that server.

Triton is started by the Dockerfile's command, with a new Python that has only the export's own
requirements.
"""

import contextlib
import io
import json
import pickle
import re
import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml
from PIL import Image

import workbench as wb
from tests.deploy import functions
from tests.deploy.models import (
    BATCHING,
    ECHO,
    EXAMPLES,
    examples,
    python_model,
    store,
    store_sequences,
)
from tests.peers.servers import free_ports, running
from tests.triton.client.plain_server import wait_until
from workbench._cli import main
from workbench._deploy.export import export

pytestmark = pytest.mark.reference
# This Triton has only the Python backend, so the pipeline's middle step is a Python model.
NEAREST = """
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

DIGITS = np.load(Path(__file__).with_name("digits.npy")).reshape(10, -1)


class TritonPythonModel:
    def execute(self, requests):
        batches = [each.inputs()[0].as_numpy().reshape(-1, 1, 784) for each in requests]
        scores = [-((rows - DIGITS) ** 2).sum(-1) for rows in batches]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("dense_1", s)]) for s in scores]
"""


CALLER = """
def call(x):
    request = pb.InferenceRequest(
        model_name="overflow", inputs=[pb.Tensor("x", x[:, ::-1])], requested_output_names=["x_out"]
    )
    return request.exec().output_tensors()[0].as_numpy()
"""
TYPES = ["bool", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    root = examples(
        folder / "stored", "add_sub", "digit_label", "digit_pipeline", "digit_preprocess"
    )
    config = (EXAMPLES / "mnist/config.pbtxt").read_text()
    config = config.replace('platform: "tensorflow_savedmodel"', 'backend: "python"')
    nearest = store(root, "mnist", config, {"1/model.py": NEAREST})
    np.save(nearest / "1/digits.npy", wb.mnist.sample(10))
    pasted = (ECHO + BATCHING + "response_cache { enable: true }").replace("\n", "\r\n\xa0")
    store(root, "cached", "\ufeff" + pasted)
    store(root, "echo", ECHO + BATCHING)
    store_sequences(root, "TYPE_UINT64")  # this Triton refuses its own TYPE_STRING control
    # 200 + 100 is 44 in NumPy 2, and 300 in NumPy 1.
    store(root, "overflow", ECHO, {"1/model.py": python_model("x + (np.uint8(200) + 100)")})
    store(root, "caller", ECHO, {"1/model.py": python_model("call(x)", CALLER)})
    setup = 'STEP = pickle.loads((HERE / ".step").read_bytes())'
    pickled = store(root, "pickled", ECHO, {"1/model.py": python_model("x * STEP.index", setup)})
    (pickled / "1/.step").write_bytes(pickle.dumps(yaml.Mark("", 3, 0, 0, None, None)))

    with wb.serve(root, http_port=0, grpc_port=0, metrics_port=0) as server:
        functions.add_all(server)
        rows = {name: np.ones((1, 2, 3), name) for name in TYPES}
        server.add(
            "types", lambda **x: {f"{k}_out": v.swapaxes(1, 2) for k, v in x.items()}, example=rows
        )
        result = server.export(folder / "out", gpu=False)
    shutil.rmtree(root)
    return result


@pytest.fixture(scope="module")
def triton(peers, exported):
    folder = exported.path.parent
    python = folder / "python"
    venv.create(python, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", python / "bin/python", "install", "--quiet"]
    subprocess.run([*pip, "--no-compile", "-r", exported.path / "requirements.txt"], check=True)

    last_line = (exported.path / "Dockerfile").read_text().splitlines()[-1]
    program, *flags = json.loads(last_line.removeprefix("CMD "))
    flags = [flag.replace("=/models", f"={exported.repository}") for flag in flags]
    # The model process adopts the first Python on the path.
    launcher = re.sub(r"PYTHONPATH=\S+", "", (peers / "bin" / program).read_text())
    (folder / program).write_text(launcher.replace(f"{peers}/triton/bin:", f"{python}/bin:"))
    command = ["sh", folder / program, *flags, "--exit-timeout-secs=2"]
    # Its models can import from the working directory, where this checkout must not be.
    with contextlib.chdir(folder), running(command, free_ports(3), folder / "log") as server:
        server.wait_until_ready()
        yield server


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_triton_answers_every_sample_alike(triton, exported, protocol, capsys):
    url = f"{protocol}://{getattr(triton, protocol)}"
    assert main(["verify", str(exported.path), url]) == 0, capsys.readouterr().out
    names = [each.name for each in exported.repository.iterdir()]
    needs_grpc = {("streamed", 1): "unchecked"} if protocol == "http" else {}
    assert exported.verify(url).results == {(name, 1): "same" for name in names} | needs_grpc


def test_it_has_this_numpy_and_only_the_packages_that_were_used(triton, exported):
    lines = (exported.path / "requirements.txt").read_text().splitlines()
    assert [line.partition("==")[0] for line in lines] == ["numpy", "pillow", "PyYAML"]
    with wb.connect(triton.http) as connection:
        assert connection["caller"].infer([[1, 2, 3]])["x_out"].tolist() == [[47, 46, 45]]


def test_a_function_is_batched_and_each_request_gets_its_own_rows(triton):
    with wb.connect(triton.http) as connection, ThreadPoolExecutor(8) as pool:
        total = connection["total"]
        answers = pool.map(
            lambda n: total.infer(np.full((1 + n % 2, 3), n, "f"))["output"], range(32)
        )
        for n, answer in enumerate(answers):
            assert answer.tolist() == [[3 * n]] * (1 + n % 2)
        counts = total.statistics()["model_stats"][0]
    assert counts["execution_count"] < counts["inference_stats"]["success"]["count"]


def test_the_exported_ensemble_reads_a_picture(triton):
    file = io.BytesIO()
    ink = np.uint8(255 - 255 * wb.mnist.sample(10)[7].squeeze())
    Image.fromarray(ink).resize((140, 140)).save(file, "PNG")
    with wb.connect(triton.http) as connection:
        pipeline = connection["digit_pipeline"]
        assert pipeline.probe(file.getvalue())["DIGIT"].item() == 7
        assert "not an image" in str(pipeline.probe(b"words").error)
        assert connection["cached"].infer([[1, 2, 3]])["x_out"].tolist() == [[1, 2, 3]]
        batching = connection["mnist"].config["dynamic_batching"]
    assert batching["preferred_batch_size"] == [4, 8]


def test_triton_reads_the_converted_config_as_far_as_its_backends_go(peers, tmp_path):
    exported = export(
        [examples(tmp_path / "stored", "mnist")], tmp_path / "out", "triton", gpu=False
    )
    command = [peers / "bin/tritonserver", f"--model-repository={exported.repository}"]
    with running(command, free_ports(3), tmp_path / "log") as server:
        server.process.wait(120)
    assert "unable to find backend library for backend 'onnxruntime'" in server.log.read_text()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_views_work_from_tritons_statistics(triton, protocol):
    with wb.connect(f"{protocol}://{getattr(triton, protocol)}") as connection:
        mnist, echo = connection["mnist"], connection["echo"]
        assert np.argmax(mnist.draw()._on_sample()["readings"][0]["probabilities"]) == 7
        assert wb.compare_answers(mnist, mnist, wb.mnist.sample(4)).max_error == 0
        request = echo.request_panel()
        request._on_send({"x": {"source": "values", "text": "1 2 3"}}, None)
        assert request.probe["x_out"].tolist() == [[1, 2, 3]]

        dashboard = echo.dashboard()
        dashboard._receive({"watched": True}, [])
        dashboard._on_start(8, "http")
        wait_until(lambda: "8" in (dashboard._state["traffic"] or {}).get("batch_sizes", {}), 120)
        dashboard._on_stop()
        assert dashboard._state["batching"]["max_queue_delay_microseconds"] == 20_000
        [run] = echo.benchmark(8, seconds=1).result()
        assert run.mean_batch_size > 1
        assert len(echo.runs) == 1
