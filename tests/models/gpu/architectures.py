"""Small networks of the kinds that people serve, each with inputs that it would really get."""

import numpy as np

from workbench._base.tensorflow import import_tensorflow

import_tensorflow()
import keras  # noqa: E402
from keras import layers, ops  # noqa: E402

_random = np.random.default_rng(0)
PIXELS = _random.uniform(0, 255, (2, 8, 8, 3)).astype(np.float32)
TOKENS = _random.integers(2049, 5000, (2, 6)).astype(np.float32)  # Keras's default type
PRICES = _random.uniform(1e5, 4e5, (2, 8)).astype(np.float32)
SIGNAL = _random.normal(size=(2, 12, 4)).astype(np.float32)


def residual_cnn(x):
    x = layers.Conv2D(8, 3, padding="same")(layers.Rescaling(1 / 255)(x))
    y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(x)))
    return layers.Dense(5, "softmax")(layers.GlobalAveragePooling2D()(x + y))


def mobile_cnn(x):
    x = layers.Conv2D(8, 1, activation="relu6")(layers.Rescaling(1 / 127.5, -1)(x))
    x = layers.DepthwiseConv2D(3, activation="hard_silu")(x)
    gate = layers.Conv2D(8, 1, activation="sigmoid")(layers.GlobalAvgPool2D(keepdims=True)(x))
    return layers.Dense(5)(layers.Flatten()(x * gate))


def convnext(x):
    x = layers.LayerNormalization()(layers.Conv2D(8, 2, 2, kernel_initializer="he_normal")(x * 4))
    y = layers.LayerNormalization()(layers.DepthwiseConv2D(3, padding="same")(x))
    return x + layers.Dense(8)(layers.Dense(32, "gelu")(y))


def unet(x):
    skip = layers.GroupNormalization(2)(layers.Conv2D(8, 3, padding="same")(x))
    low = layers.Conv2D(8, 3, padding="same", activation="silu")(layers.MaxPool2D()(skip))
    parts = [layers.Conv2DTranspose(4, 2, 2)(low), layers.UpSampling2D()(low), skip]
    return layers.Conv2D(1, 1, activation="sigmoid")(layers.Concatenate()(parts))


def detector_head(x):
    x = layers.Conv2D(4, 3, strides=2)(layers.Rescaling(1 / 255)(x))
    sizes = ops.exp(x + 12)  # areas in pixels, past 65,504
    return layers.Dense(2)(sizes)


def vision_transformer(x):
    x = layers.Reshape((16, 8))(layers.Conv2D(8, 2, 2)(x / 255))
    y = layers.LayerNormalization()(x)
    return layers.Dense(5)(ops.mean(x + layers.MultiHeadAttention(2, 4)(y, y), axis=1))


def text_encoder(x):
    x = layers.Embedding(5000, 8, mask_zero=True)(x)
    x = layers.LayerNormalization(epsilon=1e-12)(x + layers.MultiHeadAttention(2, 4)(x, x))
    return layers.Dense(8)(layers.Dense(16, "gelu")(x))


def text_decoder(x):
    x = layers.Dense(8)(layers.Embedding(5000, 8)(x) * 20_000)
    x = layers.RMSNormalization()(x)  # whose squares are past 65,504
    x = x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    return layers.Dense(8)(layers.Dense(16, "silu")(x) * layers.Dense(16)(x))


def lstm(x):
    return layers.Dense(3)(layers.LSTM(8)(layers.Embedding(5000, 8)(x)))


def speech_gru(x):
    # Unrolled, since the reference evaluator gives a Loop's outputs the wrong shape.
    x = layers.GRU(8, unroll=True)(layers.Conv1D(8, 3, activation="relu")(x))
    return layers.Dense(5, "log_softmax")(x)


def temporal_cnn(x):
    for rate in (1, 2):
        x = layers.Conv1D(8, 2, padding="causal", dilation_rate=rate, activation="tanh")(x)
    return layers.Dense(1)(layers.GlobalMaxPooling1D()(x))


def tabular(x):
    x = layers.Normalization(mean=2e5, variance=1e10)(x)
    return layers.Dense(1)(layers.Dense(16, "relu")(x))


def recommender(x):
    vectors = layers.Embedding(5000, 8)(x)
    user, item = (layers.UnitNormalization()(layers.Dense(8)(vectors[:, n])) for n in (0, 1))
    return ops.sum(user * item, axis=1, keepdims=True)


def autoencoder(x):
    x = layers.Flatten()(x)
    rebuilt = layers.Dense(192)(layers.Dense(8, "relu")(x))
    return ops.sum(ops.square(rebuilt - x), axis=1, keepdims=True)  # millions


INPUTS = {
    **dict.fromkeys((residual_cnn, mobile_cnn, convnext, unet, detector_head), PIXELS),
    **dict.fromkeys((vision_transformer, autoencoder), PIXELS),
    **dict.fromkeys((text_encoder, text_decoder, lstm, recommender), TOKENS),
    **dict.fromkeys((speech_gru, temporal_cnn), SIGNAL),
    tabular: PRICES,
}


def network(name):
    """The Keras model, and a batch for it."""
    keras.utils.set_random_seed(0)
    layers_of = globals()[name]
    x = keras.Input(INPUTS[layers_of].shape[1:], name="x")
    return keras.Model(x, layers_of(x)), INPUTS[layers_of]
