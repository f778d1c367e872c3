import numpy as np
import pytest

from workbench._base.errors import LoadError
from workbench._models.adding.importers.keras_function import KerasFunction
from workbench._models.adding.importers.tensorflow import keep_names
from workbench._triton.tensors import Signature, TensorSpec


def names(model):
    signature = KerasFunction(model).signature
    return [t.name for t in signature.inputs], [t.name for t in signature.outputs]


@pytest.mark.filterwarnings("ignore:Do not pass an `input_shape`")
def test_the_tutorials_network_always_gets_the_tutorials_names(keras, tmp_path):
    layers = keras.layers
    for _ in range(3):
        model = keras.Sequential(
            [layers.Flatten(input_shape=(28, 28, 1)), layers.Dense(4), layers.Dense(10)]
        )
        assert names(model) == (["flatten_input"], ["dense_1"])
    model.save(tmp_path / "model.keras")
    restored = keras.saving.load_model(tmp_path / "model.keras")
    assert names(restored) == (["flatten_input"], ["dense_1"])


def test_a_typed_name_is_kept_even_if_it_looks_automatic(keras):
    layers = keras.layers
    model = keras.Sequential([keras.Input((2,), name="pixels"), layers.Dense(1, name="dense_900")])
    assert names(model) == (["pixels"], ["dense_900"])
    for _ in range(2):
        model = keras.Sequential([keras.Input((2,), name="pixels"), layers.Dense(1)])
        assert names(model) == (["pixels"], ["dense"])


def test_functional_tensors_are_numbered_in_the_order_they_were_made(keras):
    for _ in range(2):
        a, b = keras.Input((2,)), keras.Input((3,))
        first, second = keras.layers.Dense(1)(a), keras.layers.Dense(1)(b)
        model = keras.Model([b, a], [second, first, keras.ops.exp(first)])
        assert names(model) == (["input_2", "input_1"], ["dense_1", "dense", "exp"])


def test_no_name_is_used_twice(keras):
    x = keras.Input((3, 2), name="x")
    states = keras.layers.GRU(2, return_state=True, name="gru")(x)
    assert names(keras.Model(x, list(states))) == (["x"], ["gru", "gru_1"])
    assert names(keras.Model({"x": x}, {"x": x + 1, "more": {"y": x * 2}})) == (
        ["x"],
        ["more_y", "x_1"],
    )


def test_a_subclassed_model_may_take_several_arguments(keras):
    class Pair(keras.Model):
        def build(self, left_shape, right_shape):
            pass

        def call(self, left, right):
            return left + right["b"], left

    model = Pair()
    model(np.ones((2, 3)), {"b": np.ones((2, 3))})
    assert names(model) == (["input_1", "b"], ["output_1", "output_2"])


def outputs(**widths):
    return Signature((), tuple(TensorSpec(name, "FP32", (-1, n)) for name, n in widths.items()))


def test_served_names_go_to_the_tensors_of_their_shape():
    deeper = outputs(dense_2=1, dense_3=10)
    served = outputs(dense_1=1, dense_2=10)
    assert keep_names(deeper, set(), served) == served


def test_a_chosen_name_settles_which_of_two_like_tensors_is_meant():
    own, served = outputs(dense=1, age=1), outputs(age=1, height=1)
    assert keep_names(own, {"age"}, served) == outputs(height=1, age=1)


def test_like_tensors_are_never_paired_by_guess():
    with pytest.raises(LoadError, match="cannot tell which output of the model is 'age'"):
        keep_names(outputs(dense=1, dense_1=1), set(), outputs(age=1, height=1))
