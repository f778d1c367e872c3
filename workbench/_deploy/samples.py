"""An export's sample requests with their answers, and the check of a server against them."""

import base64
import json
import math
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from workbench._base.display import ShownAsTable, Table
from workbench._base.errors import RequestError, UnavailableError, WorkbenchError
from workbench._base.files import FilePath, as_path, explained
from workbench._models.loading.agreement import (
    HALF_PRECISION_TOLERANCE,
    TOLERANCE,
    Agreement,
    DisagreementError,
    allowed_difference,
    batch_sizes,
    check_agreement,
    difference_between,
    only_nan,
)
from workbench._triton.access import Access
from workbench._triton.client import Client, Endpoint, describe, open_stream
from workbench._triton.config.contract import Contract
from workbench._triton.messages import Parameters
from workbench._triton.samples import sample_input, usual_dims, with_pictures
from workbench._triton.tensors import Tensors, datatype_of, from_raw, to_raw

FILE = "samples.json"
ANSWER_SECONDS = 60
_FORMAT_VERSION = 1
_FREE_SIZES = (8, 32, 224, 1)  # tried in turn for a variable axis
_MAX_ELEMENTS = 1 << 22
_MAX_RESPONSES = 32  # a stream may never end
_REPEATS = 3  # of each request, to find the outputs that vary
_STEPS = 3  # of a sequence
_COUNT = "number of responses"
Ask: TypeAlias = Callable[[Tensors], Tensors]


@dataclass
class Sample:
    inputs: Tensors
    outputs: Tensors  # those of a stream or a sequence are named as in "token[0]"


@dataclass
class ModelSamples:
    """The samples of one version of a model."""

    model: str
    version: int
    samples: list[Sample] = field(default_factory=list)
    unchecked: str = ""  # why there is no answer to compare
    varying: list[str] = field(default_factory=list)  # the outputs that are left out
    half_precision: bool = False
    sequence_id: str = ""  # "number" or "text", if each sample is sent as a sequence


def record(
    client: Client, blank: ModelSamples, given: Sequence[Tensors], notes: list[str]
) -> ModelSamples:
    """Ask a model for its answers to generated requests, and to those that are `given`."""
    contract = describe(client, blank.model, blank.version).contract
    ask = partial(_ask, client, contract, blank)
    answered: list[tuple[Tensors, list[Tensors]]] = []
    failure = "a sample would be too large"
    for alternatives in [
        *generated(contract, bool(blank.sequence_id)),
        *([each] for each in given),
    ]:
        for inputs in alternatives:
            try:
                answered.append((inputs, [ask(inputs) for _ in range(_REPEATS)]))
                break
            except WorkbenchError as error:
                failure = f"it answers no sample ({_brief(error)})"
                if any(inputs is each for each in given):
                    notes.append(f"A request of yours failed, and is no sample: {_brief(error)}")
                if isinstance(error, UnavailableError):  # each further try could take as long
                    return replace(blank, unchecked=failure)
    varying = {name for _, answers in answered for name in _varying(answers)}
    samples = [
        Sample(inputs, {k: v for k, v in first.items() if _output_of(k) not in varying})
        for inputs, (first, *_) in answered
    ]
    if any(_output_of(key) != _COUNT for each in samples for key in each.outputs):
        failure = ""
    elif samples:
        failure = "its answers are random, empty or NaN"
    return replace(blank, samples=samples, unchecked=failure, varying=sorted(varying))


def generated(contract: Contract, one_row: bool = False) -> Iterator[Iterator[Tensors]]:
    """Three requests, each with the sizes to try for it."""

    def sized(seed: int, rows: int) -> Iterator[Tensors]:
        random, tried = np.random.default_rng(seed), []
        values = partial(sample_input, random, streams=contract.decoupled)
        for size in _FREE_SIZES:
            shapes = {
                spec: [rows] * spec.batched
                + [size if each == -1 else each for each in usual_dims(spec, spec.dims)]
                for spec in contract.inputs.values()
            }
            if shapes not in tried and sum(map(math.prod, shapes.values())) <= _MAX_ELEMENTS:
                tried.append(shapes)
                yield (request := {s.name: values(s, shape)[0] for s, shape in shapes.items()})
                if pictures := with_pictures(shapes, request):
                    yield pictures

    several = 1 if one_row else batch_sizes(contract.max_batch_size)[-1]
    return (sized(seed, rows) for seed, rows in enumerate([1, 1, several]))


def _ask(client: Client, contract: Contract, model: ModelSamples, inputs: Tensors) -> Tensors:
    """A sequence has the same request at each step, so that its answers show the state."""
    send = partial(_send, client, contract, model.version, inputs)
    if not model.sequence_id:
        return send({})
    number = 1 + secrets.randbelow(2**30)  # so that it meets no client's sequence
    outputs: Tensors = {}
    for step in range(_STEPS):
        answer = send(
            {
                "sequence_id": str(number) if model.sequence_id == "text" else number,
                "sequence_start": step == 0,
                "sequence_end": step == _STEPS - 1,
            }
        )
        outputs |= {f"{name}[{step}]": array for name, array in answer.items()}
    return outputs


def _send(
    client: Client, contract: Contract, version: int, inputs: Tensors, parameters: Parameters
) -> Tensors:
    if not contract.decoupled:
        return dict(client.infer(contract.model, inputs, version=version, parameters=parameters))
    with open_stream(client, contract, inputs, version, None, parameters) as stream:
        deadline = time.monotonic() + ANSWER_SECONDS
        limit = threading.Timer(ANSWER_SECONDS, stream.close)
        limit.start()
        try:
            responses = list(islice(filter(None, stream), _MAX_RESPONSES))
        finally:
            limit.cancel()
    if time.monotonic() >= deadline:
        raise UnavailableError(f"its stream did not end in {ANSWER_SECONDS} s")
    # Flat, because a stream over HTTP does not carry shapes.
    outputs = {
        f"{k}[{at}]": v.ravel() for at, each in enumerate(responses) for k, v in each.items()
    }
    return outputs | {_COUNT: np.array([len(responses)], np.int64)}


def _output_of(key: str) -> str:
    return re.sub(r"(\[\d+\])+$", "", key)


def _varying(answers: list[Tensors]) -> Iterator[str]:
    first = answers[0]
    for name in {name for answer in answers for name in answer}:
        if any(name not in each for each in answers) or only_nan(first[name]):
            yield _output_of(name)
            continue
        differences = (difference_between(first[name], each[name]) for each in answers)
        if max(differences) > allowed_difference(first[name]):
            yield _output_of(name)


def _brief(error: Exception) -> str:
    return f"{str(error).partition(chr(10))[0]:.300}"


def compare(recorded: ModelSamples, ask: Ask) -> Agreement:
    """Raises DisagreementError if `ask` gives other answers, or whatever `ask` raises."""
    expected = {id(each.inputs): each.outputs for each in recorded.samples}

    def complete_answer(inputs: Tensors) -> Tensors:
        answer = ask(inputs)
        for name, array in expected[id(inputs)].items():
            if name not in answer:
                raise DisagreementError(f"'{name}' is missing")
            if (kind := datatype_of(answer[name].dtype)) != datatype_of(array.dtype):
                raise DisagreementError(f"'{name}' is {kind}, not {datatype_of(array.dtype)}")
        return answer

    return check_agreement(
        lambda inputs: expected[id(inputs)],
        complete_answer,
        [each.inputs for each in recorded.samples],
        half_precision=recorded.half_precision,
    )


@dataclass(frozen=True)
class Verdict:
    model: str
    version: int
    samples: int
    result: str  # "same", "DIFFERENT", "FAILED" or "unchecked"
    detail: str

    @property
    def is_fault(self) -> bool:
        return self.result not in ("same", "unchecked")


def replay(client: Client, recorded: ModelSamples) -> Verdict:
    model, version = recorded.model, recorded.version
    verdict = Verdict(model, version, len(recorded.samples), "unchecked", recorded.unchecked)
    try:
        contract = describe(client, model, version).contract
        if recorded.sequence_id and contract.decoupled and not client.endpoint.grpc_url:
            # Triton's generate_stream drops a sequence id.
            return replace(verdict, detail="a streamed sequence needs a grpc:// address")
        agreement = compare(recorded, partial(_ask, client, contract, recorded))
    except DisagreementError as error:
        return replace(verdict, result="DIFFERENT", detail=str(error))
    except WorkbenchError as error:
        return replace(verdict, result="FAILED", detail=_brief(error))
    if recorded.unchecked:
        return verdict
    left_out = "".join(f"; '{name}' varies, and was not compared" for name in recorded.varying)
    return replace(verdict, result="same", detail=agreement.closeness + left_out)


@dataclass(frozen=True, repr=False)
class Verification(ShownAsTable):
    """The result of `verify_export`.

    `results` maps each `(model, version)` to "same", "DIFFERENT", "FAILED" or "unchecked".
    `passed` is true if no model differed or failed, and at least one was compared.
    """

    _address: str
    _verdicts: list[Verdict]

    @property
    def results(self) -> dict[tuple[str, int], str]:
        """What was found for each model and version."""
        return {(each.model, each.version): each.result for each in self._verdicts}

    @property
    def passed(self) -> bool:
        """Whether the server answers as the exported models did."""
        return "same" in self.results.values() and not any(v.is_fault for v in self._verdicts)

    def __bool__(self) -> bool:
        return self.passed

    def _table(self) -> Table:
        title = f"{self._address} does NOT answer as the exported models did"
        if self.passed:
            title = title.replace("does NOT answer", "answers")
        elif set(self.results.values()) <= {"unchecked"}:
            title = f"Nothing could be compared on {self._address}"
        tolerance = (
            f"Floats may differ by {TOLERANCE:.1%} of an output's largest value, or by "
            f"{HALF_PRECISION_TOLERANCE:.0%} in half precision. Other values must be equal."
        )
        rows = [(v.model, v.version, v.samples, v.result, v.detail) for v in self._verdicts]
        return Table(["Model", "Version", "Samples", "Result", "Detail"], rows, title, [tolerance])


def verify_export(
    directory: FilePath, url: str, *, token: str | None = None, ca_file: FilePath | None = None
) -> Verification:
    """Send an export's sample requests to a server, and return a `Verification` of its answers.

    `directory` is the export's folder, or its `samples.json`. `url`, `token` and `ca_file` are as
    for `connect`.
    """
    endpoint = Endpoint.parse(url, access=Access.of(token, ca_file))
    recorded = _read(as_path(directory))
    with closing(Client(endpoint, timeout=ANSWER_SECONDS)) as client:
        return Verification(str(endpoint.address()), [replay(client, each) for each in recorded])


def to_json(models: Sequence[ModelSamples]) -> str:
    def encoded(tensors: Tensors) -> dict[str, Any]:
        return {
            name: {
                "datatype": datatype_of(array.dtype),
                "shape": array.shape,
                "b64": base64.b64encode(to_raw(array)).decode(),
            }
            for name, array in tensors.items()
        }

    def sample(each: Sample) -> dict[str, Any]:
        return {"inputs": encoded(each.inputs), "outputs": encoded(each.outputs)}

    listed = [vars(model) | {"samples": list(map(sample, model.samples))} for model in models]
    return json.dumps({"version": _FORMAT_VERSION, "models": listed}, indent=1) + "\n"


def _read(path: Path) -> list[ModelSamples]:
    def decoded(tensors: dict[str, Any]) -> Tensors:
        return {
            name: from_raw(name, each["datatype"], each["shape"], base64.b64decode(each["b64"]))
            for name, each in tensors.items()
        }

    def sample(each: dict[str, Any]) -> Sample:
        return Sample(decoded(each["inputs"]), decoded(each["outputs"]))

    file = path if path.is_file() else path / FILE
    if not file.is_file():
        raise RequestError(f"{file} does not exist; name the folder that an export wrote")
    with explained(f"read {file}"):
        content = file.read_bytes()
    try:
        document = json.loads(content)
        if (version := document["version"]) == _FORMAT_VERSION:
            return [
                ModelSamples(**model | {"samples": list(map(sample, model["samples"]))})
                for model in document["models"]
            ]
    except (ValueError, LookupError, TypeError, AttributeError, RequestError):
        raise RequestError(f"{file} is damaged, or is not from an export; export again") from None
    raise RequestError(f"{file} has the format version {version!r:.20}; upgrade the workbench")
