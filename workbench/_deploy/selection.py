"""Which models go, with the configs that were written for them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from workbench._base.errors import NotFoundError
from workbench._models.repository import ModelFolder
from workbench._models.repository.catalog import Catalog
from workbench._triton.config import ModelConfig, parse

Chosen = dict[ModelFolder, ModelConfig]


def choose(repositories: Sequence[Path], names: Iterable[str] | str | None) -> Chosen:
    """The named models and the members of their ensembles; with no names, every model."""
    catalog = Catalog(repositories)
    try:
        stored = catalog.names()
        wanted = stored if names is None else [names] if isinstance(names, str) else list(names)
        if not wanted:
            raise NotFoundError(
                f"{repositories[0]} holds no model" if names is None else "name at least one model"
            )
        chosen: Chosen = {}
        waiting = [(name, "") for name in wanted]
        for name, asker in waiting:
            if not (folder := catalog.find(name)):
                raise NotFoundError(
                    f"there is no model '{name}'{asker}; the repository holds {', '.join(stored)}"
                )
            if folder not in chosen:
                config = chosen[folder] = _written(folder)
                steps = config.ensemble_scheduling.step
                waiting += [(step.model_name, f", which '{name}' runs") for step in steps]
        return dict(sorted(chosen.items(), key=lambda each: each[0].name))
    finally:
        catalog.close()


def _written(folder: ModelFolder) -> ModelConfig:
    config = parse(folder.read_config() or "", folder.config_path)
    config.name = config.name or folder.name
    return config
