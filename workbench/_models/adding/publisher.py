"""Publishes a model as the next version of its folder, with the config that goes with it.

The files are staged in a hidden folder, loaded by the real backend, and compared with the live
model. Only then do they become a version. If any step fails, the folder stays as it was.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from workbench._base.errors import ConflictError, LoadError, WorkbenchError
from workbench._models.adding.importers.base import ModelImporter, describe_tensors
from workbench._models.backends.base import Backend, Instance, ModelSource, NoHost, Placement
from workbench._models.backends.bindings import with_ragged_inputs
from workbench._models.backends.registry import Backends
from workbench._models.loading.agreement import (
    Agreement,
    DisagreementError,
    check_agreement,
)
from workbench._models.loading.instances import build_instances
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import Plan, choose_source, plan_version, unbatched_note
from workbench._models.loading.row_check import RowVerdict, check_rows, record_independent
from workbench._models.loading.versions import format_changes
from workbench._models.repository import ModelFolder, StagedVersion, select_versions
from workbench._triton.config import (
    ConfigError,
    Finding,
    ModelConfig,
    complete,
    config_for,
    locate,
    parse,
    set_field,
    validate,
    with_defaults,
)
from workbench._triton.config.batching import BATCH_SIZE, has_guessed_batching, without_batching
from workbench._triton.tensors import Signature, Tensors


@dataclass(frozen=True)
class PublishedVersion:
    version: int
    path: Path  # the version's folder
    max_difference: float  # between the files' outputs and the live model's
    summary: str  # what was added, and how it was checked
    notes: list[str]


def publish(
    importer: ModelImporter,
    folder: ModelFolder,
    options: RuntimeOptions | None = None,
    backends: Backends | None = None,
) -> PublishedVersion:
    """Add the importer's model as the folder's next version, or raise and change nothing.

    `options` and `backends` are those of the server, if there is one.
    """
    backends = backends or Backends(NoHost())
    return _Publisher(importer, folder, backends, options or RuntimeOptions()).publish()


class _Publisher:
    def __init__(
        self,
        importer: ModelImporter,
        folder: ModelFolder,
        backends: Backends,
        options: RuntimeOptions,
    ) -> None:
        self._importer, self._folder = importer, folder
        self._backends, self._options = backends, options
        self._old_text = self._text = folder.read_config()
        self._old_config = parse(self._old_text or "", folder.config_path)
        self._stores_config = self._old_text is not None or importer.needs_config
        self._notes: list[str] = []
        self._backend = self._choose_backend()
        self._switch_format()
        self._signature = importer.name_tensors()

    def publish(self) -> PublishedVersion:
        with self._folder.new_version() as staged:
            try:
                self._write(staged)
                agreement = self._check(staged)
            except ConfigError as error:
                raise self._misfit(error) from None
            filename = self._source(staged).config.default_model_filename
            self._stage_config(staged)
        summary = f"{self._importer.summary(staged.number, filename)} {_verdict(agreement)}"
        unchecked = [
            f"Only the shape of '{name}' was checked: the live model's values are random or NaN."
            for name in sorted(agreement.unchecked)
        ]
        notes = [*self._notes, *self._importer.notes, *unchecked]
        return PublishedVersion(
            staged.number, staged.path, agreement.max_difference, summary, notes
        )

    # The files

    def _write(self, staged: StagedVersion) -> None:
        if self._signature and self._text is None:
            self._write_config(self._signature)
        source = self._source(staged)
        if self._signature:  # a config that does not fit shows before the slow part
            source = replace(source, config=with_defaults(complete(source.config, self._signature)))
        source.file.parent.mkdir(parents=True, exist_ok=True)
        self._importer.write(source)
        if self._text is None and self._backend.graph:  # a model.py completes its own config
            with self._explaining(source):
                self._signature = self._importer.describe(self._backend, source)
            self._write_config(self._signature)

    def _check(self, staged: StagedVersion) -> Agreement:
        importer = self._importer
        with ExitStack() as loaded:
            plan, instance = self._load(staged, loaded)
            batches = importer.test_inputs(plan.source.config)
            if self._stores_config and has_guessed_batching(self._text or ""):
                verdict = check_rows(
                    plan.source,
                    self._backend,
                    batches[0] if batches else None,
                    # On a GPU, a test id that is out of range would disable the whole process.
                    instance=instance if plan.placements[0].gpu is None else None,
                    half_precision=importer.half_precision,
                )
                if verdict.independent:
                    record_independent(plan.source)
                else:
                    self._give_up_batching(verdict)
                    loaded.close()
                    plan, instance = self._load(staged, loaded)
                    batches = importer.test_inputs(plan.source.config)
            try:
                return check_agreement(
                    partial(importer.run_live, plan.source.config),
                    partial(self._run_saved, plan.source, instance),
                    batches,
                    half_precision=importer.half_precision,
                    reshaped=importer.reshaped,
                )
            except DisagreementError as error:
                raise LoadError(
                    "nothing was added, as the saved model disagrees with the live one: "
                    f"output {error}; {importer.fix}"
                ) from None

    def _load(self, staged: StagedVersion, loaded: ExitStack) -> tuple[Plan, Instance]:
        """Load one instance as the server would. It is closed with `loaded`."""
        source = self._source(staged)
        with self._explaining(source):
            plan = plan_version(source, self._backend, self._options)
            if not plan.source.config.output:
                message = "the model does not tell its inputs and outputs"
                raise ConfigError([Finding("error", message)])
            if self._importer.checks_on_cpu:
                plan = replace(plan, placements=(Placement("check"),), accelerators={})
            [built] = build_instances(plan, plan.placements[:1])
        return plan, loaded.enter_context(closing(built.instance))

    def _run_saved(self, source: ModelSource, instance: Instance, inputs: Tensors) -> Tensors:
        try:
            return self._importer.run_saved(source, instance, inputs)
        except WorkbenchError as error:
            raise LoadError(
                f"nothing was added, as the saved model fails on a test batch: {error}\n"
                f"Mend config.pbtxt if it is the cause; or else {self._importer.fix}"
            ) from error

    def _source(self, staged: StagedVersion) -> ModelSource:
        config = parse(self._text or "")
        config.name = self._folder.name
        config.default_model_filename = config.default_model_filename or self._importer.filename
        self._backend.fill_in(config, staged.path)
        return ModelSource(self._folder.path, staged.number, config, staged=staged.path)

    @contextmanager
    def _explaining(self, source: ModelSource) -> Iterator[None]:
        try:
            yield
        except LoadError as error:
            raise self._importer.explain(error, source.file) from error.__cause__

    # The config

    def _choose_backend(self) -> Backend:
        if self._old_config.HasField("ensemble_scheduling"):
            raise ConflictError(f"'{self._folder.name}' is an ensemble; choose another name")
        chosen = self._backends.files()[self._importer.filename]
        for backend in self._backends:  # two can read one file, as `fil` and `xgboost` do
            if (
                backend.name == self._old_config.backend
                and self._importer.filename in backend.files()
            ):
                chosen = backend
        chosen.require()
        return chosen

    def _switch_format(self) -> None:
        """Change the lines of an existing config that name another format, and no others."""
        if self._text is None:
            return
        changes = format_changes(
            self._old_config, self._backend, self._importer.filename, self._backends
        )
        for field, value in changes.items():
            self._text = set_field(self._text, field, value or None)
        findings = validate(parse(self._text), self._folder.name)
        if any(finding.severity == "error" for finding in findings):
            raise ConfigError(locate(findings, self._text), self._folder.config_path)
        if listed := [f'{field} to "{value}"' for field, value in changes.items() if value]:
            self._notes.append(f"Changed {' and '.join(listed)} in config.pbtxt.")
            if self._folder.versions():
                self._notes.append(
                    "The older versions are in another format, so they cannot be served beside "
                    "this one. Rolling back to one changes the config back."
                )

    def _write_config(self, signature: Signature, max_batch_size: int = BATCH_SIZE) -> None:
        text = config_for(
            self._folder.name,
            signature,
            platform=self._backend.files()[self._importer.filename],
            backend=self._backend.name,
            max_batch_size=max_batch_size,
        )
        self._text = with_ragged_inputs(text, signature)

    def _give_up_batching(self, verdict: RowVerdict) -> None:
        if self._signature and self._old_text is None:
            # No client knows the shapes yet, so they can be the model's own.
            self._write_config(self._signature, max_batch_size=0)
        else:
            self._text = without_batching(self._text or "")
        self._notes.append(unbatched_note(verdict))

    def _stage_config(self, staged: StagedVersion) -> None:
        """Have the config published along with the version, if it changed."""
        config = parse(self._text or "")
        served = select_versions(config, [*self._folder.versions(), staged.number])
        if self._stores_config and self._text != self._old_text:
            for version in set(served) - {staged.number}:
                self._check_older(version, config)
            staged.config = self._text
            if self._old_text is None:
                self._notes.append("Wrote config.pbtxt from the model's inputs and outputs.")
        if self._folder.read_config() != self._old_text:
            raise ConflictError(
                f"{self._folder.config_path} changed meanwhile, so nothing was added; try again"
            )
        if staged.number not in served:
            self._notes.append(
                f"version_policy does not serve version {staged.number}; add it there to use it."
            )

    def _check_older(self, version: int, config: ModelConfig) -> None:
        try:
            source, backend = choose_source(self._folder, version, config, self._backends)
            plan_version(source, backend, self._options)
        except LoadError as error:
            raise LoadError(
                f"version_policy still serves version {version}, which would stop loading, as all "
                f"versions share one config and so one format ({error}). Keep the format, add the "
                "model under another name, or serve only the latest version"
            ) from None

    def _misfit(self, error: ConfigError) -> LoadError:
        path, fix = self._folder.config_path, "Add it under another name"
        if self._text is None:
            return LoadError(f"nothing was added: {error}\nWrite {path} first")
        if signature := self._signature:
            fix = (
                f"The model takes {describe_tensors(signature.inputs)} and gives "
                f"{describe_tensors(signature.outputs)}. Change it, add it under another name"
            )
        return LoadError(
            "the model does not fit config.pbtxt, so nothing was added:\n"
            f"{ConfigError(locate(error.findings, self._text), path)}\n"
            f"{fix}, or edit or delete config.pbtxt"
        )


def _verdict(agreement: Agreement) -> str:
    if not agreement.compared:
        return "It loads; its answers were not compared with a live model's."
    return f"On the test inputs it answers as the live model does, {agreement.closeness}."
