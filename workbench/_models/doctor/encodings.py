"""Text files that read well here and not on Triton, which takes their bytes as they are."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from workbench._base.files import encoding_of
from workbench._models.doctor.problems import Problem, Recode, Remedy

_MARK_BYTES = 4


def config_encoding(file: Path) -> Iterator[Problem]:
    """For a config that has been read."""
    if not file.is_file():
        return
    with file.open("rb") as opened:
        fault = _encoding_fault(opened.read(_MARK_BYTES))
    if fault:
        message = f"the file {fault}; the workbench reads it, but Triton would refuse it"
        fix = Remedy("save it as plain UTF-8", True, [Recode(file, file.read_bytes())])
        yield Problem("warning", message, file, fixes=[fix])


def label_encoding(file: Path, is_shared: bool) -> Iterator[Problem]:
    """`is_shared` says that the model's own code may read the file too."""
    with suppress(OSError):  # it is gone since it was read
        content = file.read_bytes()
        if fault := _encoding_fault(content):
            is_marked = encoding_of(content) == "utf-8-sig"
            outcome = "put the mark into the first label" if is_marked else "garble every label"
        elif b"\r" in content:
            fault, outcome = "has Windows line ends", "end each label with a carriage return"
        else:
            return
        message = f"the file {fault}; the workbench reads it, but Triton would {outcome}"
        step = Recode(file, content, unix_lines=True)
        fix = Remedy("save it as plain UTF-8 with Unix line ends", not is_shared, [step])
        yield Problem("warning", message, file, fixes=[fix])


def _encoding_fault(content: bytes) -> str:
    match encoding_of(content):
        case "utf-8":
            return ""
        case "utf-8-sig":
            return "starts with a byte-order mark"
        case other:
            return f"is saved as {other.upper()}"
