"""Compares a TensorRT engine with the framework that it stands in for, before it serves."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial

import numpy as np

from workbench._base.errors import LoadError, ModelError, WorkbenchError
from workbench._models.backends.base import Instance, Placement
from workbench._models.backends.tensorrt.instance import TensorRTInstance
from workbench._models.loading.agreement import (
    DisagreementError,
    batch_sizes,
    check_agreement,
    is_float,
    largest_value,
)
from workbench._models.loading.planning import Plan
from workbench._models.loading.warmup import configured_warmups
from workbench._triton.config.contract import Contract
from workbench._triton.config.findings import quoted
from workbench._triton.samples import sample_input
from workbench._triton.tensors import Array, Tensors

_MASK = -9000  # models mask scores with -10,000 or less


class UncheckableError(LoadError):
    """No input shows whether an engine is right, at any precision."""


def check_engines(plan: Plan, instances: Sequence[Instance]) -> None:
    """Raise a LoadError unless each engine is shown to be right. Its notes then say how."""
    engines = [each for each in instances if isinstance(each, TensorRTInstance)]
    if not (engines and plan.accelerators and plan.backend):  # a stored plan has no framework
        return
    with closing(plan.backend.load(plan.source, Placement("check"))) as framework:
        batches, empty = [], {output.name for output in plan.source.config.output}
        for kind, inputs in _batches(plan, engines[0], framework):
            # An engine need not match on NaN, or on inputs that the model refuses.
            if engines[0].takes(inputs) and not any(np.isnan(x).any() for x in inputs.values()):
                with suppress(WorkbenchError):
                    empty -= {name for name, y in framework.execute(inputs).items() if y.size}
                    batches.append((kind, inputs))
        if empty:
            raise _uncheckable(plan, f"gives nothing in {quoted(empty)}" if batches else "fails")
        # The instances on one GPU share an engine.
        by_gpu = {each.gpu: each for each in engines}
        notes = {gpu: _compare(plan, each, framework, batches) for gpu, each in by_gpu.items()}
    for each in engines:
        each.notes = [*each.notes, notes[each.gpu]]


def _batches(
    plan: Plan, engine: TensorRTInstance, framework: Instance
) -> Iterator[tuple[str, Tensors]]:
    contract = Contract(plan.source.config)
    for requests in dict(configured_warmups(plan.source, contract)).values():
        yield "warm-up", framework.gather(requests)
    for inputs in plan.recorded:
        yield "recorded", inputs
    random, most = np.random.default_rng(0), contract.max_batch_size
    ragged = any(tensor.ragged for tensor in contract.inputs.values())
    # With no batch axis to set, the engine's usual shapes are taken as they are.
    for rows in [(size,) for size in batch_sizes(most)] if most and not ragged else [()]:
        samples = {
            spec.name: sample_input(random, spec, (*rows, *shape[len(rows) :]))[0]
            for spec, shape in engine.usual_shapes().items()
        }
        yield "sample", samples


def _uncheckable(plan: Plan, fault: str) -> UncheckableError:
    return UncheckableError(
        f"the engine cannot be checked, since {plan.source.config.backend} {fault} for the inputs "
        "tried. Put a real input in model_warmup"
    )


def _answers(instance: Instance, inputs: Tensors) -> Tensors:
    return {name: _unmasked(array) for name, array in instance.execute(inputs).items()}


def _unmasked(array: Array) -> Array:
    """With -inf for masked scores. The tolerance is a share of the largest finite value."""
    if not (is_float(array) and array.size and (lowest := float(array.min())) < _MASK):
        return array
    masked = array < 0.9 * lowest
    stands_apart = 0 < largest_value(array[~masked]) < -lowest / 100
    return np.where(masked, -np.inf, array) if stands_apart else array


def _compare(
    plan: Plan, engine: Instance, framework: Instance, batches: list[tuple[str, Tensors]]
) -> str:
    name = plan.source.config.backend
    *others, last = dict.fromkeys(kind for kind, _ in batches)
    kinds = f"{', '.join(others)} and {last}" if others else last
    try:
        # Even in FP32, TensorRT multiplies with fewer bits.
        agreement = check_agreement(
            partial(_answers, framework),
            partial(_answers, engine),
            [each for _, each in batches],
            half_precision=True,
        )
    except DisagreementError as error:
        raise LoadError(f"the engine disagrees with {name} on {kinds} inputs: {error}") from None
    except ModelError as error:
        raise LoadError(f"the engine fails on inputs that {name} takes: {error}") from error
    if unchecked := agreement.unchecked - agreement.compared:
        raise _uncheckable(plan, f"gives random numbers or NaN in {quoted(unchecked)}")
    return f"On {kinds} inputs, the engine answers as {name} does, {agreement.closeness}."
