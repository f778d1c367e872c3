"""What the config editor asks of the doctor: findings and fixes for a draft, and autocompletion."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from workbench._base.errors import ConflictError, WorkbenchError
from workbench._models.backends.registry import Backends
from workbench._models.doctor.examination import MODEL_FILE_FIELDS, Examination, Examine
from workbench._models.doctor.problems import EditConfig, Problem, Remedy
from workbench._models.doctor.report import certain_remedies, most_fixes
from workbench._models.doctor.trial import Depth
from workbench._models.loading import planning
from workbench._models.loading.options import RuntimeOptions
from workbench._models.repository import ModelFolder
from workbench._triton.config import ConfigError, ModelConfig, parse, to_text, validate
from workbench._triton.config.batching import shown_batching
from workbench._triton.config.findings import raise_errors
from workbench._triton.config.proto import is_map, is_repeated
from workbench._triton.config.syntax import Lines, Value, outline

_MAX_FIXES = 100  # for one click
_SIGNATURE_FIELDS = ("input", "output", "max_batch_size")


@dataclass(frozen=True)
class DraftDoctor:
    """Checks a config that is being edited. Its edits change the draft, not the file."""

    examine: Examine
    folder: ModelFolder

    def check(self, text: str) -> dict[str, Any]:
        exam = self._examine(text)
        is_readable = exam.written is not None and exam.repaired == text
        is_complete = exam.written is not None and exam.newest is not None and not exam.errors
        return {
            "findings": [self._shown(problem) for problem in exam.problems],
            "completed": completed_lines(exam.written, exam.newest) if is_complete else None,
            "batching": shown_batching(exam.written, exam.newest) if is_readable else None,
        }

    def fix(self, text: str, message: str, line: int | None, title: str) -> str:
        """Return the draft after a fix that `check` offered. File moves are made at once."""
        # The draft may have been edited since, so find the same problem again.
        problems = [each for each in self._examine(text).problems if each.message == message]
        problems.sort(key=lambda each: abs((each.line or 0) - (line or 0)))
        remedy = next((r for each in problems for r in each.fixes if r.title == title), None)
        if remedy is None:
            raise ConflictError("That fix no longer applies: the text or the files have changed.")
        if edit := _edit_of(remedy):
            return edit.after()
        remedy._apply()
        return text

    def fix_all(self, text: str) -> str:
        """The draft after every certain edit. No file is moved."""
        seen = {text}
        while len(seen) <= min(_MAX_FIXES, most_fixes(text)):
            remedies = certain_remedies(self._examine(text).problems, seen)
            if not (edit := next(filter(None, map(_edit_of, remedies)), None)):
                break
            seen.add(text := edit.after())
        return text

    def _examine(self, text: str) -> Examination:
        return self.examine(self.folder, Depth.PLAN, text)

    def _shown(self, problem: Problem) -> dict[str, Any]:
        """`line` is a line of the draft, and `place` names any other file."""
        is_here = problem.file == self.folder.config_path
        place = problem.file.relative_to(self.folder.path.parent).as_posix()
        return {
            "severity": problem.severity,
            "message": problem.message,
            "line": problem.line if is_here else None,
            "column": problem.column,
            "place": "" if is_here else place + (f":{problem.line}" if problem.line else ""),
            "fixes": [
                {"title": fix.title, "certain": fix.certain, "moves": _edit_of(fix) is None}
                for fix in problem.fixes
                if fix._operations
            ],
        }


def _edit_of(remedy: Remedy) -> EditConfig | None:
    return next(
        (operation for operation in remedy._operations if isinstance(operation, EditConfig)), None
    )


def completed_lines(written: ModelConfig, served: ModelConfig) -> list[tuple[str, str]]:
    """Each line of the served config, with where it came from.

    The origin is "model", "default", "changed", or "" for a line that is as its author wrote it.
    """
    before, text = to_text(written), to_text(served)
    known = {path: value for path, value, _ in _parts(before, outline(before), "")}
    origins: dict[int, str] = {}
    lines = Lines(text)
    for path, value, offsets in _parts(text, outline(text), ""):
        if path not in known:
            origin = "model" if path.split("/")[1] in _SIGNATURE_FIELDS else "default"
        else:
            origin = "" if known[path] == value else "changed"
        origins |= {lines.position(offset)[0]: origin for offset in offsets}
    return [(line, origins.get(n, "")) for n, line in enumerate(text.split("\n")[:-1], 1)]


def _parts(text: str, block: Value, prefix: str) -> Iterator[tuple[str, str, tuple[int, int]]]:
    """Each field and block: its path, any value, and its first and last offset."""
    counts: dict[str, int] = {}
    for field in block.fields or ():
        count = counts[field.name] = counts.get(field.name, -1) + 1
        path = f"{prefix}/{field.name}/{count}"
        blocks = [value for value in field.values if value.fields is not None]
        yield path, "" if blocks else text[field.start : field.end], (field.start, field.end - 1)
        for index, value in enumerate(blocks):
            yield f"{path}/{index}", "", (value.start, value.end - 1)
            yield from _parts(text, value, f"{path}/{index}")


def vocabulary(
    folder: ModelFolder,
    text: str,
    backends: Backends,
    options: RuntimeOptions,
    others: Mapping[str, ModelConfig | None],
) -> dict[str, Any]:
    """The words that the editor can complete. `others` has each other model's served config."""
    stored = [backend for backend in backends if backend.filename]
    return {
        "blocks": _blocks(),
        "tensors": _model_tensors(folder, text, backends, options),
        "models": {name: _tensor_names(config) for name, config in others.items() if config},
        "name": folder.name,
        "backends": [backend.name for backend in stored],
        "platforms": [*backends.platforms(), "ensemble"],
    }


@functools.cache
def _blocks() -> dict[str, dict[str, Any]]:
    """The fields of each kind of block. "" is the config itself."""
    blocks: dict[str, dict[str, Any]] = {}
    queue = [("", ModelConfig.DESCRIPTOR)]
    for key, block in queue:
        if key not in blocks:
            blocks[key] = {field.name: _described(field) for field in block.fields}
            inner = [field.message_type for field in block.fields if field.message_type]
            queue += [(each.full_name, each) for each in inner]
    return blocks


def _described(field: Any) -> dict[str, Any]:
    is_list = is_repeated(field) and not is_map(field)
    if field.message_type is not None:
        return {"kind": "block", "list": is_list, "block": field.message_type.full_name}
    if field.enum_type is not None:
        values = [name for name in field.enum_type.values_by_name if name != "TYPE_INVALID"]
        return {"kind": "choice", "list": is_list, "values": values}
    if field.cpp_type == field.CPPTYPE_BOOL:
        return {"kind": "choice", "list": is_list, "values": ["true", "false"]}
    return {"kind": "text" if field.cpp_type == field.CPPTYPE_STRING else "number", "list": is_list}


def _model_tensors(
    folder: ModelFolder, text: str, backends: Backends, options: RuntimeOptions
) -> dict[str, list[str]]:
    """The model file's tensor names, found by completing a config that lists no tensors."""
    written = ModelConfig()
    with contextlib.suppress(ConfigError):
        written = parse(text)
    bare = ModelConfig(**{key: getattr(written, key) for key in MODEL_FILE_FIELDS})
    bare.parameters.MergeFrom(written.parameters)
    for config in (bare, ModelConfig()):
        with contextlib.suppress(WorkbenchError):
            raise_errors(validate(config, None))
            version = planning.versions_to_serve(folder, written)[0][-1]
            source, backend = planning.choose_source(folder, version, config, backends)
            return _tensor_names(planning.plan_version(source, backend, options).source.config)
    return _tensor_names(ModelConfig())


def _tensor_names(config: ModelConfig) -> dict[str, list[str]]:
    return {side: [each.name for each in getattr(config, side)] for side in ("input", "output")}
