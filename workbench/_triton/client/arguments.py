"""Checks on what a caller puts in a request, shared by both protocols."""

import re

from workbench._base.errors import RequestError

Version = int | str | None


def model_name(model: object) -> str:
    if not isinstance(model, str) or not model:
        raise RequestError(f"give the model's name as text, not {model!r}")
    return model


def version_number(version: Version) -> int | None:
    """Text will do, since a model's metadata lists its versions so. None is the newest."""
    if version is None:
        return None
    if not re.fullmatch(r"[0-9]+", str(version)):
        raise RequestError(f"version must be a whole number such as 1, not {version!r}")
    return int(version)


def version_text(version: Version) -> str:
    """The version as the protocol writes it, where empty means the newest."""
    return "" if version is None else str(version_number(version))
