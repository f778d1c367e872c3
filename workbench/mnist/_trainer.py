"""A network and its optimiser, driven a few batches at a time.

This is `fit` with `steps_per_execution`, except that the caller picks the number of steps in each
call: many for a small network, which is fast, and few for a large one, which keeps Stop prompt.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Gives the options of a hidden layer with this name.
_Hidden = Callable[[str], dict[str, Any]]
Images = NDArray[np.float32]
Labels = NDArray[np.int64]
_SCORING_BATCH = 500
_CENTRE = 13.5


def _tutorial(layers: Any, hidden: _Hidden) -> list[Any]:
    return [layers.Flatten(name="flatten"), layers.Dense(128, **hidden("dense"))]


def _cnn(layers: Any, hidden: _Hidden) -> list[Any]:
    return [
        layers.Conv2D(16, 3, **hidden("conv")),
        layers.MaxPooling2D(name="pool"),
        layers.Conv2D(32, 3, **hidden("conv_1")),
        layers.MaxPooling2D(name="pool_1"),
        layers.Flatten(name="flatten"),
        layers.Dense(64, **hidden("dense")),
    ]


def _wide(layers: Any, hidden: _Hidden) -> list[Any]:
    return [
        layers.Flatten(name="flatten"),
        layers.Dense(2048, **hidden("wide")),
        layers.Dense(2048, **hidden("wide_1")),
    ]


NETWORKS = {"tutorial": _tutorial, "cnn": _cnn, "wide": _wide}


def build(keras: Any, network: str, random: np.random.Generator) -> Any:
    # Each layer has its own seed: keras.utils.set_random_seed would reset the user's generators.
    def seeded() -> Any:
        return keras.initializers.GlorotUniform(seed=int(random.integers(1, 2**30)))

    def hidden(name: str) -> dict[str, Any]:
        return {"name": name, "activation": "relu", "kernel_initializer": seeded()}

    stack = [
        keras.Input((28, 28, 1), name="flatten_input"),
        *NETWORKS[network](keras.layers, hidden),
        keras.layers.Dense(10, name="dense_1", kernel_initializer=seeded()),
    ]
    return keras.Sequential(stack, name=network)


class Score(NamedTuple):
    loss: float
    accuracy: float
    confusion: NDArray[np.int64]


class Trainer:
    def __init__(
        self,
        tf: Any,
        network: str,
        batch_size: int,
        learning_rate: float,
        random: np.random.Generator,
    ) -> None:
        keras = tf.keras
        self._tf = tf
        self._batch_size = batch_size
        self.model = build(keras, network, random)
        self.model.compile(
            optimizer=keras.optimizers.Adam(learning_rate),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
        self.model.optimizer.build(self.model.trainable_variables)
        images, labels = tf.TensorSpec([None, 28, 28, 1]), tf.TensorSpec([None], tf.int64)
        # No AutoGraph: it rewrites source code, which is slow and warns where there is none.
        self._learn = tf.function(self._steps, input_signature=[images, labels], autograph=False)
        self._score = tf.function(self._forward, input_signature=[images, labels], autograph=False)

    def learn(self, images: Images, labels: Labels) -> NDArray[np.float64]:
        """Take one step for each batch. Gives the summed loss and the number of right answers."""
        return np.array(self._learn(images, labels), dtype=np.float64)

    def score(self, images: Images, labels: Labels) -> Score:
        loss = 0.0
        confusion = np.zeros((10, 10), np.int64)
        for start in range(0, len(labels), _SCORING_BATCH):
            rows = slice(start, start + _SCORING_BATCH)
            losses, answers = self._score(images[rows], labels[rows])
            loss += float(losses.numpy().sum(dtype=np.float64))
            np.add.at(confusion, (labels[rows], answers.numpy()), 1)
        return Score(loss / len(labels), float(confusion.trace() / len(labels)), confusion)

    def distort(self, images: Images, random: np.random.Generator) -> Images:
        """Shift, turn, slant and zoom each image a little. The model itself holds none of this."""
        moved = self._tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=_random_transforms(len(images), random),
            output_shape=[28, 28],
            fill_value=0.0,
            interpolation="BILINEAR",
        )
        return np.asarray(moved)

    def _forward(self, images: Any, labels: Any) -> tuple[Any, Any]:
        logits = self._tf.cast(self.model(images), "float32")
        losses = self._tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return losses, self._tf.argmax(logits, axis=1)

    def _steps(self, images: Any, labels: Any) -> Any:
        tf, weights = self._tf, self.model.trainable_variables

        def step(start: Any, totals: Any) -> tuple[Any, Any]:
            end = start + self._batch_size
            with tf.GradientTape() as tape:
                losses, answers = self._forward(images[start:end], labels[start:end])
                loss = tf.reduce_mean(losses)
            self.model.optimizer.apply(tape.gradient(loss, weights), weights)
            right = tf.cast(tf.equal(answers, labels[start:end]), "float32")
            return end, totals + tf.stack([tf.reduce_sum(losses), tf.reduce_sum(right)])

        def unfinished(start: Any, totals: Any) -> Any:
            return start < tf.shape(labels)[0]

        return tf.while_loop(unfinished, step, (0, tf.zeros(2)), parallel_iterations=1)[1]


def _random_transforms(count: int, random: np.random.Generator) -> NDArray[np.float32]:
    """Rows of TensorFlow's projective transform, from each output pixel to its source."""
    # One draw per image, in order, so that the result does not depend on how an epoch is cut up.
    turn, slant, zoom, stretch, right, down = random.uniform(-1, 1, (count, 6)).T
    cos, sin = np.cos(np.radians(12) * turn), np.sin(np.radians(12) * turn)
    scale_y = 1 + 0.1 * zoom
    scale_x = scale_y * (1 + 0.15 * stretch)
    xx, xy = scale_x * cos, scale_x * (0.2 * slant - sin)
    yx, yy = scale_y * sin, scale_y * cos
    x = _CENTRE * (1 - xx - xy) + 1.5 * right
    y = _CENTRE * (1 - yx - yy) + 1.5 * down
    zero = np.zeros(count)
    return np.stack([xx, xy, x, yx, yy, y, zero, zero], axis=1, dtype=np.float32)
