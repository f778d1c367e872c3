"""An export in real Triton, started by its Dockerfile's command, and the views of that server."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import PIL
import pytest
from PIL import Image

import workbench as wb
from tests.deploy.models import BATCHING, ECHO, EXAMPLES, examples, store
from tests.peers.servers import free_ports, running
from tests.triton.client.plain_server import wait_until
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


@pytest.fixture(scope="module")
def triton(peers, tmp_path_factory):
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
    exported = export([root], folder / "out", "triton", gpu=False)

    # In place of the image's `pip install`.
    assert (exported.path / "requirements.txt").read_text() == f"pillow=={PIL.__version__}\n"
    for each in Path(PIL.__file__).parents[1].glob("[Pp][Ii][Ll]*"):
        (exported.repository / "digit_preprocess/1" / each.name).symlink_to(each)
    last_line = (exported.path / "Dockerfile").read_text().splitlines()[-1]
    program, *flags = json.loads(last_line.removeprefix("CMD "))
    flags = [flag.replace("=/models", f"={exported.repository}") for flag in flags]
    command = [peers / "bin" / program, *flags, "--exit-timeout-secs=2"]
    shutil.rmtree(root)
    # Its models can import from the working directory, where this checkout must not be.
    with contextlib.chdir(folder), running(command, free_ports(3), folder / "log") as server:
        server.wait_until_ready()
        yield server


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
