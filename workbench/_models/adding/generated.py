"""Marks the configs that `add_pipeline` and `pad` write, so that they replace no other."""

from workbench._base.errors import ConflictError
from workbench._models.repository import ModelFolder

TEMPORARY = "It is not stored in the repository, as a function lasts only as long as the server."


def header(writer: str) -> str:
    return f"# Written by {writer}. While this line is here, it may replace this file.\n"


def is_written_by(folder: ModelFolder, writer: str) -> bool:
    return (folder.read_config() or "").startswith(header(writer).strip())


def check_replaceable(folder: ModelFolder, writer: str) -> None:
    if not is_written_by(folder, writer):
        raise ConflictError(
            f"'{folder.name}' is a model that {writer} did not write; choose another name"
        )
