"""Lets the Python backend of Triton 24.10 and earlier work with the NumPy 2 that an export pins.

Those releases were built with a pybind11 that looks for an element's size where NumPy 2 keeps a
dtype's flags. It finds 0, so inputs repeat their first value and outputs are empty, with no error.

An export puts this file in each Python version folder, whose __init__.py calls `install`. Later
releases take NumPy's functions from another module, and then nothing else here runs.
"""

import ctypes
import importlib.util
from typing import Any

import numpy as np

# Places in NumPy's table of C functions, and how many of them are copied.
_FROM_ANY, _NEW_FROM_DESCR, _FEATURE_VERSION, _FUNCTIONS = 69, 94, 211, 300
_FLAGS_OFFSET = 32
_POINTER, _INT, _OBJECT = ctypes.c_void_p, ctypes.c_int, ctypes.py_object
_SIZES = ctypes.POINTER(ctypes.c_ssize_t)
_kept: list[object] = []  # C holds pointers to these


def install() -> None:
    if np.__version__.startswith("1.") or not importlib.util.find_spec("numpy.core"):
        return
    pb_utils = importlib.import_module("c_python_backend_utils")
    legacy: Any = importlib.import_module("numpy.core.multiarray")
    if "_ARRAY_API" not in vars(legacy):  # only those releases need it, and NumPy may drop it
        return
    function, api = ctypes.PYFUNCTYPE, ctypes.pythonapi
    opened = function(_POINTER, _OBJECT, _POINTER)(("PyCapsule_GetPointer", api))
    capsule = function(_OBJECT, _POINTER, _POINTER, _POINTER)(("PyCapsule_New", api))
    original, kind = legacy._ARRAY_API, _POINTER * _FUNCTIONS
    table = kind.from_buffer_copy(kind.from_address(opened(original, None)))
    is_old = False

    def wrap(place: int, wrapper: Any, *types: Any) -> None:
        real = function(*types)(table[place] or 0)
        callback = function(*types)(lambda *arguments: wrapper(real, *arguments))
        table[place] = ctypes.cast(callback, _POINTER)
        _kept.extend([table, callback])

    def feature_version(real: Any) -> Any:
        nonlocal is_old
        is_old = True
        return real()

    wrap(_FEATURE_VERSION, feature_version, ctypes.c_uint)
    wrap(_FROM_ANY, _from_any, _OBJECT, _OBJECT, _POINTER, _INT, _INT, _INT, _POINTER)
    shape = _INT, _SIZES, _SIZES
    wrap(_NEW_FROM_DESCR, _new_array, *[_POINTER] * 3, *shape, _POINTER, _INT, _POINTER)
    legacy._ARRAY_API = capsule(ctypes.addressof(table), None, None)
    pb_utils.Tensor("first", np.zeros(1))  # pybind11 reads the table once, at its first array
    legacy._ARRAY_API = original
    if is_old:
        _size_tensors(pb_utils.Tensor)


def _new_array(
    real: Any, kind: int, dtype: int, rank: int, shape: Any, strides: Any, *rest: Any
) -> Any:
    """With no strides, NumPy works them out."""
    return real(
        kind, dtype, rank, shape, strides if strides and any(strides[:rank]) else None, *rest
    )


def _from_any(real: Any, value: object, *rest: Any) -> Any:
    """The backend makes an array of a BYTES tensor's serialized form, to learn its size."""
    if isinstance(value, bytes):
        return _sized(np.frombuffer(value, np.uint8))[0]
    return real(value, *rest)


def _size_tensors(tensor: Any) -> None:
    construct = tensor.__init__

    def initialize(self: object, name: str, array: Any, /) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            return construct(self, name, array)  # type: ignore[no-any-return]
        view, flags = _sized(np.require(array, requirements="C"))
        try:
            construct(self, name, view)
        finally:
            flags.value = 0

    tensor.__init__ = initialize


def _sized(array: Any) -> tuple[Any, ctypes.c_int]:
    """A view with a dtype of its own, which has the element's size where pybind11 looks."""
    view = array.view(array.dtype.newbyteorder("|"))
    flags = _INT.from_address(id(view.dtype) + _FLAGS_OFFSET)
    flags.value = view.itemsize
    return view, flags
