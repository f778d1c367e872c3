"""Stage an arrival's files, load and try them as the server would, and only then publish them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from workbench._base.errors import LoadError
from workbench._models.adding.importers.base import Arrival, Trial
from workbench._models.adding.publishing import Publication
from workbench._models.backends.base import Instance, ModelSource
from workbench._models.backends.registry import Backends
from workbench._models.loading.agreement import allowed_difference, difference_between
from workbench._models.loading.instances import build_instances, close_instances, execute
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import Plan, plan_version
from workbench._models.loading.row_check import check_rows
from workbench._models.loading.row_comparison import RowVerdict
from workbench._models.loading.warmup import unanswered
from workbench._models.repository import ModelFolder
from workbench._triton.config import ConfigError, Finding


def publish(
    arrival: Arrival, folder: ModelFolder, backends: Backends, options: RuntimeOptions
) -> list[str]:
    """Add it as the folder's next version, or raise and change nothing. Says what was done."""
    publication = Publication(folder, backends, options)
    publication.choose(arrival.filename)
    backend = publication.backend
    with publication.staging() as staged:
        source = publication.source(staged)
        with _naming_the_original(arrival, source):
            arrival.write(source.file)
            if publication.text is None and backend.graph:  # a model.py completes its own
                publication.write_config(arrival.signature(backend, source))
                source = publication.source(staged)
            plan = plan_version(source, backend, options)
            publication.batch_only_if(lambda: _check_rows(arrival, plan))
            if (unbatched := publication.source(staged)).config != source.config:
                plan = plan_version(unbatched, backend, options)
            verdict = _check(arrival, plan)
    added = f"Added version {staged.number} as {source.config.default_model_filename}. {verdict}"
    return [added, *publication.notes, *arrival.notes]


@contextmanager
def _naming_the_original(arrival: Arrival, copy: ModelSource) -> Iterator[None]:
    """The staged copy is gone by the time that anyone reads an error about it."""
    try:
        yield
    except LoadError as error:
        if not arrival.original or str(copy.file) not in str(error):
            raise
        raise LoadError(str(error).replace(str(copy.file), str(arrival.original))) from error


def _check_rows(arrival: Arrival, plan: Plan) -> RowVerdict:
    assert plan.backend
    return check_rows(plan.source, plan.backend, arrival.example(plan.source.config))


def _check(arrival: Arrival, plan: Plan) -> str:
    source = plan.source
    if not source.config.output:
        raise ConfigError([Finding("error", "the model does not tell its inputs and outputs")])
    built = build_instances(plan, plan.placements[:1])
    try:
        trials = arrival.trials(source.config)
        gaps = [
            gap for each in trials for gap in _gaps(built[0].instance, source, each, arrival.fix)
        ]
    finally:
        close_instances(built)
    if not gaps:
        return "It loads; its answers were not compared with a live model's."
    closeness = f"to within {max(gaps):.0e}" if max(gaps) else "exactly"
    return f"On the test inputs it answers as the live model does, {closeness}."


def _gaps(instance: Instance, source: ModelSource, trial: Trial, fix: str) -> list[float]:
    """How far each served output is from the live model's. Too far is an error."""
    request = unanswered(source, trial.inputs)
    if source.config.max_batch_size:
        request.rows = len(next(iter(trial.inputs.values())))
    (response,), _, _ = execute(instance, [request])
    assert response
    if response.error:
        raise LoadError(
            f"nothing was added, as the saved model fails on a batch of {request.rows}: "
            f"{response.error}\nMend config.pbtxt if it is the cause; or else {fix}"
        )
    gaps = []
    for name in trial.answers.keys() & response.outputs.keys():
        expected, served = np.ravel(trial.answers[name]), response.outputs[name].ravel()
        gaps.append(difference_between(expected, served))
        if gaps[-1] > allowed_difference(expected):
            raise LoadError(
                "nothing was added, as the saved model disagrees with the live one: for a batch "
                f"of {request.rows}, output '{name}' differs by {gaps[-1]:.3g}; {fix}"
            )
    return gaps
