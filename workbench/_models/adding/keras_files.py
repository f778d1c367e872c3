"""Opens the files that Keras 2 and Keras 3 save."""

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from workbench._base.errors import LoadError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.adding.interface import plain

_KERNEL = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
# Settings that Keras 2 wrote for these layers, and that Keras 3 refuses.
_OBSOLETE: dict[str, Collection[str]] = {
    **{f"{kind}Conv{n}D": _KERNEL for kind in ("Depthwise", "Separable") for n in (1, 2)},
    **{f"Conv{n}DTranspose": ("groups",) for n in (1, 2, 3)},
    **{f"SpatialDropout{n}D": ("trainable", "noise_shape") for n in (1, 2, 3)},
    **dict.fromkeys(("LSTM", "GRU", "SimpleRNN"), ("time_major",)),
}
_WRAPPERS = ("Bidirectional", "TimeDistributed")
_HARMLESS = {"groups": 1, "time_major": False}  # any other value changes the answers


def is_keras_file(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5", ".keras")


def open_keras(path: Path) -> Any:
    import_tensorflow()
    import keras

    layers = {name: _lenient(getattr(keras.layers, name)) for name in (*_OBSOLETE, *_WRAPPERS)}
    try:
        with warnings.catch_warnings(action="ignore"):  # about how the file's layers are written
            # Keras 2's optimizers do not load.
            return keras.saving.load_model(path, custom_objects=layers, compile=False)
    except Exception as error:  # from BadZipFile to TypeError, for a layer that is not known
        raise LoadError(
            f"Keras cannot open {path}. It must hold the whole model, not weights alone. Export "
            "one with custom or Lambda layers from Python, with server.add(name, model); or save "
            "it as a SavedModel in the Keras that wrote it, and serve that.\n"
            + plain(error).strip().rpartition("\n")[2]  # the lines before it repeat the config
        ) from error


def _lenient(layer: Any) -> Any:
    class Lenient(layer):  # type: ignore[misc]
        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return layer.from_config(_modern(layer.__name__, config))

    return Lenient


def _modern(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in config.items():
        if key in ("layer", "backward_layer") and value:  # the one inside a wrapper
            kept[key] = value | {"config": _modern(value["class_name"], value["config"])}
        elif key not in _OBSOLETE.get(kind, ()) or value != _HARMLESS.get(key, value):
            kept[key] = value
    return kept
