"""Builds a serialised engine, which TensorRT calls a plan, from an ONNX graph."""

import threading
from typing import Any

from workbench._base.errors import LoadError
from workbench._base.progress import Step, StoppedError
from workbench._models.backends.mixed_precision import to_mixed_precision
from workbench._models.backends.tensorrt import library
from workbench._models.backends.tensorrt.settings import BuildSettings
from workbench._triton.config.findings import quoted

# TensorRT chooses kernels by timing them, so two builds at once would mislead each other.
_one_at_a_time = threading.Lock()


def build_plan(model: Any, settings: BuildSettings, step: Step) -> bytes:
    """For the GPU that this thread is on. It changes `model`."""
    unwanted = [output for output in model.graph.output if output.name not in settings.outputs]
    for output in unwanted:
        model.graph.output.remove(output)
    if settings.precision == "FP16":
        model = to_mixed_precision(model)
    trt, logger = library.tensorrt(), library.logger()
    library.cause()  # forget earlier errors
    try:
        builder = trt.Builder(logger)
    except TypeError:  # how the bindings report a constructor that fails
        raise LoadError(f"TensorRT cannot start on this GPU: {library.cause()}") from None
    # The graph's own types decide the precision. Version 11 has no other way.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)  # it owns the weights until the build has ended
    if not parser.parse(model.SerializeToString()):
        raise LoadError(f"TensorRT cannot read the model: {_first_error(parser)}")
    config = builder.create_builder_config()
    if settings.workspace_bytes:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_bytes)
    if config.add_optimization_profile(_profile(builder, network, settings)) < 0:
        raise LoadError(f"TensorRT refuses the input shapes: {library.cause()}")
    config.progress_monitor = monitor = _monitor(trt, step)
    with _one_at_a_time:
        plan = None if step.stopping else builder.build_serialized_network(network, config)
    del monitor  # it had to outlive the build
    if step.stopping:
        raise StoppedError("the TensorRT build was stopped")
    if plan is None:
        raise LoadError(f"TensorRT cannot build the engine: {library.cause()}")
    return bytes(plan)


def _first_error(parser: Any) -> str:
    if not parser.num_errors:
        return library.cause()
    error = parser.get_error(0)
    name = error.node_name() or error.node()
    node = f"node '{name}' ({error.node_operator()}): " if error.node() >= 0 else ""
    return node + " ".join(error.desc().split())


def _profile(builder: Any, network: Any, settings: BuildSettings) -> Any:
    profile = builder.create_optimization_profile()
    inputs = {each.name: each for each in map(network.get_input, range(network.num_inputs))}
    if unknown := sorted(settings.ranges.keys() - inputs.keys()):
        raise LoadError(
            f"the trt_profile shapes name {quoted(unknown)}, but the inputs are {quoted(inputs)}"
        )
    for name, tensor in inputs.items():
        if tensor.is_shape_tensor:
            raise LoadError(f"input '{name}' holds another tensor's shape, which is not supported")
        try:
            profile.set_shape(name, *settings.range_of(name, tuple(tensor.shape)))
        except (RuntimeError, ValueError):  # which one depends on the version
            raise LoadError(f"TensorRT refuses the shapes of '{name}': {library.cause()}") from None
    return profile


def _monitor(trt: Any, step: Step) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Phases nest: each one fills the step that the phase around it has reached."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._phases: dict[str, tuple[int, int]] = {}  # steps done, and steps in all

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self._phases[phase_name] = (0, max(1, num_steps))

        def step_complete(self, phase_name: str, done: int) -> bool:
            if phase := self._phases.get(phase_name):
                self._phases[phase_name] = (done + 1, phase[1])
            fraction = 0.0
            for steps_done, steps in reversed(list(self._phases.values())):
                fraction = (steps_done + fraction) / steps
            step.fraction = min(1, max(step.fraction, fraction))
            return not step.stopping

        def phase_finish(self, phase_name: str) -> None:
            self._phases.pop(phase_name, None)

    return Monitor()
