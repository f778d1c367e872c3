"""The Python models and the ensemble in model_repository."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.models.python_backend.models import Call
from workbench import mnist
from workbench._api.examples import examples_root
from workbench._base.errors import RequestError


@pytest.fixture(scope="module", autouse=True)
def examples(server):
    shutil.copytree(examples_root() / "model_repository", server.repository, dirs_exist_ok=True)


def image(content):
    return {"IMAGE": np.array([[content]], object)}


def photo(pixels):
    """Dark on light and large, unlike what the model takes."""
    file = io.BytesIO()
    paper = Image.fromarray((255 - 255 * pixels[..., 0]).astype(np.uint8))
    paper.resize((200, 200)).save(file, "JPEG")
    return file.getvalue()


def test_add_sub_gives_each_request_of_a_batch_its_own_rows(server):
    model = server.load("add_sub")
    model.configure(max_queue_delay_microseconds=20_000_000, preferred_batch_size=[6])
    rng = np.random.default_rng(0)
    pairs = [rng.integers(-99, 99, (2, rows, 16), np.int32) for rows in (1, 3, 2)]
    calls = [Call(server, "add_sub", {"INPUT0": a, "INPUT1": b}) for a, b in pairs]
    for call, (a, b) in zip(calls, pairs, strict=True):
        outputs = call.next().outputs
        np.testing.assert_array_equal([outputs["OUTPUT0"], outputs["OUTPUT1"]], [a + b, a - b])
    assert model.statistics()["model_stats"][0]["execution_count"] == 1


def test_the_pipeline_reads_pictures_and_a_bad_one_fails_alone(server):
    server.load("digit_pipeline")
    digits = mnist.sample(6)
    expected = server["mnist"].infer(digits)["dense_1"].argmax(axis=1)
    bad = Call(server, "digit_pipeline", image(b"a shopping list"))
    calls = [Call(server, "digit_pipeline", image(photo(digit))) for digit in digits]
    outputs = [call.next().outputs for call in calls]
    assert [each["DIGIT"].item() for each in outputs] == expected.tolist()
    assert all(0.1 < each["CONFIDENCE"].item() <= 1 for each in outputs)
    error = bad.next().error
    assert isinstance(error, RequestError)
    assert "step 'digit_preprocess': This file is not an image" in str(error)
