"""DLPack through NumPy. NumPy has no BF16, so that type crosses as UINT16 and is relabelled."""

import ctypes
from typing import Any

import numpy as np

from workbench._triton.tensors import DTYPES, Array

_UNSIGNED, _BFLOAT = 1, 4  # DLPack's type codes
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Capsule:
    """NumPy takes objects that can make a capsule, but not a capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def to_capsule(array: Array) -> Any:
    array = np.require(array, requirements="W")  # a plain capsule has no way to say "read-only"
    if array.dtype != DTYPES["BF16"]:
        return array.__dlpack__()
    capsule = array.view(np.uint16).__dlpack__()
    _header(capsule).code = _BFLOAT
    return capsule


def to_array(source: Any) -> Array:
    """From a capsule, or from any object with `__dlpack__`."""
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    header = _header(capsule)
    if header.code != _BFLOAT:
        return np.from_dlpack(_Capsule(capsule))
    header.code = _UNSIGNED
    return np.from_dlpack(_Capsule(capsule)).view(DTYPES["BF16"])


def _header(capsule: Any) -> _Header:
    return _Header.from_address(_capsule_pointer(capsule, b"dltensor"))
