import random

import numpy as np
import pytest

from tests.mnist.waiting import wait_until
from workbench import mnist
from workbench._base.errors import WorkbenchError
from workbench._base.tensorflow import import_tensorflow
from workbench.mnist import _training


def train(**arguments):
    return mnist.train(**{"data_dir": "packaged", "epochs": 1, **arguments})


def test_offline_it_learns_reports_and_prints_nothing(capfd):
    training = mnist.train()
    model = training.result()
    assert capfd.readouterr() == ("", "")

    digits = mnist.load("packaged")
    answers = np.argmax(model(digits.test_images), axis=1)
    assert training.accuracy == np.mean(answers == digits.test_labels) > 0.9
    assert training.confusion[4].tolist() == np.bincount(answers[4::10], minlength=10).tolist()
    assert (training.stage, training.progress) == ("Finished", 1)
    assert "could not be downloaded" in training.notices[0]

    epochs = [point["epoch"] for point in training.history]
    assert epochs == sorted(set(epochs))
    assert len(epochs) == 80
    assert [p["epoch"] for p in training.history if "val_loss" in p] == list(range(1, 11))
    loss, _ = model.evaluate(digits.test_images, digits.test_labels, verbose=0)
    assert training.history[-1]["val_loss"] == pytest.approx(loss, rel=1e-4)
    assert f"{training.accuracy:.2%}" in repr(training)
    assert f"{training.accuracy:.2%}" in training._repr_html_()


@pytest.mark.parametrize(
    ("network", "weights"), [("tutorial", 101_770), ("cnn", 56_714), ("wide", 5_824_522)]
)
def test_every_network_learns_and_has_the_tutorials_names(network, weights):
    training = train(network=network, batch_size=256, augment=True)
    model = training.result()
    assert (model.inputs[0].name, model.input_shape) == ("flatten_input", (None, 28, 28, 1))
    assert (model.layers[-1].name, model.count_params()) == ("dense_1", weights)
    assert training.accuracy > 0.5


def test_a_seed_gives_the_same_model_on_a_slower_machine_and_spares_global_state(monkeypatch):
    import_tensorflow()
    states = random.getstate(), np.random.get_state()[1].tolist()
    first = train(augment=True).result().get_weights()[0]
    monkeypatch.setattr(_training, "_SECONDS_PER_CALL", 0)
    np.testing.assert_array_equal(first, train(augment=True).result().get_weights()[0])
    assert not np.array_equal(first, train(augment=True, seed=1).result().get_weights()[0])
    assert not np.array_equal(first, train().result().get_weights()[0])
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


def test_stop_gives_the_model_so_far():
    training = train(epochs=1000, batch_size=2)
    wait_until(lambda: training.history, training)
    training.stop()
    digits = mnist.load("packaged")
    answers = np.argmax(training.result()(digits.test_images), axis=1)
    assert training.accuracy == np.mean(answers == digits.test_labels)
    assert training.confusion.sum() == 1000
    assert training.stage == "Stopped"
    assert "Stopped after" in training.notices[-1]


def test_divergence_is_reported():
    training = train(learning_rate=1e30)
    with pytest.raises(WorkbenchError, match=r"diverged.*learning rate"):
        training.result()
    assert training.stage == "Failed"
    assert "diverged" in repr(training)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("network", "resnet", "'tutorial', 'cnn', 'wide'"),
        ("epochs", 0, "1 to 1,000"),
        ("epochs", 1.5, "whole number"),
        ("batch_size", 10**6, "1 to 4,096"),
        ("learning_rate", 0, "above 0"),
        ("learning_rate", float("nan"), "above 0"),
        ("learning_rate", "0.01", "a number"),
        ("augment", "no", "True or False"),
        ("seed", -1, "from 0"),
        ("data_dir", "no/such/folder", "not a folder"),
        ("data_dir", 3, "path of a folder"),
    ],
)
def test_bad_arguments_fail_in_the_caller(name, value, advice):
    with pytest.raises(WorkbenchError, match=f"{name}.*{advice}"):
        train(**{name: value})


def test_train_again_gives_the_new_model_and_keeps_the_last_good_one():
    training = train()
    first, accuracy = training.result(), training.accuracy
    with pytest.raises(WorkbenchError, match="epoch is no setting"):
        training.train_again(epoch=2)
    assert training.result() is first
    for _ in range(2):
        with pytest.raises(WorkbenchError, match="diverged"):
            training.train_again(learning_rate=1e30).result()
        assert (training.previous.result(), training.previous.accuracy) == (first, accuracy)
    assert training.train_again(learning_rate=0.01).result() is not first
