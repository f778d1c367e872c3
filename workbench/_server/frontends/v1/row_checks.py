"""Whether the rows of a /v1 request may run apart, or beside those of other requests."""

from collections.abc import Iterator
from concurrent.futures import Future

from workbench._base.errors import RequestError
from workbench._models.loading.ensemble_steps import Step
from workbench._models.loading.row_check import start_check
from workbench._models.loading.row_comparison import BATCH_ROWS, Rows, RowVerdict
from workbench._server.frontends.v1.offers import Offer
from workbench._server.runtime import Runtime
from workbench._server.runtime.served import ServedVersion
from workbench._triton.config.contract import reshaped
from workbench._triton.tensors import Tensors


def row_checks(runtime: Runtime, offer: Offer, inputs: Tensors) -> dict[str, Future[RowVerdict]]:
    """For each model that the rows pass through. Each is made once, off the event loop."""
    served, example = offer.served, {name: array[:BATCH_ROWS] for name, array in inputs.items()}
    if offer.by_config:
        for name, array in example.items():
            port = served.contract.inputs[name]
            example[name] = reshaped(array, port.shape, port.model_shape)
    return dict(_checks(runtime, served, example, "" if offer.by_config else offer.name))


def _checks(
    runtime: Runtime, served: ServedVersion, example: Tensors | None = None, signature: str = ""
) -> Iterator[tuple[str, Future[RowVerdict]]]:
    if backend := served.plan.backend:
        yield served.contract.model, start_check(served.plan.source, backend, example, signature)
    for step in map(Step.of, served.config.ensemble_scheduling.step):
        yield from _checks(runtime, runtime.route(step.model, step.version))


def refuse_harmful_cut(verdicts: dict[str, RowVerdict], rows: int, most: int) -> None:
    """A config's max_batch_size says that rows are independent, and stands unless disproved."""
    for model, verdict in verdicts.items():
        if verdict.rows in (Rows.DEPENDENT, Rows.UNSTEADY):
            raise RequestError(
                f"the request has {rows} rows, but max_batch_size is {most}, and cutting it would "
                f"change the answer: in '{model}', {verdict.reason}. Send at most {most} rows, or "
                "serve the model with max_batch_size: 0"
            )
