"""The workbench's side of `padding_step.py`: which model a step was checked on."""

import json
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from workbench._base.errors import ConflictError
from workbench._models.adding.padding_step import CHANGED, Padder, config_digest, files_digest
from workbench._models.loading.planning import Plan
from workbench._models.repository import ModelFolder
from workbench._triton.config import ModelConfig


def padder_in(config: ModelConfig) -> Padder | None:
    """None unless this is the config of a padding step."""
    if "PADDING" in config.parameters:
        with suppress(TypeError, ValueError):  # another model's parameter of the same name
            return Padder(**json.loads(config.parameters["PADDING"].string_value))
    return None


def store_padder(config: ModelConfig, padder: Padder) -> None:
    config.parameters["PADDING"].string_value = json.dumps(vars(padder))


def served_digest(plan: Plan) -> str:
    """Empty if the plan's files were replaced before anyone asked."""
    fingerprint, text = plan.stored
    files = _files_digest(plan.source.folder, plan.source.version, fingerprint)
    return files and files + config_digest(text)


def check_digest(plan: Plan, digest: object) -> None:
    """A padded batch is only for the model on which padding was checked."""
    if not digest or digest != served_digest(plan):
        raise ConflictError(CHANGED.format(plan.source.config.name))


@lru_cache
def _files_digest(folder: Path, version: int, fingerprint: Hashable) -> str:
    with suppress(OSError):
        digest = files_digest(folder, version)
        if ModelFolder(folder).fingerprint(version) == fingerprint:
            return digest
    return ""
