"""A model's next version and the config that goes with it: published together, or not at all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench._base.errors import ConflictError, LoadError
from workbench._models.backends.base import Backend, ModelSource
from workbench._models.backends.bindings import with_ragged_inputs
from workbench._models.backends.registry import Backends
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.planning import choose_source, plan_version, unbatched_note
from workbench._models.loading.row_comparison import RowVerdict
from workbench._models.repository import ModelFolder, StagedVersion, select_versions
from workbench._triton.config import (
    ConfigError,
    ModelConfig,
    config_for,
    locate,
    parse,
    set_field,
    validate,
)
from workbench._triton.config.batching import BATCH_SIZE, has_guessed_batching, without_batching
from workbench._triton.tensors import Signature


class Publication:
    """Call `choose` first. Then write and check the model's files inside `staging`."""

    backend: Backend

    def __init__(self, folder: ModelFolder, backends: Backends, options: RuntimeOptions) -> None:
        self.folder, self._backends, self._options = folder, backends, options
        self.old_text = self.text = folder.read_config()
        self.old_config = parse(self.old_text or "", folder.config_path)
        self.notes: list[str] = []
        self._written_from: Signature | None = None

    def choose(self, filename: str) -> None:
        """Take the format that has this file name. Only the lines that name another one change."""
        if self.old_config.HasField("ensemble_scheduling"):
            raise ConflictError(f"'{self.folder.name}' is an ensemble; choose another name")
        self._filename, self.backend = filename, self._backends.files()[filename]
        for backend in self._backends:  # as `fil` does XGBoost's, one may share a file
            if backend.name == self.old_config.backend and filename in backend.files():
                self.backend = backend
        self.backend.require()
        if self.text is None:
            return
        changes = self._changes()
        for field, value in changes.items():
            self.text = set_field(self.text, field, value or None)
        findings = validate(parse(self.text), self.folder.name)
        if any(finding.severity == "error" for finding in findings):
            raise ConfigError(locate(findings, self.text), self.folder.config_path)
        if listed := [f'{field} to "{value}"' for field, value in changes.items() if value]:
            self.notes.append(f"Changed {' and '.join(listed)} in config.pbtxt.")
            if self.folder.versions():
                self.notes.append("The older versions are in another format and cannot be served.")

    def write_config(self, signature: Signature, max_batch_size: int = BATCH_SIZE) -> None:
        self._written_from = signature
        text = config_for(
            self.folder.name,
            signature,
            platform=self.backend.files()[self._filename],
            backend=self.backend.name,
            max_batch_size=max_batch_size,
        )
        self.text = with_ragged_inputs(text, signature)

    def batch_only_if(self, check: Callable[[], RowVerdict]) -> None:
        """Take back a max_batch_size that was only guessed, unless the check bears it out."""
        if not has_guessed_batching(self.text or "") or (verdict := check()).independent:
            return
        if self._written_from:  # no client knows its shapes yet, so they can be the model's own
            self.write_config(self._written_from, max_batch_size=0)
        else:
            self.text = without_batching(self.text or "")
        self.notes.append(unbatched_note(verdict))

    def source(self, staged: StagedVersion) -> ModelSource:
        config = parse(self.text or "")
        config.name = self.folder.name
        config.default_model_filename = config.default_model_filename or self._filename
        self.backend.fill_in(config, staged.path)
        return ModelSource(self.folder.path, staged.number, config, staged=staged.path)

    @contextmanager
    def staging(self, stores_config: bool = True) -> Iterator[StagedVersion]:
        """The version is published if the block ends without an error."""
        with self.folder.new_version() as staged:
            self.source(staged).file.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield staged
            except ConfigError as error:
                raise self.misfit(error) from None
            config = parse(self.text or "")
            served = select_versions(config, [*self.folder.versions(), staged.number])
            if stores_config and self.text != self.old_text:
                for version in set(served) - {staged.number}:
                    self._check_older(version, config)
                staged.config = self.text
            if self.folder.read_config() != self.old_text:
                raise ConflictError(
                    f"{self.folder.config_path} changed meanwhile, so nothing was added; try again"
                )
        if self.old_text is None and staged.config is not None:
            self.notes.append("Wrote config.pbtxt from the model's inputs and outputs.")
        if staged.number not in select_versions(config, self.folder.versions()):
            self.notes.append(
                f"version_policy does not serve version {staged.number}; add it there to use it."
            )

    def misfit(self, error: ConfigError, fix: str = "Add it under another name") -> LoadError:
        path = self.folder.config_path
        if self.text is None:
            return LoadError(f"nothing was added: {error}\nWrite {path} first")
        return LoadError(
            "the model does not fit config.pbtxt, so nothing was added:\n"
            f"{ConfigError(locate(error.findings, self.text), path)}\n"
            f"{fix}, or edit or delete config.pbtxt"
        )

    def _changes(self) -> dict[str, str]:
        """An empty value removes the field."""
        config, platform = self.old_config, self.backend.files()[self._filename]
        changes = {}
        if config.platform not in ("", platform):
            changes["platform"] = platform
        if config.backend != self.backend.name and (config.backend or "" in changes.values()):
            changes["backend"] = self.backend.name
        suffix = Path(config.default_model_filename).suffix
        if config.default_model_filename and suffix != Path(self._filename).suffix:
            # A name such as "net" suits any format that the config names.
            is_telling = suffix in {Path(name).suffix for name in self._backends.files()}
            if changes or is_telling or not (config.platform or config.backend):
                changes["default_model_filename"] = self._filename
        return changes

    def _check_older(self, version: int, config: ModelConfig) -> None:
        try:
            source, backend = choose_source(self.folder, version, config, self._backends)
            plan_version(source, backend, self._options)
        except LoadError as error:
            raise LoadError(
                f"version_policy still serves version {version}, which would stop loading, as all "
                f"versions share one config and so one format ({error}). Keep the format, add the "
                "model under another name, or serve only the latest version"
            ) from None
