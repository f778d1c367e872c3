"""The steps of `probe`: fill the inputs, then send them or follow them through an ensemble."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench._base.errors import WorkbenchError
from workbench._debug.filling import Filler
from workbench._debug.probe import Probe, StepReport
from workbench._server import ServedModel, ServerCore
from workbench._triton.client import Client, open_stream
from workbench._triton.config.contract import Contract
from workbench._triton.data_sets import is_ragged, is_request_list, requests_of
from workbench._triton.messages import InferRequest
from workbench._triton.samples import may_be_picture, with_pictures


def answered(
    probe: Probe, contract: Contract, given: Sequence[Any], deliver: Callable[[Probe], None]
) -> Probe:
    """Fill it and deliver it, and again with pictures if the model fails on made-up words."""
    words = _fill(probe, contract, *given)
    deliver(probe)
    if not (probe.error and words):
        return probe
    inputs = with_pictures(map(contract.input, words), probe.inputs)
    other = replace(probe, inputs=inputs or {}, error=None, notes=list(probe.notes))
    for name, note in words.items():
        other.notes.remove(note)
        other.notes.append(f"'{name}' holds a sample picture, as the model fails on words.")
    deliver(other)
    return probe if other.error else other


def _fill(
    probe: Probe, contract: Contract, inputs: object, shape: object, pixels: object, seed: int
) -> dict[str, str]:
    """The last arguments are those of `Model.probe`. Returns the notes on inputs given words."""
    is_json = isinstance(inputs, os.PathLike) and os.fspath(inputs).lower().endswith(".json")
    takes_file = any(each.datatype in ("BYTES", "UINT8") for each in contract.inputs.values())
    is_data_set = is_request_list(inputs) or (is_json and not takes_file)
    if is_data_set or any(map(is_ragged, _by_input(inputs, contract).values())):
        inputs, *others = requests_of(contract, inputs)
        probe.notes += [f"This is the first of {len(others) + 1:,} requests."] * bool(others)
    given, shapes, ranges = (_by_input(each, contract) for each in (inputs, shape, pixels))
    probe._streaming = contract if contract.decoupled else None
    random, words = np.random.default_rng(seed), {}
    for name, tensor in contract.inputs.items():
        if name in given or not tensor.optional:
            filler = Filler(
                tensor, shapes.get(name), ranges.get(name), contract.tabular, contract.decoupled
            )
            probe.inputs[name] = filler.fill(given.get(name), random)
            probe.notes += filler.notes
            if given.get(name) is None and may_be_picture(tensor):
                words[name] = filler.notes[-1]
    return words


def send(probe: Probe, client: Client) -> None:
    """A stream is only opened here, so that a panel can show it while `_read_stream` runs."""
    try:
        if probe._streaming:
            probe._stream = open_stream(client, probe._streaming, probe.inputs, probe.version, None)
            return
        result = client.infer(probe.model, probe.inputs, version=probe.version)
        probe.outputs, probe.latency_ms = dict(result), result.latency_ms
    except WorkbenchError as error:
        probe.error = error


def follow(probe: Probe, core: ServerCore, ensemble: ServedModel) -> None:
    """Send it through an ensemble, and note what each step does with it."""
    probe.steps = [StepReport._of(step) for step in ensemble.steps]
    try:
        request = InferRequest(probe.model, probe.version, dict(probe.inputs))
        reply = core.infer(request, follow=True)
    except WorkbenchError as error:
        probe.error = error
        return
    response, at_ns = reply.responses[0]
    probe.outputs, probe.error = response.outputs, response.error
    probe.latency_ms = (at_ns - reply.sent_ns) / 1e6
    visits = zip(ensemble.steps, reply.visits, strict=False)
    probe.steps = [StepReport._of(step, visit, reply.sent_ns) for step, visit in visits]


def _by_input(given: object, contract: Contract) -> Mapping[str, Any]:
    named = {} if given is None else contract.name_values(given)
    return {contract.input(name).name: value for name, value in named.items()}
