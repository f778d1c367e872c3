"""Brings along what a model read from Hugging Face's cache, so that the image needs no hub."""

import os
from collections.abc import Iterable
from pathlib import Path

from workbench._deploy.manifests import HUB_CACHE
from workbench._deploy.triton_model import copy_file, copy_folder


def entry_of(file: Path) -> Path | None:
    """The cache's folder for the hub's model that this file is part of."""
    entries = (each for each in file.parents if each.name.startswith("models--"))
    return next((each for each in entries if (each / "snapshots").is_dir()), None)


def carry(files: Iterable[Path], target: Path) -> list[str]:
    """Copy whole revisions, since native code reads the weights unseen. Returns the notes."""
    revisions = set()
    for file in files:
        if entry := entry_of(file):
            kind, name, *_ = *file.relative_to(entry).parts, ""
            if kind == "refs":
                name = file.read_text().strip()
                copy_file(file, target / HUB_CACHE / entry.name / file.relative_to(entry))
            if kind in ("refs", "snapshots"):
                revisions.add((entry, name))
    notes = []
    for entry, revision in sorted(revisions):
        copy = target / HUB_CACHE / entry.name
        for kind in ("snapshots", ".no_exist"):  # the second lists the files that the hub lacks
            copy_folder(entry / kind / revision, copy / kind / revision, lambda top: True)
        size = sum(map(os.path.getsize, filter(Path.is_file, copy.rglob("*"))))
        name = entry.name.removeprefix("models--").replace("--", "/")
        notes.append(
            f"It loads {name} from Hugging Face's cache, so revision {revision:.7} is in the "
            f"image ({size / 1e6:,.0f} MB), which does not contact the hub."
        )
    return notes
