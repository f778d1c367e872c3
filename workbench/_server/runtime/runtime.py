"""All of one server's models: routing requests to them and controlling which are loaded."""

import contextlib
import logging
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

from workbench._base import progress
from workbench._base.errors import (
    LoadError,
    NotFoundError,
    UnavailableError,
    WorkbenchError,
)
from workbench._models.adding.padding_checks import padder_in, served_digest
from workbench._models.backends.python.backend import saved_code
from workbench._models.backends.registry import Backends
from workbench._models.loading.options import RuntimeOptions
from workbench._models.repository import ModelFolder, select_versions
from workbench._models.repository.catalog import Catalog, stamp
from workbench._server.runtime.entry import ModelEntry, State
from workbench._server.runtime.loader import Loader, explained
from workbench._server.runtime.model_version import ServedVersion
from workbench._server.runtime.repository_watcher import RepositoryWatcher
from workbench._triton.config import ModelConfig, parse, to_text
from workbench._triton.messages import InferRequest

_log = logging.getLogger("workbench")


class _MissingMemberError(LoadError):
    """An ensemble did not load because one of its members did not."""


class Runtime:
    def __init__(self, repositories: Sequence[Path], options: RuntimeOptions) -> None:
        self.options = options
        self.catalog = Catalog(repositories)
        self.backends = Backends(self)
        self.backends.python.usage_records = options.usage_records
        self.loader = Loader(self.backends, options, self.route)
        self._entries: dict[str, ModelEntry] = {}
        self._serials = count(1)
        self._padded: dict[str, int] = {}  # the version of each model that a step pads for
        self.started = threading.Event()  # set once the models wanted at start have been tried
        self._watcher = RepositoryWatcher(self)

    def entry(self, name: str) -> ModelEntry:
        return self._entries.get(name) or self._entries.setdefault(name, ModelEntry(name))

    def tried(self) -> list[ModelEntry]:
        """The models that serve or have failed to load."""
        return [entry for _, entry in sorted(self._entries.items()) if entry.served or entry.error]

    @property
    def loading(self) -> bool:
        return any(entry.loading for entry in list(self._entries.values()))

    def serving(self) -> list[ModelEntry]:
        return [entry for _, entry in sorted(self._entries.items()) if entry.served]

    def entries(self) -> list[ModelEntry]:
        """The models that are stored or still serving, by name."""
        serving = [entry.name for entry in self.serving()]
        return [self.entry(name) for name in sorted({*self.catalog.names(), *serving})]

    def notes(self, name: str) -> list[str]:
        """How far a build of the model has come, and how its instances were loaded."""
        folders = [repository.root / name for repository in self.catalog.repositories]
        steps = [str(step) for folder in folders for step in progress.under_way(folder)]
        return [
            *steps,
            *(note for each in self.entry(name).served.values() for note in each.notes()),
        ]

    def folder(self, name: str) -> ModelFolder:
        known = self._entries.get(name)
        if folder := (known and known.uploaded) or self.catalog.find(name):
            return folder
        names = ", ".join(self.catalog.names()) or "none"
        raise NotFoundError(f"there is no model '{name}' in the repository; it holds {names}")

    def route(self, name: str, version: int | None) -> ServedVersion:
        """The version that serves this request; None asks for the newest."""
        entry = self._entries.get(name)
        if entry and (served := entry.served):
            chosen = served.get(max(served) if version is None else version)
            if chosen and not chosen.why_unavailable():
                return chosen
        elif self.loader.stopped:
            raise UnavailableError("Server is stopping, and takes no new requests")
        if entry:
            raise entry.why_not_routed(version)
        serving = [entry.name for entry in self.serving()]
        raise NotFoundError(
            f"Request for unknown model: '{name}' is not found; "
            f"the models being served are {', '.join(serving) or 'none'}"
        )

    def submit(self, request: InferRequest) -> None:
        """Raises if the request is refused; otherwise its `respond` will be called."""
        while not self.route(request.model, request.version).submit(request):
            pass

    @property
    def ready(self) -> bool:
        if self.loader.stopped or not self.started.is_set():
            return False
        entries = list(self._entries.values()) if self.options.strict_readiness else []
        wanted = [each for each in entries if each.served or each.error or each.loading]
        return not any(not each.served or each.broken for each in wanted)

    def start(self) -> None:
        """Load the first models in the background, and go on polling if that is the mode."""
        self._watcher.start()

    def load(
        self,
        name: str,
        override: ModelConfig | None = None,
        files: Mapping[str, bytes] | None = None,
        as_member: bool = False,
        rebuild: bool = True,
    ) -> str:
        """Serve the model as it is stored now. Returns a summary of what changed.

        Python code may read files and variables that we cannot watch. So a Python model or a
        function is built anew even if its files are unchanged, unless there is an `override` or
        `rebuild` is off.
        """
        uploaded = self.catalog.store_upload(name, files) if files else None
        folder = uploaded or self.folder(name)
        entry = self.entry(name)
        with _loading(entry, self.options):
            serial = next(self._serials) if rebuild and override is None else entry.serial
            summary = self._load(entry, folder, override, serial)
            entry.uploaded = uploaded or entry.uploaded
            entry.asked_for |= not as_member
            return summary

    def _load(
        self, entry: ModelEntry, folder: ModelFolder, override: ModelConfig | None, serial: int
    ) -> str:
        with explained(folder, None):
            if self.options.reload_on_save:
                entry.code_folder, entry.code = folder.path, saved_code(folder.path)
            previous, entry.stamp = entry.stamp, stamp(folder)
            if override is None and entry.stamp == previous:
                override = entry.override
            text = entry.config_text = folder.read_config() or ""
        with explained(folder, text if override is None else None):
            written = parse(text) if override is None else override
            as_text = text if override is None else to_text(override)
            summary = self._serve(entry, folder, written, as_text, serial)
        entry.override = override
        return summary

    def _serve(
        self,
        entry: ModelEntry,
        folder: ModelFolder,
        written: ModelConfig,
        text: str,
        serial: int,
        retry: bool = False,
    ) -> str:
        versions = select_versions(written, folder.versions())
        new = [version for version in versions if version not in entry.served]
        entry.mark(new, State.LOADING)
        try:
            self.load_members(entry.name, written, only_missing=retry, retry=retry)
            summary = self.loader.swap(entry, self.loader.plan(folder, written, text, serial))
        except BaseException as error:
            entry.mark(new, State.UNAVAILABLE, self.options.as_given(str(error)))
            raise
        entry.written, entry.written_text, entry.serial = written, text, serial
        self._read_padded(entry.name, written)
        return summary

    def _read_padded(self, name: str, written: ModelConfig) -> None:
        """Take a padded model's digest now, as it cannot be had once its files are touched."""
        if padder := padder_in(written):
            name = padder.model
            self._padded[name] = padder.version
        if name in self._padded:
            with contextlib.suppress(WorkbenchError):  # until it is loaded too
                served_digest(self.route(name, self._padded[name]).plan)

    def reload_code(self, entry: ModelEntry) -> None:
        """Load saved Python files. A model that serves keeps the config that it has.

        Nobody asked for this load, so `config_text` stays as it was, and `apply` still sees a
        config.pbtxt that was changed on disk as a conflict.
        """
        was_serving = bool(entry.served)
        with _loading(entry, self.options):
            folder = self.folder(entry.name)
            with explained(folder, None):
                text = folder.read_config() or ""
            with explained(folder, text):
                written = entry.written if was_serving and entry.written else parse(text)
                if was_serving and text != entry.config_text:
                    advice = "config.pbtxt changed too; reload the model to take that in"
                    self.backends.python.log(entry.name).write("", logging.WARNING, advice)
                as_text = entry.written_text if was_serving else text
                self._serve(entry, folder, written, as_text, entry.serial)
        self.retry_ensembles([entry.name])

    def retry_ensembles(self, members: Collection[str]) -> None:
        """Try again each ensemble that failed to load and has one of these as a step.

        Call it with no model's lock held, as an ensemble's lock is taken before its members'.
        """
        for entry in self.tried():
            if entry.error and not entry.served and self._retry_ensemble(entry, members):
                self.retry_ensembles([entry.name])

    def _retry_ensemble(self, entry: ModelEntry, members: Collection[str]) -> bool:
        """Whether it serves now, or fails for another reason than before."""
        text, error = entry.config_text or "", entry.error
        with contextlib.suppress(WorkbenchError):
            written = parse(text)
            if not set(members) & set(_members(written)):
                return False
            with entry.lock:
                if entry.served or not entry.error:  # it was loaded or unloaded meanwhile
                    return False
                folder = self.folder(entry.name)
                with _loading(entry, self.options), explained(folder, text):
                    self._serve(entry, folder, written, text, entry.serial, retry=True)
        return entry.error != error

    def load_members(
        self, name: str, config: ModelConfig, only_missing: bool = False, retry: bool = False
    ) -> None:
        """On a `retry`, a member that has failed is not loaded again, and gives the same error."""
        self._refuse_cycles((name,), config)
        for member in _members(config):
            if only_missing and member in self._entries and self._entries[member].served:
                continue
            try:
                if retry and member in self._entries and self._entries[member].error:
                    raise LoadError(self._entries[member].error)
                self.load(member, as_member=True, rebuild=False)
            except WorkbenchError as error:
                if not (member in self._entries and self._entries[member].served):
                    message = f"ensemble '{name}' depends on '{member}': {error}"
                    raise _MissingMemberError(message) from None

    def _refuse_cycles(self, path: tuple[str, ...], config: ModelConfig) -> None:
        """Check this before any member loads, since in a cycle each load waits for the next."""
        for member in _members(config):
            if member in path:
                circle = " -> ".join((*path, member))
                raise LoadError(f"ensembles depend on each other in a circle: {circle}")
            try:
                stored = parse(self.folder(member).read_config() or "")
            except WorkbenchError:
                continue  # loading the member will say what is wrong
            self._refuse_cycles((*path, member), stored)

    def unload(self, name: str, with_members: bool = False) -> None:
        if (entry := self._entries.get(name)) is None:
            return
        with entry.lock:
            members = {each for v in entry.served.values() for each in _members(v.config)}
            self.loader.unload(entry)
            entry.asked_for = False
        if with_members:
            for member in members - self._members_in_use():
                if not self.entry(member).asked_for:
                    self.unload(member, with_members=True)

    def wait_until_drained(self, name: str | None = None) -> None:
        self.loader.wait_until_drained(None if name is None else self.entry(name))

    def stop(self) -> None:
        self.loader.stop()
        self._watcher.stop()
        # Ensembles go first, since the requests that they hold still need their members.
        while serving := {entry.name for entry in self.serving()}:
            for name in serving - self._members_in_use() or serving:
                self.unload(name)
            self.wait_until_drained()
        self.wait_until_drained()
        self.catalog.close()

    def _members_in_use(self) -> set[str]:
        return {
            member
            for entry in self.serving()
            for version in entry.served.values()
            for member in _members(version.config)
        }


@contextlib.contextmanager
def _loading(entry: ModelEntry, options: RuntimeOptions) -> Iterator[None]:
    with entry.lock:
        entry.loading = True
        try:
            yield
        except WorkbenchError as error:
            entry.error = options.as_given(str(error))
            entry.traceback = getattr(error, "traceback", "")
            entry.lacks_member = isinstance(error, _MissingMemberError)
            _log.error("failed to load '%s': %s", entry.name, error)
            raise
        finally:
            entry.loading = False


def _members(config: ModelConfig) -> list[str]:
    return list(dict.fromkeys(step.model_name for step in config.ensemble_scheduling.step))
