"""Runs a model.py as `Runner` does, and writes down what it uses, so that an export can take it."""

import inspect
import json
import os
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from workbench._models.backends.python.pb_utils import link
from workbench._models.backends.python.stub import Runner

OBSERVING_RUNNER = f"{__name__}:ObservingRunner"
RECORDS = "records"  # the argument of `initialize` that names the folder to write in


@dataclass
class Usage:
    """What one model's processes have used. A file that only native code opens is not seen."""

    files: set[Path] = field(default_factory=set)  # read, and not written by the model itself
    modules: dict[str, Path] = field(default_factory=dict)
    models: set[str] = field(default_factory=set)  # those that it called
    uses_working_directory: bool = False

    @classmethod
    def read(cls, records: Path, model: str) -> "Usage":
        usage, written, relative = cls(), set(), set()
        file = records / model
        for line in file.read_text().splitlines() if file.exists() else []:
            match json.loads(line):
                case ["module", name, path]:
                    usage.modules[name] = Path(path)
                case ["model", name]:
                    usage.models.add(name)
                case ["write", path, _]:
                    written |= {Path(path)} - usage.files
                case ["read", path, is_relative] if Path(path) not in written:
                    usage.files.add(Path(path))
                    relative |= {Path(path)} if is_relative else set()
        usage.files = set(filter(os.path.isfile, usage.files))
        usage.uses_working_directory = bool(relative & usage.files)
        return usage


class ObservingRunner(Runner):
    def __init__(self, name: str, folder: str, file: str) -> None:
        super().__init__(name, folder, file)
        self._seen: dict[tuple[object, ...], None] = {}
        self._record: TextIO | None = None
        self._ours = {_top(name) for name in sys.modules}  # packages that the workbench imported
        self._start_folder = Path.cwd()
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)
        start = link.current.start

        def noting_calls(on_reply: Any, service: str, *arguments: Any) -> None:
            if service == "infer":
                self._note("model", arguments[0])
            start(on_reply, service, *arguments)

        link.current.start = noting_calls  # type: ignore[method-assign]

    def initialize(self, args: dict[str, str]) -> None:
        record = Path(args.pop(RECORDS), self._name).open("a", buffering=1)  # noqa: SIM115
        self._record, earlier, self._seen = record, self._seen, {}
        for event in earlier:
            self._note(*event)
        try:
            super().initialize(args)
        finally:
            self._note_modules()

    def finalize(self) -> None:
        try:
            super().finalize()
        finally:
            self._note_modules()

    def find_spec(self, name: str, *_: object) -> None:
        """Called, as a finder, for every module that is about to be imported."""
        if "." not in name and _workbench_imports():
            self._ours.add(name)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "pickle.find_class":
            self._ours.discard(_top(arguments[0]))
        elif event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            path, flags = os.fsdecode(arguments[0]), arguments[2]
            is_relative = not Path(path).is_absolute() and Path.cwd() == self._start_folder
            kind = "write" if flags & (os.O_WRONLY | os.O_CREAT) else "read"
            self._note(kind, os.path.abspath(path), is_relative)  # noqa: PTH100 - links stay

    def _note_modules(self) -> None:
        for name, module in sys.modules.copy().items():
            file = inspect.getattr_static(module, "__file__", None)  # a lazy module stays unloaded
            if _top(name) not in self._ours and isinstance(file, str):
                self._note("module", name, os.path.abspath(file))  # noqa: PTH100

    def _note(self, *event: object) -> None:
        if event not in self._seen:
            self._seen[event] = None
            if self._record:
                self._record.write(json.dumps(event) + "\n")


def _top(module: str) -> str:
    return module.partition(".")[0]


def _workbench_imports() -> bool:
    """Whether one of our modules is being imported, as `workbench.mnist` is for one function."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    importing = (each for each in frames if each.f_code.co_name == "<module>")
    return any(_top(str(each.f_globals.get("__name__"))) == "workbench" for each in importing)
