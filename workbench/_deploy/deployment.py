"""A deployment as a whole: which models it takes, how many replicas, and their joint statistics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench._base.errors import LoadError, NotFoundError
from workbench._base.ranges import MAX_REPLICAS, whole_number
from workbench._models.repository import ModelFolder
from workbench._models.repository.catalog import Catalog
from workbench._triton.config import ModelConfig, parse

SelectedModels = dict[ModelFolder, ModelConfig]
Json = dict[str, Any]

APPLICATION = "workbench"  # its name in Ray Serve
_LABELS = ("name", "version", "batch_size")


def select_models(
    repositories: Sequence[Path], names: Iterable[str] | str | None
) -> SelectedModels:
    """The named models and the members of their ensembles; with no names, every model."""
    catalog = Catalog(repositories)
    try:
        stored = catalog.names()
        wanted = stored if names is None else [names] if isinstance(names, str) else list(names)
        if not wanted:
            raise NotFoundError(
                f"{repositories[0]} holds no model" if names is None else "name at least one model"
            )
        selected: SelectedModels = {}
        waiting = [(name, "") for name in wanted]
        for name, needed_by in waiting:
            if not (folder := catalog.find(name)):
                raise NotFoundError(
                    f"there is no model '{name}'{needed_by}; "
                    f"the repository holds {', '.join(stored)}"
                )
            if folder not in selected:
                config = selected[folder] = _stored_config(folder)
                steps = config.ensemble_scheduling.step
                waiting += [(step.model_name, f", which '{name}' runs") for step in steps]
        return dict(sorted(selected.items(), key=lambda each: each[0].name))
    finally:
        catalog.close()


def _stored_config(folder: ModelFolder) -> ModelConfig:
    config = parse(folder.read_config() or "", folder.config_path)
    config.name = config.name or folder.name
    return config


@dataclass(frozen=True)
class Replicas:
    fewest: int
    most: int

    @classmethod
    def of(cls, replicas: object, max_replicas: object, growth: int = 1) -> "Replicas":
        """With no `max_replicas`, there may be `growth` times as many."""
        fewest = whole_number("replicas", replicas, 1, MAX_REPLICAS)
        if max_replicas is None:
            return cls(fewest, min(growth * fewest, MAX_REPLICAS))
        return cls(fewest, whole_number("max_replicas", max_replicas, fewest, MAX_REPLICAS))


def requests_to_fill(configs: Iterable[ModelConfig]) -> int:
    """How many requests in flight fill a replica's batches. It is the target for autoscaling."""
    fills = [
        max(1, config.max_batch_size * config.HasField("dynamic_batching"))
        * max(1, sum(group.count or 1 for group in config.instance_group))
        for config in configs
    ]
    return max([2, *fills])


def refuse_sequences(configs: Iterable[ModelConfig], router: str, fix: str) -> None:
    if names := sorted({each.name for each in configs if each.HasField("sequence_batching")}):
        raise LoadError(
            f"sequence_batching cannot be spread over replicas ({', '.join(names)}). A sequence's "
            f"state lives in the replica that saw its start, but {router} may send each request "
            f"to another, and may end a replica at any time. {fix}"
        )


def refuse_sequences_on_ray(configs: Iterable[ModelConfig]) -> None:
    refuse_sequences(configs, "Ray", "Serve such a model from one server, and name the others.")


def added_up(reports: Iterable[Json]) -> Json:
    """The answers of several replicas to the statistics route, as those of one server."""
    return _merged(list(reports))


def _merged(entries: Sequence[Json]) -> Json:
    keys = dict.fromkeys(key for entry in entries for key in entry)
    return {key: _total(key, [entry[key] for entry in entries if key in entry]) for key in keys}


def _total(key: str, values: list[Any]) -> Any:
    if key in _LABELS or key == "last_inference":
        return max(values)
    if isinstance(values[0], dict):
        return _merged(values)
    if not isinstance(values[0], list):
        return sum(values)
    alike: dict[tuple[Any, ...], list[Json]] = {}
    for entry in (entry for entries in values for entry in entries):
        alike.setdefault(tuple(entry.get(label, 0) for label in _LABELS), []).append(entry)
    return [_merged(entries) for _, entries in sorted(alike.items())]
