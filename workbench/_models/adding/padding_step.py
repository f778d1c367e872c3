"""Pads the requests of a batch to one length, calls a model once, and cuts the answers back.

`model.pad()` stores this file as a model.py, which needs only NumPy and also runs on Triton. The
parameter PADDING in config.pbtxt holds the arguments of `Padder`.

Padding is right only for the model on which it was checked, so the step holds a digest of that
model's files and config. The workbench compares it with the model that takes each padded batch.
Triton cannot, so there the step watches the model's folder. For any other model, requests run
alone and unpadded.
"""

import hashlib
import importlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

Tensors = dict[str, Any]
DIGEST_PARAMETER = "workbench_model_digest"
CHANGED = (
    "the files or the config of '{}' are not those on which padding was checked; call pad() again"
)
_NEWEST = -1
_SCHEDULING = ("max_batch_size", "dynamic_batching", "instance_group", "version_policy")
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w.+-]+|[^\s:,;]""")


class Padder:
    """`inputs` and `outputs` give the axes of each tensor that have the request's length.

    A batch is padded to its longest request, or to `length` if that is more. The padding is 0,
    which masks it out, unless `values` has another for that input. It goes on the right, unless
    `left` is set. `version` and `digest` are those of `model` when this changed no answer.
    """

    def __init__(
        self,
        model: str,
        version: int,
        length: int,
        inputs: Mapping[str, Sequence[int]],
        outputs: Mapping[str, Sequence[int]],
        values: Mapping[str, float],
        left: bool = False,
        digest: str = "",
    ) -> None:
        self.model, self.version, self.digest = model, version, digest
        self.length, self.values, self.left = length, values, left
        self.inputs, self.outputs = inputs, outputs

    def length_of(self, request: Tensors) -> int | None:
        """None unless its tensors agree on one."""
        sizes = {request[name].shape[axis] for name in request for axis in self.inputs[name]}
        return sizes.pop() if len(sizes) == 1 else None

    def answer(
        self, requests: Sequence[Tensors], call: Callable[[Tensors], Tensors]
    ) -> list[Tensors]:
        """One call of the model for all the requests, each of which must have a length."""
        lengths = [self.length_of(request) or 0 for request in requests]
        longest = max(self.length, *lengths)
        ends = np.cumsum([len(next(iter(request.values()))) for request in requests]).tolist()
        rows = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        batch = {}
        for name, first in requests[0].items():
            shape = [longest if a in self.inputs[name] else n for a, n in enumerate(first.shape)]
            value = b"" if first.dtype == object else self.values.get(name, 0)
            batch[name] = np.full([ends[-1], *shape[1:]], value, first.dtype)
            for own, request, length in zip(rows, requests, lengths, strict=True):
                self._unpadded(batch[name][own], self.inputs[name], length)[...] = request[name]
        answers = call(batch)
        return [
            {
                name: self._unpadded(answers[name][own], axes, length).copy()
                for name, axes in self.outputs.items()
            }
            for own, length in zip(rows, lengths, strict=True)
        ]

    def _unpadded(self, array: Any, axes: Sequence[int], length: int) -> Any:
        kept = slice(-length, None) if self.left else slice(length)
        return array[tuple(kept if axis in axes else slice(None) for axis in range(array.ndim))]


def files_of(folder: Path, version: int) -> list[Path]:
    """The files of that version and those that all versions share, without the config."""
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        for listed in (folders, names):
            listed[:] = [
                n for n in listed if not n.startswith((".", "__pycache__", "config.pbtxt"))
            ]
        if parent == str(folder):
            folders[:] = [name for name in folders if name == str(version) or not name.isdecimal()]
        files += filter(Path.is_file, (Path(parent, name) for name in names))
    return sorted(files)


def files_digest(folder: Path, version: int) -> str:
    digest = hashlib.sha256()
    for file in files_of(folder, version):
        digest.update(os.fsencode(file.relative_to(folder)))
        with file.open("rb") as opened:
            while piece := opened.read(1 << 20):
                digest.update(piece)
    return digest.hexdigest()[:16]


@lru_cache(maxsize=16)
def config_digest(text: str) -> str:
    """It leaves out the comments, the layout, and the fields that only schedule requests."""
    kept, field, depth = [], "", 0
    for token in _TOKEN.findall(text):
        if not depth and token.isidentifier():
            field = token
        depth += (token in "{[<") - (token in "}]>")
        if field not in _SCHEDULING and not token.startswith("#"):
            kept.append(token)
    return hashlib.sha256(" ".join(kept).encode()).hexdigest()[:16]


def stored_digest(folder: Path, version: int) -> str:
    return files_digest(folder, version) + config_digest(_config_text(folder))


def _config_text(folder: Path) -> str:
    file = folder / "config.pbtxt"
    return file.read_text("utf-8-sig", "replace") if file.exists() else ""


class FolderWatch:
    """A change counts even once it is undone, as Triton may have loaded it meanwhile."""

    def __init__(self, folder: Path, padder: Padder) -> None:
        self._folder, self._version = folder, padder.version
        self._first = self._state()
        self._has_changed = stored_digest(folder, padder.version) != padder.digest

    def has_changed(self) -> bool:
        self._has_changed = self._has_changed or self._state() != self._first
        return self._has_changed

    def _state(self) -> object:
        try:
            stats = [file.stat() for file in files_of(self._folder, self._version)]
            config = config_digest(_config_text(self._folder))
        except OSError:  # a file is being replaced
            return None
        return config, [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats]


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        # Not at the top, since `model.pad()` imports this file where that module may be missing.
        self.pb_utils = importlib.import_module("triton_python_backend_utils")
        parameters = json.loads(args["model_config"])["parameters"]
        self.padder = Padder(**json.loads(parameters["PADDING"]["string_value"]))
        self.version, self.warning = self.padder.version, ""
        self.watch, self.padded_options = None, {}
        folder = Path(args["model_repository"]).parent / self.padder.model
        if self.pb_utils.Logger.__module__.startswith("workbench"):
            self.padded_options = {"parameters": {DIGEST_PARAMETER: self.padder.digest}}
        elif folder.is_dir():
            self.watch = FolderWatch(folder, self.padder)
        else:  # as in a repository in the cloud, of which each model gets its own copy
            self.warn(f"There is no {folder}, so a change of that model would go unnoticed.")

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        inputs = [{each.name(): each.as_numpy() for each in one.inputs()} for one in requests]
        together = [index for index, each in enumerate(inputs) if self.padder.length_of(each)]
        answers = {}
        try:
            if together and self.version != _NEWEST:
                batch = [inputs[index] for index in together]
                padded = self.padder.answer(batch, self.call_padded)
                answers = dict(zip(together, padded, strict=True))
        except self.pb_utils.TritonModelException as error:
            # One bad request, such as a text that is too long, must not fail the others.
            self.warn(f"A batch failed, so its requests run alone: {error}")
        if len(answers) < len(inputs):
            self.choose_version()
        return [self.respond(each, answers.get(index)) for index, each in enumerate(inputs)]

    def choose_version(self) -> None:
        """Not for every batch, as each question to a busy server takes milliseconds."""
        model, checked = self.padder.model, self.padder.version
        is_served = self.pb_utils.is_model_ready(model, str(checked))
        if self.version == checked and not is_served:
            self.warn(
                f"Version {checked} of '{model}' is not served, and padding was checked on no "
                "other, so requests run alone. Call pad() again."
            )
        self.version = checked if is_served else _NEWEST

    def warn(self, message: str) -> None:
        if message != self.warning:
            self.pb_utils.Logger.log_warn(message)
        self.warning = message

    def respond(self, inputs: Tensors, answer: Tensors | None) -> Any:
        try:
            return self.pb_utils.InferenceResponse(self.tensors(answer or self.call(inputs)))
        except self.pb_utils.TritonModelException as error:
            return self.pb_utils.InferenceResponse(error=self.pb_utils.TritonError(str(error)))

    def call_padded(self, batch: Tensors) -> Tensors:
        self.check_folder()
        answers = self.call(batch, **self.padded_options)
        self.check_folder()  # the model may have been replaced while the batch was on its way
        return answers

    def check_folder(self) -> None:
        if self.watch and self.watch.has_changed():
            message = f"{CHANGED.format(self.padder.model)} in the workbench, and deploy both anew"
            raise self.pb_utils.TritonModelException(message)

    def call(self, inputs: Tensors, **options: Any) -> Tensors:
        pb_utils = self.pb_utils
        response = pb_utils.InferenceRequest(
            model_name=self.padder.model,
            model_version=self.version,
            inputs=self.tensors(inputs),
            requested_output_names=list(self.padder.outputs),
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
            **options,
        ).exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        return {each.name(): each.as_numpy() for each in response.output_tensors()}

    def tensors(self, arrays: Tensors) -> list[Any]:
        return [self.pb_utils.Tensor(name, array) for name, array in arrays.items()]
