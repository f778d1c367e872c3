"""Makes a working copy of the shipped examples."""

import os
import shutil
from pathlib import Path

from workbench._base.files import explained, scratch
from workbench._models.repository import disk


def copy_missing(
    source: str | os.PathLike[str], target: str | os.PathLike[str], only: str = "*"
) -> list[Path]:
    """Copy each entry of `source` that matches `only` and that `target` lacks; give the new files.

    A folder is copied whole or not at all, so nothing is mixed into the user's own. Copies are
    writable, whatever the source's permissions.
    """
    with explained(f"copy {source} to {target}"):
        originals = [each for each in _contents(Path(source)) if each.match(only)]
        Path(target).mkdir(parents=True, exist_ok=True)
        return [file for each in originals for file in _copy(each, Path(target) / each.name)]


def _contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not disk.is_clutter(path.name))


def _copy(source: Path, target: Path) -> list[Path]:
    if os.path.lexists(target):
        return []
    with scratch(target.parent) as draft:
        if source.is_dir():
            files = [target / file.relative_to(draft) for file in copy_missing(source, draft)]
        else:
            shutil.copyfile(source, draft)
            files = [target]
        try:
            if not os.path.lexists(target):
                draft.rename(target)
                return files
        except OSError:
            if not os.path.lexists(target):
                raise
    return []  # another kernel copied it meanwhile
