"""A named array, and Triton's names and numbers for data types."""

import sys
from typing import Any

import numpy as np

from workbench._models.backends.python.messages import SourceLine
from workbench._models.backends.python.pb_utils.errors import TritonModelException
from workbench._triton.tensors import DTYPES, Array, datatype_of, split_bytes, to_raw

_NUMBERS = {name: number for number, name in enumerate(DTYPES, 1)}  # DTYPES is in Triton's order
_BY_NUMBER = {_NUMBERS[name]: dtype.type for name, dtype in DTYPES.items()}
TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    "TYPE_" + name.replace("BYTES", "STRING"): bool if name == "BOOL" else dtype.type
    for name, dtype in DTYPES.items()
}


def caller() -> SourceLine:
    """The line that called the function which calls this."""
    frame = sys._getframe(2)
    return frame.f_code.co_filename, frame.f_lineno


class Tensor:
    def __init__(self, name: str, array: Array) -> None:
        if not isinstance(name, str):
            raise TypeError(f"Tensor takes a name and then an array, not {type(name).__name__}")
        if not isinstance(array, np.ndarray):
            raise TypeError(
                f"tensor '{name}' needs a NumPy array, not {type(array).__name__}; "
                "convert it with np.asarray"
            )
        if array.dtype.kind in "UT":
            raise TritonModelException(
                f"tensor '{name}' is a NumPy string array, which Triton refuses; "
                "make it with dtype=object"
            )
        if datatype_of(array.dtype) not in DTYPES:
            raise TritonModelException(
                f"tensor '{name}' is {array.dtype}, which Triton has no type for; "
                f"convert it to one of {', '.join(DTYPES)}"
            )
        self._name, self._array = str(name), array
        self._place = caller()

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        """From a DLPack capsule, or any object with `__dlpack__`. It must be in CPU memory."""
        try:
            array = np.from_dlpack(source if hasattr(source, "__dlpack__") else _Capsule(source))
        except (BufferError, RuntimeError, ValueError) as error:
            raise TritonModelException(
                f"cannot take tensor '{name}' through DLPack ({error}); "
                "it must be in CPU memory, and of a type that NumPy has"
            ) from None
        tensor = Tensor(name, array)
        tensor._place = caller()
        return tensor

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return _NUMBERS[datatype_of(self._array.dtype)]

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        if (datatype := datatype_of(self._array.dtype)) in ("BYTES", "BF16"):
            raise TritonModelException(
                f"tensor '{self._name}' is {datatype}, which cannot go through DLPack here; "
                "use as_numpy"
            )
        # A plain capsule has no way to say "read-only".
        return np.require(self._array, requirements="W").__dlpack__(stream=stream, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._array!r})"


class _Capsule:
    """NumPy takes objects that can make a capsule, but not a capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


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
