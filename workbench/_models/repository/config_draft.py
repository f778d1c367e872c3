"""An edit of a model's config that has not been applied, in a hidden file beside config.pbtxt."""

from contextlib import suppress
from typing import NamedTuple

from workbench._base.errors import WorkbenchError
from workbench._base.files import explained
from workbench._models.repository.config_history import read_hidden, write_hidden
from workbench._models.repository.folders import ModelFolder

_FILE = ".config-draft.json"


class Draft(NamedTuple):
    text: str
    base: str  # the file when the edit began


def read_draft(folder: ModelFolder) -> Draft | None:
    """A draft that cannot be read must not keep the editor from opening."""
    with suppress(WorkbenchError, KeyError):
        stored = read_hidden(folder, _FILE)
        return Draft(str(stored["text"]), str(stored["base"]))
    return None


def replace_draft(folder: ModelFolder, old: Draft | None, new: Draft | None) -> None:
    """With no `new`, a draft that another editor has written since `old` stays."""
    if new:
        write_hidden(folder, _FILE, new._asdict())
    elif old and read_draft(folder) == old:
        with explained(f"delete {folder.path / _FILE}"):
            (folder.path / _FILE).unlink(missing_ok=True)
