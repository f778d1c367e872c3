"""Training as a background job that a notebook can watch and stop."""

import atexit
import copy
import math
import os
import time
from concurrent.futures import wait
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import CancelledError, WorkbenchError
from workbench._base.files import FilePath
from workbench._base.jobs import Job
from workbench._base.ranges import whole_number
from workbench._base.tensorflow import import_tensorflow
from workbench._models.repository import training_record
from workbench.mnist._data import Digits, choose_source, load_from
from workbench.mnist._files import Monitor
from workbench.mnist._trainer import NETWORKS, Trainer

_POINTS_PER_EPOCH = 8
_SECONDS_PER_CALL = 0.15


@dataclass(frozen=True)
class _Settings:
    network: str
    epochs: int
    batch_size: int
    learning_rate: float
    augment: bool
    seed: int
    data_dir: Path | str | None


def train(
    *,
    network: str = "tutorial",
    epochs: int = 10,
    batch_size: int = 128,
    learning_rate: float = 0.001,
    augment: bool = False,
    seed: int = 0,
    data_dir: FilePath | None = None,
) -> "Training":
    """Start training a Keras model on MNIST in the background, and return its `Training`.

    The training's `result()` waits for the model.

    Args:
        `network`: "tutorial" (784-128-10), "cnn" or "wide" (784-2048-2048-10).
        `epochs`: How many times to go through the training digits.
        `batch_size`: How many digits each training step takes.
        `learning_rate`: The step size of the Adam optimizer.
        `augment`: Whether to shift, turn and zoom the training digits a little.
        `seed`: Sets the first weights, the order of the digits and the augmentation.
        `data_dir`: Where the digits come from, as for `load`.
    """
    settings = _checked(network, epochs, batch_size, learning_rate, augment, seed, data_dir)
    return Training(settings)


def _checked(
    network: str,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    augment: bool,
    seed: int,
    data_dir: FilePath | None,
) -> _Settings:
    if not isinstance(network, str) or network not in NETWORKS:
        choices = ", ".join(map(repr, NETWORKS))
        raise WorkbenchError(f"network must be one of {choices}, not {network!r}.")
    if not isinstance(augment, bool | np.bool_):
        raise WorkbenchError(f"augment must be True or False, not {augment!r}.")
    return _Settings(
        network,
        whole_number("epochs", epochs, 1, 1000),
        whole_number("batch_size", batch_size, 1, 4096),
        _checked_rate(learning_rate),
        bool(augment),
        whole_number("seed", seed, 0, 2**32 - 1),
        choose_source(data_dir),
    )


def _checked_rate(rate: object) -> float:
    if isinstance(rate, Real) and not isinstance(rate, bool) and 0 < float(rate) < math.inf:
        return float(rate)
    raise WorkbenchError(f"learning_rate must be a number above 0, such as 0.001, not {rate!r}.")


class _Import(Job[Any]):
    def _work(self) -> Any:
        tf = import_tensorflow()
        backend = tf.keras.backend.backend()
        if backend != "tensorflow":
            raise WorkbenchError(
                f"Keras is using {backend}. Set KERAS_BACKEND=tensorflow and restart the kernel."
            )
        return tf


class Training(ShownAsTable, Job[Any]):
    """A training run, made by `train`. `result()` gives the Keras model.

    Attributes:
        stage: What it is doing now, in a few words.
        progress: The share of the training steps taken, from 0 to 1.
        history: Several points per epoch, each with `epoch` (fractional), `loss` and `accuracy`,
            and at the end of an epoch also `val_loss` and `val_accuracy`, from the test digits.
        accuracy: On the test digits, as last measured; None before that.
        confusion: Counts of the test digits, as [true digit, answer]; None until it ends.
        notices: Sentences on what the user may not expect.
        previous: After `train_again`, the last earlier `Training` that gave a model; else None.
    """

    def __init__(self, settings: _Settings) -> None:
        self.previous: Training | None = None
        self._start(settings)

    def train_again(self, **settings: Any) -> Self:
        """Start over with a new network, as the panel's Train again does. Return this `Training`.

        `settings` are any of the arguments of `train`; the others stay as they were. `result()`
        then gives the new model, and `previous.result()` the earlier one.
        """
        if not self.done:
            raise WorkbenchError("A training is running already. Stop it first.")
        known = vars(self._settings)
        if unknown := settings.keys() - known.keys():
            raise WorkbenchError(f"{min(unknown)} is no setting; they are {', '.join(known)}.")
        checked = _checked(**known | settings)
        if not self.error:
            self.previous = copy.copy(self)
            self.previous.previous = None  # each holds a model, so only one is kept
        self._start(checked)
        return self

    def _start(self, settings: _Settings) -> None:
        self.stage = "Starting"
        self.progress = 0.0
        self.history: list[dict[str, float]] = []
        self.accuracy: float | None = None
        self.confusion: NDArray[np.int64] | None = None
        self.notices: list[str] = []
        self._settings = settings
        self._random = np.random.default_rng(settings.seed)
        self._batches_per_call = 1
        atexit.register(self._end_before_exit)
        super().__init__()

    def _end_before_exit(self) -> None:
        # Python aborts if it exits while another thread is inside TensorFlow.
        self.stop()
        if self._process_id == os.getpid():
            wait([self._outcome], timeout=10)

    def _work(self) -> Any:
        try:
            return self._train()
        except Exception as error:
            self.stage = "Stopped" if isinstance(error, CancelledError) else "Failed"
            raise
        finally:
            atexit.unregister(self._end_before_exit)

    def _train(self) -> Any:
        settings = self._settings
        monitor = Monitor(self._stopping, lambda stage: setattr(self, "stage", stage))
        tensorflow = _Import()  # it takes seconds, and so may finding the digits
        digits = load_from(settings.data_dir, monitor)
        self.notices.extend(digits.notices)
        self.stage = "Starting TensorFlow"
        while not tensorflow.done:
            monitor.raise_if_stopped()
        monitor.raise_if_stopped(0)
        trainer = Trainer(
            tensorflow.result(),
            settings.network,
            settings.batch_size,
            settings.learning_rate,
            self._random,
        )
        confusion = None
        for epoch in range(settings.epochs):
            if self._stopping.is_set():
                break
            self.stage = f"Epoch {epoch + 1} of {settings.epochs}"
            confusion = self._epoch(epoch, trainer, digits)
        if confusion is None:
            monitor.raise_if_stopped(0)
        self.confusion = confusion
        if self.progress < 1:
            reached = self.history[-1]["epoch"]
            self.notices.append(f"Stopped after {reached:.2f} of {settings.epochs} epochs.")
        self.stage = "Stopped" if self.progress < 1 else "Finished"
        assert self.accuracy is not None
        record = training_record.TrainingRecord(settings.network, self.accuracy)
        training_record.attach(record, trainer.model)
        return trainer.model

    def _epoch(self, epoch: int, trainer: Trainer, digits: Digits) -> NDArray[np.int64]:
        """Train for an epoch, or until stopped, then test. Gives the confusion matrix."""
        count, batch_size = len(digits.train_labels), self._settings.batch_size
        order = self._random.permutation(count)
        batches = math.ceil(count / batch_size)
        marks = np.unique(np.linspace(0, batches, _POINTS_PER_EPOCH + 1).astype(int))
        for start, end in pairwise(np.minimum(marks * batch_size, count).tolist()):
            seen, loss, accuracy = self._learn(trainer, digits, order[start:end])
            reached = epoch + (start + seen) / count
            point = {"epoch": reached, "loss": self._finite(loss), "accuracy": accuracy}
            self.progress = reached / self._settings.epochs
            if end == count or self._stopping.is_set():
                break
            self.history.append(point)
        score = trainer.score(digits.test_images, digits.test_labels)
        # A point is whole before it is published: a chart may read the list at any time.
        point |= {"val_loss": self._finite(score.loss), "val_accuracy": score.accuracy}
        self.history.append(point)
        self.accuracy = score.accuracy
        return score.confusion

    def _learn(
        self, trainer: Trainer, digits: Digits, rows: NDArray[np.int64]
    ) -> tuple[int, float, float]:
        """Learn from these rows until stopped: how many it saw, and their loss and accuracy."""
        batch_size = self._settings.batch_size
        seen, totals = 0, np.zeros(2)
        while seen < len(rows) and not (seen and self._stopping.is_set()):
            began = time.perf_counter()
            chosen = rows[seen : seen + self._batches_per_call * batch_size]
            images = digits.train_images[chosen]
            if self._settings.augment:
                images = trainer.distort(images, self._random)
            totals += trainer.learn(images, digits.train_labels[chosen])
            seen += len(chosen)
            batches_per_second = math.ceil(len(chosen) / batch_size) / (time.perf_counter() - began)
            self._batches_per_call = max(1, int(batches_per_second * _SECONDS_PER_CALL))
        return seen, float(totals[0] / seen), float(totals[1] / seen)

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise WorkbenchError(
                f"Training diverged: the loss became {loss}. Use a learning rate below "
                f"{self._settings.learning_rate:g}; the default is 0.001."
            )
        return loss

    def _table(self) -> Table:
        rows = [
            (
                f"{round(point['epoch'], 2):g}",
                f"{point['loss']:.4f}",
                f"{point['accuracy']:.2%}",
                f"{point['val_loss']:.4f}",
                f"{point['val_accuracy']:.2%}",
            )
            for point in self.history
            if "val_loss" in point
        ]
        return Table(
            ("Epoch", "Loss", "Accuracy", "Test loss", "Test accuracy"),
            rows[-20:],
            f"Training the {self._settings.network} network: {self.stage} ({self.progress:.0%})",
            [*self.notices, *([str(self.error)] if self.error else [])],
        )
