"""Writing results where the caller asks."""

from workbench._errors import WorkbenchError
from workbench._paths import FilePath, as_path
from workbench._repository.disk import explained, replace_file


def write(path: FilePath, content: bytes) -> None:
    """In one step, so that a failure leaves any earlier file as it was."""
    target = as_path(path)
    with explained(f"write {target}"):
        if target.is_dir():
            raise WorkbenchError(f"cannot write {target}: it is a folder; name a file in it")
        if not target.parent.is_dir():
            raise WorkbenchError(f"cannot write {target}: make the folder {target.parent} first")
        replace_file(target, content)
