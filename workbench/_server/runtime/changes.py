"""The changes that a user makes to a live model: each is reviewed first, and kept in a history.

The protocol's loads and polling go straight to the `Runtime`, as they do in Triton.
"""

import logging
import shutil
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench._base.errors import ConflictError, WorkbenchError, with_panel_text
from workbench._models.backends.python.backend import saved_code
from workbench._models.loading.planning import Plan
from workbench._models.repository import ModelFolder
from workbench._models.repository.catalog import stamp
from workbench._models.repository.config_history import record
from workbench._server.runtime.loader import explained
from workbench._server.runtime.review import (
    BreakingChangeError,
    Review,
    as_warnings,
    review,
    review_together,
)
from workbench._server.runtime.runtime import Runtime
from workbench._triton.config import ConfigError, Finding, locate, parse
from workbench._triton.config.batching import BatchingEdits
from workbench._triton.config.contract import Contract

_log = logging.getLogger("workbench")


class Edit(NamedTuple):
    text: str
    base: str | None  # what the file must still read; None for anything


@dataclass(frozen=True)
class Applied:
    """A change of config."""

    before: str
    after: str
    summary: str  # empty if what is served did not change
    warnings: list[Finding]
    notes: list[str] = field(default_factory=list)


class Stored(NamedTuple):
    """What a model's folder held before a version was added."""

    config: str | None
    versions: list[int]

    @classmethod
    def of(cls, folder: ModelFolder) -> "Stored":
        return cls(folder.read_config(), folder.versions())


class Changes:
    """A method that changes a model must be called within `changing`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # The latest edits of each model's file and of its draft. Either may carry on the other.
        self._file_edits: dict[str, tuple[Hashable, BatchingEdits]] = {}
        self._draft_edits: dict[str, tuple[Hashable, BatchingEdits]] = {}
        self._overruled: dict[str, list[Finding]] = {}  # trials that failed, and were forced

    @contextmanager
    def changing(self, *names: str) -> Iterator[None]:
        """Hold the models' locks. Afterwards, keep their configs and retry their ensembles."""
        try:
            with ExitStack() as held:
                for name in sorted(names):
                    held.enter_context(self._runtime.entry(name).lock)
                    held.enter_context(self._keeping_history(name))
                yield
        except WorkbenchError:
            self._runtime.retry_ensembles(names)  # so that they give the member's new error
            raise
        self._runtime.retry_ensembles(names)

    @contextmanager
    def _keeping_history(self, name: str) -> Iterator[None]:
        entry = self._runtime.entry(name)
        texts = [entry.written_text] if entry.served else []
        with suppress(WorkbenchError):
            texts.append(self._runtime.folder(name).read_config() or "")
        yield
        if len({*texts, entry.written_text}) > 1:
            try:
                record(self._runtime.folder(name), [*texts, entry.written_text])
            except WorkbenchError as error:  # the change itself is live
                _log.warning("the config of '%s' was not added to its history: %s", name, error)

    def check(self, name: str, text: str) -> list[Finding]:
        """What applying this config would find."""
        try:
            plans = self._plan(name, text)
        except ConfigError as error:
            return list(error.findings)
        except WorkbenchError as error:
            return [Finding("error", str(error))]
        failures = review(self._runtime, self._runtime.entry(name), plans).failures
        warnings = dict.fromkeys(warning for plan in plans for warning in plan.warnings)
        return locate([*failures, *warnings], text)

    def apply(self, name: str, edit: Edit, force: bool) -> Applied:
        plans = self._plan_edit(name, edit)
        found = self._review(name, edit.text, plans, force)
        applied = self._swap({name: edit}, {name: plans})[name]
        self._note_trial(name, found)
        applied.warnings.extend(locate(as_warnings(found.failures), edit.text))
        applied.notes.extend(found.notes)
        return applied

    def try_pipeline(self, name: str, text: str, functions: Mapping[str, str]) -> None:
        """Raise if this ensemble, with new functions of these configs, would break another one."""
        runtime = self._runtime
        contracts = {name: dict.fromkeys(runtime.entry(name).served, Contract(parse(text)))}
        for step, config in functions.items():
            version = max(runtime.entry(step).served, default=0) + 1
            contracts[step] = {version: Contract(parse(config))}
        if failures := review_together(runtime, contracts).failures:
            raise BreakingChangeError(failures)

    def apply_batching(self, edits: Mapping[str, Edit]) -> dict[str, Applied]:
        """Apply all of the edits or none. They change only batching, which needs no review."""
        return self._swap(edits, {n: self._plan_edit(n, edit) for n, edit in edits.items()})

    def configure(self, name: str, settings: Mapping[str, Any], by_slider: bool) -> Applied:
        base = self._runtime.folder(name).read_config() or ""
        entry = self._runtime.entry(name)
        edits = self._edits_ending_in(name, base).then(settings, by_slider=by_slider)
        edit = Edit(edits.text, base)
        if base == entry.written_text or not entry.served:
            applied = self.apply_batching({name: edit})[name]
        else:  # an edit that was made on disk comes along
            try:
                applied = self.apply(name, edit, force=False)
            except BreakingChangeError as error:
                error.way_ahead = f"take in the edited file with server.load({name!r})"
                raise
        self._file_edits[name] = self._served_files(name), edits
        return applied

    def slide(self, name: str, text: str, settings: Mapping[str, Any]) -> str:
        """A draft after its sliders have moved. Nothing is applied."""
        edits = self._edits_ending_in(name, text).then(settings, by_slider=True)
        self._draft_edits[name] = self._served_files(name), edits
        return edits.text

    def _served_files(self, name: str) -> Hashable:
        """With other files, the same text may serve another config, so edits start afresh."""
        return tuple(v.plan.source.fingerprint for v in self._runtime.entry(name).served.values())

    def _edits_ending_in(self, name: str, text: str) -> BatchingEdits:
        for files, edits in filter(None, (self._file_edits.get(name), self._draft_edits.get(name))):
            if edits.text == text and files == self._served_files(name):
                return edits
        entry = self._runtime.entry(name)
        config = served[max(served)].config if (served := entry.served) else None
        if text != entry.written_text:
            with suppress(WorkbenchError):
                config = self._plan(name, text)[-1].source.config
        return BatchingEdits.of(text, config)

    def load_added(self, name: str, before: Stored, force: bool) -> list[str]:
        """Serve a version that has just been stored, or take it out again if it breaks anything."""
        folder, found = self._runtime.folder(name), Review()
        if self._runtime.entry(name).served:
            text = folder.read_config() or ""
            try:
                found = self._review(name, text, self._plan(name, text), force)
            except BreakingChangeError:
                for version in set(folder.versions()[-1:]) - set(before.versions):
                    shutil.rmtree(folder.path / str(version))
                if text != (before.config or ""):
                    _store(folder, before.config or "")
                raise
            except WorkbenchError:
                pass  # the load raises it too, and keeps it as the model's error
        self._runtime.entry(name).override = None
        self._runtime.load(name, rebuild=False)
        self._note_trial(name, found)
        return found.notes

    def _note_trial(self, name: str, found: Review) -> None:
        """A failure stays among the model's notices until its tensors or its code change."""
        if found.changes_tensors or found.own_failures:
            entry, earlier = self._runtime.entry(name), self._overruled.get(name, [])
            self._overruled[name] = as_warnings(found.own_failures)
            current = [each for each in entry.warnings if each not in earlier]
            entry.warnings = current + self._overruled[name]

    def _plan(self, name: str, text: str) -> list[Plan]:
        folder, serial = self._runtime.folder(name), self._runtime.entry(name).serial
        with explained(folder, text):
            return self._runtime.loader.plan(folder, parse(text), text, serial)

    def _plan_edit(self, name: str, edit: Edit) -> list[Plan]:
        folder = self._runtime.folder(name)
        with explained(folder, edit.text):
            _check_unchanged(folder, edit)
            self._runtime.load_members(name, parse(edit.text), only_missing=True)
        return self._plan(name, edit.text)

    def _review(self, name: str, text: str, plans: list[Plan], force: bool) -> Review:
        found = review(self._runtime, self._runtime.entry(name), plans)
        if found.failures and not force:
            file = self._runtime.folder(name).config_path
            error = BreakingChangeError(locate(found.failures, text), file)
            causes = "\n".join(each.message for each in found.failures)
            raise with_panel_text(error, f"Nothing was changed, because {causes}")
        return found

    def _swap(
        self, edits: Mapping[str, Edit], plans: Mapping[str, list[Plan]]
    ) -> dict[str, Applied]:
        """Build every model, then store every config, and only then let them go live."""
        runtime, swaps, before, code = self._runtime, {}, {}, {}
        folders = {name: runtime.folder(name) for name in edits}
        overruled = {
            name: [w for w in self._overruled.get(name, []) if w in runtime.entry(name).warnings]
            for name in edits
        }
        with ExitStack() as building:
            for name, folder in folders.items():
                entry = runtime.entry(name)
                code[name] = saved_code(folder.path) if entry.code_folder else entry.code
                with explained(folder, edits[name].text):
                    swaps[name] = building.enter_context(
                        runtime.loader.building(entry, plans[name])
                    )
            with ExitStack() as on_failure:
                for name, folder in folders.items():
                    before[name] = _check_unchanged(folder, edits[name])
                    _store(folder, edits[name].text)
                    on_failure.callback(_store, folder, before[name])
                on_failure.pop_all()
        applied = {}
        for name, (text, _) in edits.items():
            entry = runtime.entry(name)
            entry.written, entry.written_text, entry.code = parse(text), text, code[name]
            entry.config_text, entry.override, entry.stamp = text, None, stamp(folders[name])
            warnings = locate(entry.warnings, text)
            entry.warnings += overruled[name]
            applied[name] = Applied(before[name], text, swaps[name].summary, warnings)
        return applied


def _check_unchanged(folder: ModelFolder, edit: Edit) -> str:
    """The file's text."""
    stored = folder.read_config() or ""
    if edit.base is not None and stored not in (edit.base, edit.text):
        cause = f"{folder.config_path} was changed on disk in the meantime"
        error = ConflictError(
            f"{cause}. Take that change in with server.load({folder.name!r}), or pass "
            "overwrite=True to replace it"
        )
        raise with_panel_text(error, f"{cause}. The Config tab shows that change.")
    return stored


def _store(folder: ModelFolder, text: str) -> None:
    """A model with an empty config is a model without the file."""
    if text or folder.config_path.is_symlink():
        folder.write_config(text)
    else:
        with explained(folder, None):
            folder.config_path.unlink(missing_ok=True)
