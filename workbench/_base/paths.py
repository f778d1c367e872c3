"""Paths as people give them."""

import os
from pathlib import Path

from workbench._base.errors import RequestError

FilePath = str | os.PathLike[str]


def as_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise RequestError(f"give a path, not {type(given).__name__}")
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises on ~typo
