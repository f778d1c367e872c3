"""Between a model's failures, which carry Triton's codes, and the workbench's errors."""

from workbench._base.errors import (
    CancelledError,
    LoadError,
    ModelError,
    NotFoundError,
    RequestError,
    UnavailableError,
    UnsupportedError,
    WorkbenchError,
    statuses,
)
from workbench._models.backends.python.wire import Failure
from workbench._triton.config import ConfigError, Finding


class PythonModelError(ModelError):
    """The model's own code went wrong."""

    traceback = ""  # as Python would print it, from the model's first frame; empty if none


class PythonLoadError(LoadError):
    """The model's own code went wrong while it loaded."""

    traceback = ""


class UnknownError(WorkbenchError):
    _grpc_status = "UNKNOWN"


class AlreadyExistsError(WorkbenchError):
    _grpc_status = "ALREADY_EXISTS"


_BY_CODE: dict[str, type[WorkbenchError]] = {
    "UNKNOWN": UnknownError,
    "INTERNAL": PythonModelError,
    "NOT_FOUND": NotFoundError,
    "INVALID_ARG": RequestError,
    "UNAVAILABLE": UnavailableError,
    "UNSUPPORTED": UnsupportedError,
    "ALREADY_EXISTS": AlreadyExistsError,
    "CANCELLED": CancelledError,
}
_CODES = {kind._grpc_status: code for code, kind in _BY_CODE.items()}


def as_error(failure: Failure) -> WorkbenchError:
    error = _BY_CODE[failure.code](failure.message)
    if isinstance(error, PythonModelError):
        error.traceback = failure.traceback
    return error


def as_load_error(failure: Failure) -> LoadError:
    if failure.field:
        return ConfigError([Finding("error", failure.message, failure.field)])
    error = PythonLoadError(failure.message)
    error.traceback = failure.traceback
    return error


def as_failure(error: WorkbenchError) -> Failure:
    return Failure(str(error), _CODES.get(statuses(error)[1], "INTERNAL"))
