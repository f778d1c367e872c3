"""The errors that a model raises, and those that it puts in a response."""

from enum import IntEnum

from workbench._models.backends.python.pb_utils.arguments import text


class TritonModelException(Exception):  # noqa: N818 - Triton's name
    """What Triton's functions raise. `str()` gives its message."""


class ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    """Why one request failed. The code picks the status: INVALID_ARG is 400, INTERNAL is 500."""

    UNKNOWN = ErrorCode.UNKNOWN
    INTERNAL = ErrorCode.INTERNAL
    NOT_FOUND = ErrorCode.NOT_FOUND
    INVALID_ARG = ErrorCode.INVALID_ARG
    UNAVAILABLE = ErrorCode.UNAVAILABLE
    UNSUPPORTED = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS = ErrorCode.ALREADY_EXISTS
    CANCELLED = ErrorCode.CANCELLED

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INTERNAL) -> None:
        if not isinstance(code, ErrorCode):
            names = ", ".join(ErrorCode.__members__)
            raise TypeError(f"the code must be one of TritonError's {names}, not {code!r}")
        self._message, self._code = text("TritonError's message", message), code

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, TritonError.{self._code.name})"
