"""Triton's model repository on disk: `ROOT/MODEL/config.pbtxt` and `ROOT/MODEL/VERSION/...`."""

from workbench._models.repository.disk import copy_missing
from workbench._models.repository.folders import (
    ModelFolder,
    Repository,
    StagedVersion,
    select_versions,
)

__all__ = ["ModelFolder", "Repository", "StagedVersion", "copy_missing", "select_versions"]
