"""What the config editor asks of the doctor: findings and fixes for a draft, and autocompletion."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from workbench._base.errors import ConflictError, WorkbenchError
from workbench._models.backends.registry import Backends
from workbench._models.doctor.examination import Examination, Examines
from workbench._models.doctor.problems import Edit, Problem, Remedy
from workbench._models.doctor.report import certain_remedies, most_fixes
from workbench._models.doctor.trial import Depth
from workbench._models.loading import planning
from workbench._models.loading.options import RuntimeOptions
from workbench._models.repository import ModelFolder
from workbench._triton.config import ConfigError, ModelConfig, parse, to_text, validate
from workbench._triton.config.findings import raise_errors
from workbench._triton.config.proto import is_map, is_repeated
from workbench._triton.config.syntax import Lines, Value, outline

_MAX_FIXES = 100  # for one click
_FROM_THE_MODEL = ("input", "output", "max_batch_size")
_CHOOSE_THE_GRAPH = ("backend", "platform", "default_model_filename")


@dataclass(frozen=True)
class DraftDoctor:
    examiner: Examines
    folder: ModelFolder

    def check(self, text: str) -> dict[str, Any]:
        case = self._examine(text)
        is_complete = case.written is not None and case.newest is not None and not case.errors
        return {
            "findings": [self._shown(problem) for problem in case.problems],
            "completed": completed_lines(case.written, case.newest) if is_complete else None,
        }

    def fix(self, text: str, message: str, line: int | None, title: str) -> str:
        """The draft after a fix that `check` offered. One for other files is made at once."""
        # The draft may have been edited since, so the finding is known by its words.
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
        return self.examiner.examine(self.folder, Depth.PLAN, text)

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
                if fix._steps
            ],
        }


def _edit_of(remedy: Remedy) -> Edit | None:
    return next((step for step in remedy._steps if isinstance(step, Edit)), None)


def completed_lines(written: ModelConfig, served: ModelConfig) -> list[tuple[str, str]]:
    """Each line with its origin: "model", "default", "changed", or "" where it is as written."""
    before, text = to_text(written), to_text(served)
    known = {path: value for path, value, _ in _parts(before, outline(before), "")}
    origins: dict[int, str] = {}
    lines = Lines(text)
    for path, value, offsets in _parts(text, outline(text), ""):
        if path not in known:
            origin = "model" if path.split("/")[1] in _FROM_THE_MODEL else "default"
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
    """`others` has the served config of each other model."""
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
    """What the model file has: the config that lists no tensors is completed with all of them."""
    written = ModelConfig()
    with contextlib.suppress(ConfigError):
        written = parse(text)
    bare = ModelConfig(**{key: getattr(written, key) for key in _CHOOSE_THE_GRAPH})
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
