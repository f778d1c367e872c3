"""Imports a model's own modules from their source, never from `__pycache__`.

Python trusts a cached module while its source has the same size and the same time to the second,
so it can run the code from before a quick edit or a `cp -p`.
"""

import sys
from collections.abc import Callable
from importlib import machinery
from pathlib import Path
from typing import NoReturn


class SourceLoader(machinery.SourceFileLoader):
    def path_stats(self, path: str) -> NoReturn:
        raise OSError  # without these, Python neither reads nor writes cached code


def path_hook(folder: str) -> Callable[[str], machinery.FileFinder]:
    """For `sys.path_hooks`."""

    def finder(path: str) -> machinery.FileFinder:
        place = Path(path)
        is_library = place.is_relative_to(sys.prefix) and Path(sys.prefix).is_relative_to(folder)
        if is_library or not (place.is_relative_to(folder) and place.is_dir()):
            raise ImportError
        return machinery.FileFinder(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (SourceLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    return finder
