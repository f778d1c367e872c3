import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.models.backends.serving import (
    FULL_BATCHES,
    at_once,
    in_one_batch,
    inspected,
    tensor,
    version_folder,
)
from workbench import WorkbenchError
from workbench._base.errors import RequestError

pytestmark = pytest.mark.extra("dali", "nvidia.dali")

MAKE = """
import numpy as np
from nvidia.dali import fn, pipeline_def, types

small = dict(batch_size=4, num_threads=1, device_id=None, prefetch_queue_depth=1)

@pipeline_def(**small)
def untyped():
    images = fn.decoders.image(fn.external_source(name="DALI_INPUT_0"))
    return fn.resize(images, size=[6, 5]), images

@pipeline_def(**small, output_dtype=types.FLOAT, output_ndim=1)
def typed():
    return fn.external_source(name="x", dtype=types.INT32, ndim=1) * 0.5

untyped().serialize(filename="untyped.dali")
typed().serialize(filename="typed.dali")
pipeline = untyped()
pipeline.feed_input("DALI_INPUT_0", [np.fromfile(f"{i}.jpg", np.uint8) for i in range(4)])
np.save("resized.npy", pipeline.run()[0].as_array())
"""
TENSORS = (
    tensor("input", "DALI_INPUT_0", [-1], "UINT8", "allow_ragged_batch: true")
    + tensor("output", "small", [6, 5, 3], "UINT8")
    + tensor("output", "whole", [-1, -1, 3], "UINT8")
)
ON_GPU_0 = bytes([8 << 3, 0])  # the device_id with which most pipelines are serialised


def jpeg(side):
    pixels = np.random.default_rng(side).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return np.frombuffer(file.getvalue(), np.uint8)[None]


IMAGES = [jpeg(side) for side in (8, 16, 24, 32)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dali")
    for index, image in enumerate(IMAGES):
        image.tofile(folder / f"{index}.jpg")
    subprocess.run([sys.executable, "-c", MAKE], cwd=folder, check=True)
    return folder


def test_images_are_batched_and_a_bad_one_fails_alone(server, made):
    file = version_folder(server, FULL_BATCHES + TENSORS) / "model.dali"
    file.write_bytes((made / "untyped.dali").read_bytes() + ON_GPU_0)
    model, resized = server.load("m"), np.load(made / "resized.npy")
    assert model.notices == []

    first, bad, *others = at_once(model, [IMAGES[0], IMAGES[1][:, :40], *IMAGES[2:]])
    with pytest.raises(RequestError, match=r"^DALI failed: .*decoders\.image"):
        bad.result()
    good = np.concatenate([each.result()["small"] for each in (first, *others)])
    np.testing.assert_array_equal(good, resized[[0, 2, 3]])

    results = in_one_batch(model, IMAGES)
    np.testing.assert_array_equal(np.concatenate([each["small"] for each in results]), resized)
    assert [each["whole"].shape[1] for each in results] == [8, 16, 24, 32]

    padded = np.pad(IMAGES[0], [(0, 0), (0, IMAGES[1].size - IMAGES[0].size)])
    mixed, alike = at_once(model, [np.concatenate([padded, IMAGES[1]]), IMAGES[2].repeat(2, 0)])
    with pytest.raises(RequestError, match=r"\[8,8,3\] and \[16,16,3\]"):
        mixed.result()
    np.testing.assert_array_equal(alike.result()["small"], resized[[2, 2]])

    assert "does not tell the type" in model.check("")[0].message
    assert (
        "takes batches" in model.check(TENSORS.replace("allow_ragged_batch: true", ""))[0].message
    )
    assert "did you mean" in model.check(FULL_BATCHES + TENSORS.replace("_0", "_1"))[0].message


def test_a_typed_pipeline_needs_no_config(server, made):
    (version_folder(server) / "model.dali").write_bytes((made / "typed.dali").read_bytes())
    for load in (lambda: server.load("m"), lambda: inspected(server)):
        model = load()
        assert model.infer(np.int32([[1, 2, 3]]))["DALI_OUTPUT_0"].tolist() == [[0.5, 1, 1.5]]
        assert model.config["input"][0]["allow_ragged_batch"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: content[:100], "is not a serialised DALI pipeline"),
        (lambda content: content.replace(b"*\x03cpu", b"*\x03gpu"), "operators that need a GPU"),
    ],
)
def test_a_pipeline_that_cannot_run_is_explained(server, made, change, words):
    file = version_folder(server, FULL_BATCHES + TENSORS) / "model.dali"
    file.write_bytes(change((made / "untyped.dali").read_bytes()))
    with pytest.raises(WorkbenchError, match=words):
        server.load("m")


def test_add_takes_a_pipeline_whose_requests_differ_in_length(server, made):
    model = server.add("m", made / "typed.dali")
    model.configure(max_batch_size=2, max_queue_delay_microseconds=200_000_000)
    results = in_one_batch(model, [np.int32([[2]]), np.int32([[4, 6]])])
    assert [each["DALI_OUTPUT_0"].tolist() for each in results] == [[[1]], [[2, 3]]]
