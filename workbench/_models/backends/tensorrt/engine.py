"""An engine on one GPU, which instances share, and the contexts in which each one runs it."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from workbench._base.errors import LoadError, ModelError
from workbench._models.backends.tensorrt import library
from workbench._models.backends.tensorrt.cuda import Buffer, Shape, Stream
from workbench._models.backends.tensorrt.settings import Range
from workbench._triton.tensors import Signature, TensorSpec, format_shape

Shapes: TypeAlias = dict[str, Shape]


class Engine:
    """Make it, use it and drop it inside `cuda.on_gpu(gpu)`."""

    def __init__(self, plan: bytes, origin: str, gpu: int) -> None:
        """`origin` says in a few words where the plan came from, and how long that took."""
        trt, logger = library.tensorrt(), library.logger()
        self.gpu, self.origin = gpu, origin
        library.cause()  # forget earlier errors
        # The bindings keep the runtime for as long as the engine needs it.
        self.native = native = trt.Runtime(logger).deserialize_cuda_engine(plan)
        if native is None:
            raise LoadError(
                f"TensorRT {trt.__version__} cannot load the plan, which runs only on the version "
                f"and the kind of GPU that built it: {library.cause()}"
            )
        names = [native.get_tensor_name(index) for index in range(native.num_io_tensors)]
        inputs = [name for name in names if native.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.signature = Signature(
            tuple(self._spec(name) for name in inputs),
            tuple(self._spec(name) for name in names if name not in inputs),
        )
        self.profiles = [
            {name: self._range(name, index) for name in inputs}
            for index in range(native.num_optimization_profiles)
        ]

    def _spec(self, name: str) -> TensorSpec:
        kind = self.native.get_tensor_dtype(name).name
        layout = self.native.get_tensor_format(name).name
        if self.native.is_shape_inference_io(name):
            problem = "is a shape tensor"
        elif kind not in library.DATATYPES:
            problem = f"has the type {kind}"
        elif layout != "LINEAR":
            problem = f"has the layout {layout}"
        else:
            shape = tuple(self.native.get_tensor_shape(name))
            return TensorSpec(name, library.DATATYPES[kind], shape)
        raise LoadError(f"the engine's tensor '{name}' {problem}, which is not supported")

    def _range(self, name: str, profile: int) -> Range:
        shape = tuple(self.native.get_tensor_shape(name))
        if -1 not in shape:
            return Range(shape, shape, shape)
        return Range(*map(tuple, self.native.get_tensor_profile_shape(name, profile)))


class Context:
    """Runs an engine under one of its profiles. It is not safe for two threads."""

    def __init__(self, engine: Engine, profile: int, stream: Stream, scratch: int) -> None:
        """Contexts that never run at the same time may share their `scratch` memory."""
        managed = library.tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
        self.profile, self.ranges = profile, engine.profiles[profile]
        self._outputs = [spec.name for spec in engine.signature.outputs]
        self._stream = stream
        self._native = native = engine.native.create_execution_context(managed)
        _check(native is not None, "create an execution context")
        if profile:
            _check(native.set_optimization_profile_async(profile, stream.handle), "set the profile")
            stream.wait()
        native.set_device_memory(scratch, engine.native.device_memory_size_v2)
        self._buffers: Mapping[str, Buffer] = {}
        self._allocators: list[Any] = []
        self._input_shapes: Shapes = {}
        self._output_shapes: Shapes = {}
        self.set_shapes({name: bounds.most for name, bounds in self.ranges.items()})
        self.output_bytes: dict[str, int] = {
            n: native.get_max_output_size(n) for n in self._outputs
        }
        _check(min(self.output_bytes.values(), default=0) >= 0, "tell how large the outputs are")
        # The shapes of these depend on the inputs' values, as a list of detections does.
        self.data_dependent = [name for name, shape in self._output_shapes.items() if -1 in shape]

    def holds(self, shapes: Shapes) -> bool:
        return all(self.ranges[name].holds(shape) for name, shape in shapes.items())

    def bind(self, buffers: Mapping[str, Buffer]) -> None:
        self._buffers = buffers
        for name, buffer in buffers.items():
            _check(self._native.set_tensor_address(name, buffer.device), f"bind '{name}'")
        for name in self.data_dependent:
            self._allocators.append(_allocator(buffers[name], self._output_shapes))
            _check(self._native.set_output_allocator(name, self._allocators[-1]), f"bind '{name}'")

    def set_shapes(self, shapes: Shapes) -> None:
        if shapes == self._input_shapes:
            return
        self._input_shapes = {}
        for name, shape in shapes.items():
            _check(self._native.set_input_shape(name, shape), f"take this shape of '{name}'")
        for name in self._outputs:
            dims = self._native.get_tensor_shape(name)
            # Inputs that contradict each other give a negative rank, which len() would refuse.
            _check(dims.__len__() >= 0, "take inputs of these shapes together")
            self._output_shapes[name] = shape = tuple(dims)
            if name in self._buffers and not self._buffers[name].has_room_for(shape):
                raise ModelError(f"output '{name}' is {format_shape(shape)}, past its own maximum")
        self._input_shapes = shapes

    def enqueue(self) -> Shapes:
        """Gives the shapes that the outputs will have."""
        _check(self._native.execute_async_v3(self._stream.handle), "run the batch")
        return dict(self._output_shapes)


def _check(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise ModelError(f"TensorRT cannot {action}: {library.cause()}")


def _allocator(buffer: Buffer, shapes: Shapes) -> Any:
    """TensorRT tells a data-dependent shape only to an allocator. This one allocates nothing."""
    base = library.tensorrt().IOutputAllocator

    class Allocator(base):  # type: ignore[valid-type,misc]
        def reallocate_output(self, name: str, memory: int, size: int, *_: int) -> int:
            return buffer.device if size <= buffer.size else 0

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            shapes[name] = tuple(shape)

    return Allocator()
