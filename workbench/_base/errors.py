"""Errors that say whose fault they are and which status suits them, and their tracebacks."""

import traceback
from pathlib import Path
from typing import ClassVar, TypeVar

AnyError = TypeVar("AnyError", bound="WorkbenchError")
OUR_FILES = str(Path(__file__).parents[1] / "_")


class WorkbenchError(Exception):
    """Something the caller can mend. The message names the cause and the fix."""

    _http_status: ClassVar[int] = 400
    _grpc_status: ClassVar[str] = "INVALID_ARGUMENT"
    _panel_text = ""  # what a panel shows instead, if the message names Python arguments

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines instead of our stack, which would not help the reader.
        return f"{type(self).__name__}: {self}".splitlines()


class RequestError(WorkbenchError):
    """The client sent something that the model or the protocol does not allow."""


class LoadError(WorkbenchError):
    """A model cannot be loaded as it is stored."""


class ConflictError(WorkbenchError):
    """A file changed on disk since it was read, so writing would lose that change."""

    _http_status = 409
    _grpc_status = "ABORTED"


class NotFoundError(WorkbenchError):
    """No such model, version or route."""

    _http_status = 404
    _grpc_status = "NOT_FOUND"


class CancelledError(WorkbenchError):
    """The client stopped waiting."""

    _grpc_status = "CANCELLED"


class ModelError(WorkbenchError):
    """The model failed on a valid request."""

    _http_status = 500
    _grpc_status = "INTERNAL"


class UnsupportedError(WorkbenchError):
    """Triton can do this and the workbench cannot."""

    _http_status = 501
    _grpc_status = "UNIMPLEMENTED"


class UnavailableError(WorkbenchError):
    """The server cannot take this now; a later try may succeed."""

    _http_status = 503
    _grpc_status = "UNAVAILABLE"


def with_panel_text(error: AnyError, text: str) -> AnyError:
    """The error, with a second message that names a panel's fields and buttons."""
    error._panel_text = text
    return error


def statuses(error: WorkbenchError) -> tuple[int, str]:
    """The HTTP status and the name of the gRPC code that answer this error."""
    return error._http_status, error._grpc_status


def without_frames(error: AnyError) -> AnyError:
    """The error, with its traceback as text. Frames hold their tensors until the GC runs."""
    vars(error)["traceback"] = traceback_of(error)
    error.__traceback__ = error.__context__ = None
    if (cause := error.__cause__) is not None:
        for link in ("__traceback__", "__context__", "__cause__"):
            BaseException.__setattr__(cause, link, None)  # a user's class may be frozen
    return error


def traceback_of(error: BaseException) -> str:
    """As Python would print the model's own part of it; empty if the model raised nothing."""
    if (kept := getattr(error, "traceback", "")) or error.__cause__ is None:
        return str(kept)
    report = traceback.TracebackException.from_exception(error.__cause__)
    report.stack[:] = [each for each in report.stack if not each.filename.startswith(OUR_FILES)]
    return "".join(report.format()) if report.stack else ""
