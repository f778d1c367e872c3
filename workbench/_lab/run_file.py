"""Runs and recordings on disk. docs/reference/api.md describes the format.

A file is a zip archive: `workbench.json` says what it holds, and each other member is one column
of little-endian 8-byte numbers. Nothing in it is ever run as code. The reader skips keys and
members that it does not know, so adding one needs no new version.
"""

import io
import math
import os
import zipfile
import zlib
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from workbench._base.errors import NotFoundError, WorkbenchError
from workbench._base.files import as_path, explained, write_file
from workbench._lab.figures import NOT_CHECKED
from workbench._lab.recording import (
    REASON_CODES,
    REASONS,
    Batches,
    Calls,
    Period,
    Pipeline,
    Recording,
    Requests,
    Responses,
    Spans,
    Streams,
    Turns,
)
from workbench._lab.run import BATCHING_KEYS, LATENCY_KEYS, Run, Runs, ServerSide, Settings
from workbench._lab.steps import StepFigures, Steps
from workbench._lab.traffic import Traffic
from workbench._models.loading.pipeline_steps import PipelineStep
from workbench._server.scheduling import BatchSettings, QueuePolicy
from workbench._triton.tensors import Array

SUFFIX = ".wbrun"
VERSION = 2
MAX_BYTES = 2**30  # of a file's content, unpacked
_MAX_MANIFEST_BYTES = 32 * 2**20
_FORMAT = "inference-workbench runs"
_MANIFEST = "workbench.json"
_STREAM_TIMES = ("first_response_ms", "between_responses_ms")
_INTEGERS, _FLOATS = "<i8", "<f8"
# All that reading a cut, altered or mistyped member can raise.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(LookupError, TypeError, ValueError, AttributeError, OverflowError),
)

Json = dict[str, Any]


def save(result: Recording | Run | Runs, path: str | os.PathLike[str]) -> None:
    writer = _Writer()
    manifest: Json = {"format": _FORMAT, "version": VERSION}
    if isinstance(result, Recording):
        manifest["recording"] = writer.recording(result, "")
    elif isinstance(result, Run):
        manifest["run"] = writer.run(result, "")
    else:
        manifest["runs"] = [writer.run(run, f"{number}/") for number, run in enumerate(result)]
    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    members = {_MANIFEST: orjson.dumps(manifest, option=options), **writer.columns}
    if sum(map(len, members.values())) > MAX_BYTES or len(members[_MANIFEST]) > _MAX_MANIFEST_BYTES:
        raise WorkbenchError(f"a file holds at most {MAX_BYTES >> 20:,} MiB; save fewer runs in it")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    write_file(path, content.getvalue())


def read(path: str | os.PathLike[str]) -> Recording | Run | Runs:
    """Open the file at `path` that `save()` wrote, and return its Recording, Run or Runs."""
    source = as_path(path)
    with explained(f"read {source}"):
        if not source.is_file():
            raise NotFoundError(f"there is no file {source}; give the path of a saved run")
        if source.stat().st_size > MAX_BYTES:
            raise _too_large(source)
        with source.open("rb") as file:
            # The manifest comes first, so even a file that was cut short shows whose it is.
            start = file.read(30 + len(_MANIFEST))
        try:
            with zipfile.ZipFile(source) as archive:
                return _read_archive(archive, source)
        except zipfile.BadZipFile as error:
            if start.endswith(_MANIFEST.encode()):
                raise _damaged(source, error) from None
            raise _foreign(source) from None
        except _DAMAGE as error:
            raise _damaged(source, error) from None


def holds_runs(path: Path) -> bool:
    """Whether the file's manifest is one of runs that `read` takes. No column is read."""
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(_read_manifest(archive, path).keys() & {"run", "runs"})
    except (OSError, WorkbenchError, *_DAMAGE):
        return False


def _read_manifest(archive: zipfile.ZipFile, source: Path) -> Json:
    if _MANIFEST not in archive.namelist():
        raise _foreign(source)
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > MAX_BYTES or archive.getinfo(_MANIFEST).file_size > _MAX_MANIFEST_BYTES:
        raise _too_large(source)
    manifest = orjson.loads(archive.read(_MANIFEST))
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise _foreign(source)
    if manifest["version"] > VERSION:
        raise WorkbenchError(
            f"{source} is in version {manifest['version']} of the format, and this workbench "
            f"reads up to version {VERSION}; update the workbench"
        )
    return manifest


def _read_archive(archive: zipfile.ZipFile, source: Path) -> Recording | Run | Runs:
    manifest = _read_manifest(archive, source)
    reader = _Reader(archive, manifest["version"])
    if "recording" in manifest:
        return reader.recording(manifest["recording"], "")
    if "run" in manifest:
        return reader.run(manifest["run"], "")
    return Runs(reader.run(run, f"{number}/") for number, run in enumerate(manifest["runs"]))


def _foreign(source: Path) -> WorkbenchError:
    return WorkbenchError(
        f"{source} is not a saved run or recording; read() opens the files that save() writes, "
        "not CSV or Perfetto exports"
    )


def _damaged(source: Path, error: Exception) -> WorkbenchError:
    cause = "" if isinstance(error, zipfile.BadZipFile) else f" ({type(error).__name__}: {error})"
    return WorkbenchError(f"{source} is cut short or damaged{cause}; copy or save it again")


def _too_large(source: Path) -> WorkbenchError:
    return WorkbenchError(f"{source} holds more than the limit of {MAX_BYTES >> 20:,} MiB")


class _Writer:
    """Returns the manifest's entry for a run or recording, and collects its columns."""

    def __init__(self) -> None:
        self.columns: dict[str, bytes] = {}

    def _column(self, name: str, values: Any, dtype: str) -> None:
        self.columns[name] = np.asarray(values, dtype).tobytes()

    def run(self, run: Run, folder: str) -> Json:
        settings, traffic, recording = run.settings, run.settings.traffic, run.recording
        self._column(f"{folder}send_times", run.send_times, _FLOATS)
        self._column(f"{folder}finish_times", run.finish_times, _FLOATS)
        pattern = vars(traffic)
        if traffic._replayed:
            self._column(f"{folder}arrivals", traffic.arrivals, _FLOATS)
            pattern = pattern | {"arrivals": "replay"}
        plain = ("name", "seconds", "requests", "errors", "latency_ms", "kept_up", "notices")
        return {
            **{key: getattr(run, key) for key in plain},
            **{key: getattr(run, key) for key in ("responses", *_STREAM_TIMES)},
            "marks": run.marks,
            "steps": list(run.steps.values()),
            "settings": vars(settings) | {"traffic": pattern},
            "server": run._server and vars(run._server),
            "recording": None if recording is None else self.recording(recording, folder),
        }

    def recording(self, recording: Recording, folder: str) -> Json:
        self._table(f"{folder}requests", recording._requests)
        self._table(f"{folder}batches", recording._batches)
        self._column(f"{folder}batches/period", recording._formed_in, _INTEGERS)
        for name, table in (recording._streams._asdict() if recording._streams else {}).items():
            self._table(f"{folder}{name}", table)
        return {
            "streams": bool(recording._streams),
            "model": recording.model,
            "simulated": recording.simulated,
            "backend": recording._backend,
            "encoding": recording._encoding,
            "reasons": REASONS,
            "instances": recording._instances,
            "shapes": recording._shapes,
            "periods": [asdict(period) for period in recording._periods],
            "pipeline": recording._pipeline and self._pipeline(recording._pipeline, folder),
        }

    def _pipeline(self, pipeline: Pipeline, folder: str) -> Json:
        self._table(f"{folder}calls", pipeline.calls)
        members = enumerate(pipeline.members.values())
        return {
            "steps": pipeline.steps,
            "members": [self.recording(each, f"{folder}members/{n}/") for n, each in members],
        }

    def _table(self, folder: str, columns: NamedTuple) -> None:
        for name, values in columns._asdict().items():
            self._column(f"{folder}/{name}", values, _INTEGERS)


class _Reader:
    """Checks as it reads, so that a bad file fails here and not later in a chart."""

    def __init__(self, archive: zipfile.ZipFile, version: int) -> None:
        self._archive, self._version = archive, version

    def _column(self, name: str, dtype: str) -> Array:
        return np.frombuffer(self._archive.read(name), dtype).astype(dtype[1:])

    def run(self, data: Json, folder: str) -> Run:
        sent, finished = (self._column(f"{folder}{n}_times", _FLOATS) for n in ("send", "finish"))
        _require(len(sent) == len(finished), "its times differ in length")
        recording, responses = data["recording"], data.get("responses")
        marks = [NOT_CHECKED] if self._version == 1 else data["marks"]
        _require(isinstance(marks, list), "its marks are no list")
        return Run(
            self._settings(data["settings"], folder),
            float(data["seconds"]),
            int(data["requests"]),
            int(data["errors"]),
            _spread(data["latency_ms"]),
            sent,
            finished,
            bool(data["kept_up"]),
            tuple(map(str, data["notices"])),
            _server_side(data["server"]) if data["server"] else None,
            str(data["name"]),
            self.recording(recording, folder) if recording else None,
            tuple(map(str, marks)),
            Steps(map(_step_figures, data.get("steps", ()))),
            None if responses is None else int(responses),
            *(None if responses is None else _spread(data[key]) for key in _STREAM_TIMES),
        )

    def _settings(self, data: Json, folder: str) -> Settings:
        traffic, batching = data["traffic"], data["batching"]
        if traffic["arrivals"] == "replay":
            traffic["arrivals"] = self._column(f"{folder}arrivals", _FLOATS).tolist()
        try:
            checked = Traffic._of(**_known(Traffic, traffic))
        except WorkbenchError as error:
            raise ValueError(error) from None
        delay = batching.get("max_queue_delay_microseconds")
        _require(isinstance(delay, int | None), "its delay is no whole number")
        return Settings(
            str(data["model"]),
            checked,
            str(data["protocol"]),
            bool(data["binary"]),
            float(data["batch_size"]),
            data["version"],
            {key: batching[key] for key in BATCHING_KEYS} if batching else {},
        )

    def recording(self, data: Json, folder: str) -> Recording:
        requests = Requests(*self._table(f"{folder}requests", Requests._fields))
        batches = Batches(*self._table(f"{folder}batches", Batches._fields))
        for name, indices, choices in (
            ("batch", requests.batch, batches.rows),
            ("shape", requests.shape, data["shapes"]),
            ("instance", batches.instance, data["instances"]),
            ("reason", batches.reason, data["reasons"]),
        ):
            _require_within(name, indices, len(choices))
        formed_in = None
        if f"{folder}batches/period" in self._archive.NameToInfo:
            formed_in, _ = self._table(f"{folder}batches", ("period", "rows"))
            _require_within("period", formed_in, len(data["periods"]))
        pipeline = data.get("pipeline")
        _require(len(np.unique(requests.batch)) == len(batches.rows), "a batch is empty")
        _require(data["periods"] or not len(batches.rows), "it has no batching settings")
        codes = np.array([REASON_CODES[reason] for reason in data["reasons"]], np.int64)
        return Recording(
            str(data["model"]),
            requests,
            batches._replace(reason=codes[batches.reason]),
            [_period(period) for period in data["periods"]],
            [str(name) for name in data["instances"]],
            shapes=[
                tuple((str(name), None if dims is None else _whole(dims)) for name, dims in shape)
                for shape in data["shapes"]
            ],
            backend=str(data["backend"]),
            encoding=str(data["encoding"]),
            simulated=bool(data["simulated"]),
            pipeline=self._pipeline(pipeline, folder, len(batches.rows)) if pipeline else None,
            formed_in=formed_in,
            streams=self._streams(folder, len(requests.batch)) if data.get("streams") else None,
        )

    def _streams(self, folder: str, rows: int) -> Streams:
        turns = Turns(*self._table(f"{folder}turns", Turns._fields))
        spans = Spans(*self._table(f"{folder}spans", Spans._fields))
        responses = Responses(*self._table(f"{folder}responses", Responses._fields))
        every = np.array_equal(np.unique(turns.request), np.arange(len(spans.ended)))
        _require(every and len(turns.request) == rows, "its streams do not fit its requests")
        _require_within("stream", responses.request, len(spans.ended))
        return Streams(turns, spans, responses)

    def _pipeline(self, data: Json, folder: str, batches: int) -> Pipeline:
        members = {
            str(each["model"]): self.recording(each, f"{folder}members/{number}/")
            for number, each in enumerate(data["members"])
        }
        calls = Calls(*self._table(f"{folder}calls", Calls._fields))
        steps = [_pipeline_step(each) for each in data["steps"]]
        _require_within("step", calls.step, len(steps))
        batches_of = {"": batches}
        for number, step in enumerate(steps):
            own, member = calls.step == number, members[step.model]
            _require(batches_of.keys() >= {*step.after}, "its steps are out of order")
            _require_within("batch", calls.batch[own], batches_of[step.caller])
            _require_within("request", calls.request[own], len(member._requests.batch))
            batches_of[step.name] = len(member._batches.rows)
        return Pipeline(steps, members, calls)

    def _table(self, folder: str, names: tuple[str, ...]) -> list[Array]:
        columns = [self._column(f"{folder}/{name}", _INTEGERS) for name in names]
        _require(len(set(map(len, columns))) == 1, f"the columns of {folder} differ in length")
        return columns


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _require_within(name: str, indices: Array, count: int) -> None:
    _require(((indices >= 0) & (indices < count)).all(), f"a {name} is unknown")


def _known(kind: Any, data: Json) -> Json:
    """Return the entries of `data` that are fields of the dataclass `kind`."""
    return {field.name: data[field.name] for field in fields(kind) if field.name in data}


def _spread(data: Json) -> dict[str, float]:
    return {key: math.nan if data[key] is None else float(data[key]) for key in LATENCY_KEYS}


def _whole(numbers: list[Any]) -> tuple[int, ...]:
    return tuple(map(int, numbers))


def _server_side(data: Json) -> ServerSide:
    sizes = {int(size): int(count) for size, count in data.pop("batch_sizes").items()}
    figures = {key: float(value) for key, value in _known(ServerSide, data).items()}
    return ServerSide(batch_sizes=sizes, **figures)


def _pipeline_step(data: Json) -> PipelineStep:
    after, caller = tuple(map(str, data["after"])), str(data["caller"])
    return PipelineStep(str(data["name"]), str(data["model"]), data["version"], after, caller)


def _step_figures(data: Json) -> StepFigures:
    return StepFigures(
        str(data["name"]),
        str(data["model"]),
        queue_ms=float(data["queue_ms"]),
        compute_ms=float(data["compute_ms"]),
        mean_batch_size=float(data["mean_batch_size"]),
        busy=float(data["busy"]),
        calls=float(data["calls"]),
        after=tuple(map(str, data["after"])),
        caller=str(data["caller"]),
    )


def _policy(data: Json) -> QueuePolicy:
    return QueuePolicy(**_known(QueuePolicy, data))


def _period(data: Json) -> Period:
    settings = data["settings"]
    levels = settings["level_policies"]
    settings |= {
        "max_batch_size": int(settings["max_batch_size"]),
        "delay_ns": int(settings["delay_ns"]),
        "preferred": _whole(settings["preferred"]),
        "queue_policy": _policy(settings["queue_policy"]),
        "level_policies": {int(level): _policy(levels[level]) for level in levels},
    }
    return Period(
        BatchSettings(**_known(BatchSettings, settings)),
        int(data["instances"]),
        int(data["since"]),
        str(data["summary"]),
        bool(data["reloaded"]),
        bool(data.get("batched", True)),
        int(data.get("slots", 0)),
    )
