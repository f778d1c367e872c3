"""Runs one batch on one instance. Whatever goes wrong becomes each request's answer."""

import logging
import traceback
from collections.abc import Sequence
from time import perf_counter_ns

from workbench._base.errors import ModelError, WorkbenchError
from workbench._models.backends.base import Instance, ModelSource
from workbench._models.loading.warmup import blank_request
from workbench._triton.config.completion import server_inputs
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse

_log = logging.getLogger("workbench")


def blank_call(source: ModelSource, instance: Instance) -> str:
    """Run one row of zeros, for the runtime's first-call work. Gives a notice if that is telling.

    It is not where the sizes were a guess, or where an empty string stood for a picture, say.
    """
    contract = Contract(source.config)
    try:
        requests = [blank_request(source, contract)]
        instance.split(instance.execute(instance.gather(requests)), requests)
    except Exception as error:  # zeros need not be a valid input, so this is no verdict
        config, batched = source.config, contract.max_batch_size > 0
        is_exact = not server_inputs(config) and all(
            port.datatype != "BYTES" and not port.optional and -1 not in port.shape[batched:]
            for port in contract.inputs.values()
        )
        if is_exact and isinstance(error, ModelError):
            return f"a trial request of zeros failed, so real ones may too: {error}"
    return ""


def execute(
    instance: Instance, requests: Sequence[InferRequest]
) -> tuple[Sequence[InferResponse | None], int, int]:
    """The responses, and when the model itself began and ended."""
    executing = splitting = perf_counter_ns()
    try:
        gathered = instance.gather(requests)
        executing = splitting = perf_counter_ns()
        result = instance.execute(gathered)
        splitting = perf_counter_ns()
        return instance.split(result, requests), executing, splitting
    except WorkbenchError as known:
        error = known
    except BaseException as raised:  # even a model's sys.exit must not end the instance's thread
        place = traceback.extract_tb(raised.__traceback__)[-1]
        error = ModelError(
            f"model '{requests[0].model}' raised {type(raised).__name__}: {raised} "
            f"(at {place.filename}:{place.lineno})"
        )
        error.__cause__ = raised
    _log.error("%s", error)
    return [InferResponse(error=error) for _ in requests], executing, splitting
