"""What runs a model whose TensorRT engine cannot be built, or fails its check.

An FP16 engine gives way to an FP32 one, and that to the model's own framework.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from workbench._base.errors import LoadError
from workbench._base.progress import StoppedError
from workbench._models.backends.tensorrt.cuda import OutOfMemoryError
from workbench._models.loading.engine_check import UncheckableError
from workbench._models.loading.planning import Plan, fitted_plan
from workbench._triton.config.findings import warning
from workbench._triton.config.proto import copy_of

Result = TypeVar("Result")
_FIELD = "optimization.execution_accelerators"


def build_or_fall_back(
    asked: Plan, build: Callable[[Plan], Result], serving: Plan | None = None
) -> tuple[Plan, Result]:
    """The first plan that `build` succeeds with, and what it gave.

    `serving` is the plan that this one replaces. What failed for it is not tried again for a mere
    change of batching.
    """
    plan = asked
    if serving and serving.asked and asked.differs_only_in_batching(serving.asked):
        plan = _fallback(asked, serving.engine_failures, "gpu" in serving.accelerators)
    while "gpu" in plan.accelerators and not plan.strict_devices:
        try:
            return plan, build(plan)
        except StoppedError:
            raise
        except Exception as error:  # converters raise errors of any type
            # The memory may be held by the engine that serves, which is no reason to give it up.
            if serving and isinstance(error.__cause__, OutOfMemoryError):
                raise
            cause = error if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
            failure = f"TensorRT at {_precision(plan)} failed: {str(cause).rstrip('.')}."
            in_fp32 = _precision(plan) == "FP16" and not isinstance(error, UncheckableError)
            plan = _fallback(asked, (*plan.engine_failures, failure), in_fp32)
    return plan, build(plan)


def _precision(plan: Plan) -> str:
    return plan.accelerators["gpu"].settings(plan.source.config).get("precision_mode", "FP32")


def _fallback(asked: Plan, failures: tuple[str, ...], in_fp32: bool) -> Plan:
    assert asked.backend
    config = copy_of(asked.source.config)
    blocks = config.optimization.execution_accelerators.gpu_execution_accelerator
    if in_fp32:
        blocks[0].parameters["precision_mode"] = "FP32"
    else:
        del blocks[:]
    plan = fitted_plan(replace(asked.source, config=config), asked.backend, asked.keeps_state)
    if "gpu" in plan.accelerators:
        runner = "an FP32 engine runs the model"
    else:
        place = "CPU" if all(each.gpu is None for each in plan.placements) else "GPU"
        runner = f"the {config.backend} backend runs the model on the {place}"
    notice = warning(f"{runner}. {' '.join(failures)}", _FIELD)
    return replace(
        plan,
        labels=asked.labels,
        warnings=(*asked.warnings, notice),
        recorded=asked.recorded,
        asked=asked,
        engine_failures=failures,
    )
