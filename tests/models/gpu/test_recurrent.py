"""Keras traces an LSTM differently once it sees a GPU. Here it is only told that there is one."""

import numpy as np
import pytest

from workbench._base.tensorflow import import_tensorflow


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["savedmodel", "onnx"])
def test_a_recurrent_model_is_exported_without_cudnn(server, monkeypatch, kind):
    import_tensorflow()
    import keras

    layers = keras.layers
    first = layers.Bidirectional(layers.LSTM(2, return_sequences=True))
    own = keras.Sequential([keras.Input((3, 2)), first, layers.GRU(2)])
    x = np.random.default_rng(0).random((2, 3, 2), np.float32)
    expected = own(x)
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    (answer,) = server.add("m", own, format=kind).infer(x).values()
    np.testing.assert_allclose(answer, expected, atol=1e-3)
    assert own.layers[-1].use_cudnn == "auto"
