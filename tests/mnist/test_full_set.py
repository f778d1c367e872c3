"""The accuracy figures of docs/reference/performance.md. Run with -s to see them."""

import gzip
import shutil

import numpy as np
import pytest

import workbench as wb
from tests.mnist.pictures import inverted_enlarged_and_moved, read
from workbench import mnist
from workbench.mnist import _data


@pytest.fixture(scope="module")
def test_digits(shared):
    """Read from the files directly, so that a fault in loading cannot hide itself."""

    def content(name, header):
        unzipped = gzip.decompress((shared / "mnist" / name).read_bytes())
        return np.frombuffer(unzipped, np.uint8, offset=header)

    images = content("t10k-images-idx3-ubyte.gz", 16).reshape(10_000, 28, 28, 1)
    return images / np.float32(255), content("t10k-labels-idx1-ubyte.gz", 8)


def assert_a_new_kernel_finds(built):
    _data._loaded.clear()
    cached = mnist.load()  # with no folder and no network
    assert (cached.source, len(cached.train_labels)) == ("tensorflow-datasets", 60_000)
    np.testing.assert_array_equal(cached.train_images, built.train_images)


def test_the_tutorials_network_through_tfds_and_the_server(shared, test_digits, tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    for path in (shared / "mnist").glob("t10k*"):
        shutil.copy(path, folder)
    for path in (shared / "mnist").glob("train*"):  # unzipped, under Kaggle's names
        (folder / path.stem.replace("-idx", ".idx")).write_bytes(gzip.decompress(path.read_bytes()))
    training = mnist.train(data_dir=folder)
    model = training.result()
    assert training.notices == []

    built = mnist.load(shared / "mnist")
    assert_a_new_kernel_finds(built)
    (tmp_path / "tfds/mnist/3.0.1/workbench-arrays.npz").write_bytes(b"PK\x03\x04")
    assert_a_new_kernel_finds(built)

    images, labels = test_digits
    (tmp_path / "models").mkdir()
    server = wb.serve(tmp_path / "models", http_port=0, grpc_port=0, metrics_port=0)
    try:
        served = server.add("mnist", model)
        logits = [served.infer(images[at : at + 32])["dense_1"] for at in range(0, 10_000, 32)]
    finally:
        server.stop()
    accuracy = np.mean(np.concatenate(logits).argmax(axis=1) == labels)
    print(f"tutorial network, through the server: {accuracy:.2%}")
    assert accuracy >= 0.972
    assert accuracy == pytest.approx(training.accuracy, abs=0.0003)


def test_the_shipped_model_on_digits_inverted_enlarged_and_moved(test_digits):
    images, labels = test_digits
    tensors = np.concatenate([mnist.normalize(p) for p in inverted_enlarged_and_moved(images)])
    plain, moved = np.mean(read(images) == labels), np.mean(read(tensors) == labels)
    print(f"shipped model: {plain:.2%}; inverted, enlarged and moved: {moved:.2%}")
    assert moved >= 0.95
