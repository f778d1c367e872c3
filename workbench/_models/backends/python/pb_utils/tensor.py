"""A named array, and Triton's names and numbers for data types."""

import sys
from typing import Any, NoReturn

import numpy as np

from workbench._models.backends.python.messages import SourceLine
from workbench._models.backends.python.pb_utils import arguments, dlpack
from workbench._models.backends.python.pb_utils.errors import TritonModelException
from workbench._triton.tensors import DTYPES, Array, datatype_of, split_bytes, to_raw

_NUMBERS = {name: number for number, name in enumerate(DTYPES, 1)}  # DTYPES is in Triton's order
_BF16 = DTYPES["BF16"]
_IN_NUMPY = dict.fromkeys(name for name in DTYPES if name != "BF16")
_BY_NUMBER = {_NUMBERS[name]: dtype.type for name, dtype in DTYPES.items()}
TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    "TYPE_" + name.replace("BYTES", "STRING"): bool if name == "BOOL" else dtype.type
    for name, dtype in DTYPES.items()
}


def caller() -> SourceLine:
    """The line that called the function which calls this."""
    frame = sys._getframe(2)
    return frame.f_code.co_filename, frame.f_lineno


class Tensor(arguments.Native):
    __slots__ = ("_array", "_name", "_place")

    def __init__(self, *name_and_array: Any, **keywords: Any) -> None:
        if keywords or len(name_and_array) != 2:
            raise TypeError("write Tensor(name, array): Triton takes these two, and by position")
        name, array = name_and_array
        self._name = name = _checked_name(name)
        if not isinstance(array, np.ndarray):
            advice = "convert it with np.asarray"
            raise arguments.wrong_type(f"tensor '{name}'", "a NumPy array", array, advice)
        if array.dtype.kind in "UT":
            raise TritonModelException(
                f"tensor '{name}' is a NumPy string array, which Triton refuses; "
                "make it with dtype=object"
            )
        if (datatype := datatype_of(array.dtype)) not in _IN_NUMPY:
            advice = (
                "make it with Tensor.from_dlpack"
                if datatype == "BF16"
                else f"convert it to one of {', '.join(_IN_NUMPY)}"
            )
            raise TritonModelException(
                f"tensor '{name}' is {array.dtype}, which Triton does not take; {advice}"
            )
        # Triton shares only contiguous numbers, and misses a later change to any other array.
        is_shared = datatype != "BYTES" and array.flags.c_contiguous
        self._array: Array = array if is_shared else array.copy()
        self._place = caller()

    @staticmethod
    def from_dlpack(name: str, source: Any, /) -> "Tensor":
        """From a DLPack capsule, or any object with `__dlpack__`. It must be in CPU memory."""
        name = _checked_name(name)
        try:
            array = dlpack.to_array(source)
        except (BufferError, RuntimeError, ValueError) as error:
            raise TritonModelException(
                f"cannot take tensor '{name}' through DLPack ({error}); give an unused capsule or "
                "an object with __dlpack__, in CPU memory"
            ) from None
        if not array.flags.c_contiguous:
            raise TritonModelException(
                "DLPack tensor is not contiguous. Only contiguous DLPack tensors that are stored "
                f"in C-Order are supported; call contiguous() on '{name}' first"
            )
        if datatype_of(array.dtype) not in DTYPES:
            raise TritonModelException(f"Triton has no type for '{name}', which is {array.dtype}")
        return unchecked(name, array, caller())

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        if self._array.dtype == _BF16:
            raise TritonModelException(
                "Tensor dtype is BF16 and cannot be converted to NumPy. Use to_dlpack() and "
                f"from_dlpack() instead, for tensor '{self._name}'"
            )
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> NoReturn:
        raise TypeError("triton_dtype() fails on Triton too; use as_numpy().dtype")

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        if datatype_of(self._array.dtype) == "BYTES":
            raise TritonModelException(
                f"DLPack does not have support for string tensors; use as_numpy for '{self._name}'"
            )
        return dlpack.to_capsule(self._array)

    def __dlpack__(self, stream: Any = None) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._array!r})"


def unchecked(name: str, array: Array, place: SourceLine = ("", 0)) -> Tensor:
    """A tensor from an array that is known to be of one of Triton's types."""
    tensor = Tensor.__new__(Tensor)
    tensor._name, tensor._array, tensor._place = name, array, place
    return tensor


def _checked_name(name: object) -> str:
    if not (checked := name if type(name) is str else arguments.text("a tensor's name", name)):
        raise TritonModelException("Tensor name cannot be an empty string")
    return checked


def triton_string_to_numpy(triton_type_string: str) -> Any:
    """NumPy's type for a config's `data_type`, such as "TYPE_FP32"."""
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return _BY_NUMBER.get(data_type)


def numpy_to_triton_type(data_type: Any) -> int | None:
    return _NUMBERS.get(datatype_of(np.dtype(data_type)))


def serialize_byte_tensor(input_tensor: Array) -> bytes | tuple[()] | None:
    """Each element after its 4-byte length. As in Triton: () if empty, and None for numbers."""
    if input_tensor.size == 0:
        return ()
    return to_raw(input_tensor) if datatype_of(input_tensor.dtype) == "BYTES" else None


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    return np.array(split_bytes("tensor", bytes(encoded_tensor)), dtype=object)
