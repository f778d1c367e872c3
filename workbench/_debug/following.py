"""Sends one request through an ensemble and notes what each step does with it."""

import threading
from time import perf_counter_ns

from workbench._debug.graph import StepReport
from workbench._debug.probe import Probe
from workbench._errors import WorkbenchError
from workbench._messages import InferResponse
from workbench._proxies import beside_server
from workbench._runtime import Runtime
from workbench._runtime.ensemble import EnsembleVersion, FollowedRequest


@beside_server
def follow(runtime: Runtime, ensemble: EnsembleVersion, probe: Probe) -> Probe:
    """The probe, with its outputs or error and its steps filled in."""
    began = perf_counter_ns()
    request = FollowedRequest(probe.model, probe.version, dict(probe.inputs), received_ns=began)
    answered, responses = threading.Event(), list[tuple[InferResponse, int]]()

    def respond(response: InferResponse) -> None:
        responses.append((response, perf_counter_ns()))
        answered.set()

    request.respond = respond
    try:
        runtime.submit(request)
        answered.wait()  # the server's own timeouts end each step
    except WorkbenchError as error:
        respond(InferResponse(error=error))
    finally:
        request.cancelled = not answered.is_set()
    response, ended = responses[0]
    probe.outputs, probe.error = response.outputs, response.error
    probe.latency_ms = (ended - began) / 1e6
    steps = request.steps or ensemble.steps
    probe.steps = [StepReport._of(step, request.visits.get(step), began) for step in steps]
    return probe
