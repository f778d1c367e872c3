"""Warnings about a model that loads, but would surprise its author here or on Triton."""

import math
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from workbench._base.files import encoding_of
from workbench._models.backends.base import Backend
from workbench._models.doctor.problems import Problem, Remedy, SaveAsUtf8
from workbench._models.loading.devices import use_present_devices
from workbench._models.loading.planning import Plan
from workbench._triton.config import Finding, ModelConfig
from workbench._triton.config.completion import can_batch, signature_of
from workbench._triton.config.findings import Fix, Splice, setting, warning
from workbench._triton.config.proto import copy_of
from workbench._triton.config.syntax import COMMENT, STRING, position

# Strings and comments are passed over, and so is the rest of a line whose quote is never closed.
_UNUSUAL_SPACE = re.compile(rf"""{STRING}|{COMMENT}|["'][^\r\n]*|([^\S \t\r\n\f\v]+)""")
_MERGING_FIELDS = {"preferred_batch_size", "max_queue_delay_microseconds"}
_MAX_AXES = 64  # NumPy's limit
_MARK_BYTES = 4


def unusual_spaces(text: str) -> Iterator[Finding]:
    runs = [match for match in _UNUSUAL_SPACE.finditer(text) if match[1]]
    if not runs:
        return
    first = runs[0][1][0]
    kind = "no-break spaces" if first == "\xa0" else f"unusual spaces (U+{ord(first):04X})"
    message = (
        f"the file has {sum(len(run[1]) for run in runs)} {kind}, as text copied from a web page "
        "does; the workbench reads them as spaces, but Triton would refuse the file"
    )
    fix = Fix("make them plain spaces", [Splice(*run.span(), " " * len(run[1])) for run in runs])
    yield Finding("warning", message, "", *position(text, runs[0].start()), [fix])


def retired_backend(written: ModelConfig, backend: Backend | None) -> Iterator[Finding]:
    names = (written.backend, written.platform, backend.name if backend else "")
    if any(name.startswith("tensorflow") for name in names):
        yield warning(
            "Triton has had no TensorFlow backend since release 25.03; deploy on 25.02 or earlier, "
            "or export the model as ONNX",
            "platform" if written.platform else "backend",
        )


def missing_scheduler(
    written: ModelConfig, backend: Backend | None, served: ModelConfig | None
) -> Iterator[Finding]:
    size = written.max_batch_size
    if size < 2 or written.WhichOneof("scheduling_choice") or written.platform == "ensemble":
        return
    alone = f"runs each request alone; the {size} only limits the rows in one request"
    if served is not None:
        adds = served.WhichOneof("scheduling_choice") is not None
    else:
        adds = bool(backend and backend.graph and backend.adds_batching(written))
    if adds:
        outcome = (
            "switches batching on by itself, with no delay; for a baseline without batching, "
            "write max_batch_size: 1"
        )
    elif served is not None or (backend and backend.graph):
        outcome = alone
    else:
        outcome = f"{alone}, unless the model or its backend adds a scheduler"
    yield warning(
        f"max_batch_size is {size} but there is no dynamic_batching block, so Triton {outcome}",
        "max_batch_size",
        setting("add dynamic_batching { }", "dynamic_batching", {}, certain=False),
    )


def has_plain_batcher(config: ModelConfig) -> bool:
    """Whether it has a dynamic_batching block that sets no priorities, order or queue policy."""
    names = {field.name for field, _ in config.dynamic_batching.ListFields()}
    return bool(config.HasField("dynamic_batching")) and names <= _MERGING_FIELDS


def ineffective_batcher(served: ModelConfig) -> Iterator[Finding]:
    may_batch = served.backend == "python" or can_batch(signature_of(served))
    if may_batch and served.max_batch_size == 0 and has_plain_batcher(served):
        yield warning(
            "dynamic_batching merges nothing while max_batch_size is 0; to batch, raise that and "
            "leave the batch axis out of dims",
            "dynamic_batching",
        )


def scalars(written: ModelConfig, served: ModelConfig) -> Iterator[Finding]:
    """Warn of scalars that completion reshaped. `validate` covers those that were written so."""
    if served.max_batch_size > 0 or served.backend == "onnxruntime":  # which takes dims [ 1 ]
        return
    for side in ("input", "output"):
        known = {each.name for each in getattr(written, side) if each.HasField("reshape")}
        for each in getattr(served, side):
            if each.HasField("reshape") and not each.reshape.shape and each.name not in known:
                yield warning(
                    f"{side} '{each.name}' is a scalar, which is served here with the shape [1], "
                    "but Triton would refuse the model; export it with the shape [1]",
                    side,
                )


def stateful_instances(written: ModelConfig, plan: Plan) -> Iterator[Finding]:
    if not plan.keeps_state:
        return
    cause = "the model changes its own variables or tables, or draws random numbers"
    count = len(plan.placements)
    one = [("instance_group", [{"count": 1}])]
    fix = Fix("write one instance_group, with count: 1", (), one, certain=False)
    if len(written.instance_group) == 1 and written.instance_group[0].count != 1:
        fix = setting("write count: 1", "instance_group[0].count", 1, certain=False)
    if count > 1:
        outcome = f"each of its {count} instances keeps a state of its own"
        yield warning(f"{cause}, and {outcome}", "instance_group", fix)
    elif not any(group.count for group in written.instance_group):
        outcome = "so it has one instance here; on a CPU, Triton would start two, each with a state"
        yield warning(f"{cause}, {outcome}", "instance_group", fix)
    if written.response_cache.enable:
        yield warning(f"{cause}, so a cached answer may be out of date", "response_cache")


def absent_gpu(written: ModelConfig, backend: Backend | None) -> Sequence[Finding]:
    """Warn of a missing GPU without asking a framework, for a model that cannot be planned."""
    if shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists() or backend is None:
        return ()
    config = copy_of(written)
    config.backend = backend.name
    return use_present_devices(config, [])


def label_count(config: ModelConfig, index: int, count: int) -> Iterator[Finding]:
    output = config.output[index]
    sizes = output.dims[1:] if config.max_batch_size == 0 and output.dims[1:] else output.dims
    # One value for each row is a class's number or a score, so any count of labels may be right.
    is_fixed = 0 < len(sizes) <= _MAX_AXES and min(sizes) > 0
    if is_fixed and (classes := math.prod(sizes)) > 1 and count != classes:
        yield warning(
            f"{output.label_filename} has {count} lines, but output '{output.name}' has {classes} "
            "classes; line 1 names class 0, so a header or a blank line shifts every label",
            f"output[{index}].label_filename",
        )


def config_encoding(file: Path) -> Iterator[Problem]:
    """Warn of an encoding that Triton, which takes a file's bytes as they are, would refuse."""
    if not file.is_file():
        return
    with file.open("rb") as opened:
        fault = _encoding_fault(opened.read(_MARK_BYTES))
    if fault:
        message = f"the file {fault}; the workbench reads it, but Triton would refuse it"
        fix = Remedy("save it as plain UTF-8", True, [SaveAsUtf8(file, file.read_bytes())])
        yield Problem("warning", message, file, fixes=[fix])


def label_encoding(file: Path, is_shared: bool) -> Iterator[Problem]:
    """Warn of labels that Triton would garble. With `is_shared`, a model.py may read them too."""
    with suppress(OSError):  # it is gone since it was read
        content = file.read_bytes()
        if fault := _encoding_fault(content):
            is_marked = encoding_of(content) == "utf-8-sig"
            outcome = "put the mark into the first label" if is_marked else "garble every label"
        elif b"\r" in content:
            fault, outcome = "has Windows line ends", "end each label with a carriage return"
        else:
            return
        message = f"the file {fault}; the workbench reads it, but Triton would {outcome}"
        operation = SaveAsUtf8(file, content, unix_lines=True)
        fix = Remedy("save it as plain UTF-8 with Unix line ends", not is_shared, [operation])
        yield Problem("warning", message, file, fixes=[fix])


def _encoding_fault(content: bytes) -> str:
    match encoding_of(content):
        case "utf-8":
            return ""
        case "utf-8-sig":
            return "starts with a byte-order mark"
        case other:
            return f"is saved as {other.upper()}"
