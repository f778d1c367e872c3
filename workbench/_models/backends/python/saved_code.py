"""The state of a model's Python files, which shows when one of them was saved."""

import os
from collections.abc import Hashable
from pathlib import Path
from typing import TypeAlias

from workbench._base.files import file_identity

SavedCode: TypeAlias = frozenset[tuple[tuple[str, ...], Hashable]]  # each file's path and state


def saved_code(folder: Path) -> SavedCode:
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        inside = Path(parent).relative_to(folder).parts
        # An editor's checkpoints, backups and lock files cannot be imported, so they do not count.
        folders[:] = [
            name for name in folders if name.isidentifier() or (not inside and name.isdecimal())
        ]
        for name in files:
            if name.endswith(".py") and not name.startswith("."):
                try:
                    status = Path(parent, name).stat()
                except OSError:  # it is being replaced
                    continue
                found.append(((*inside, name), file_identity(status)))
    return frozenset(found)
