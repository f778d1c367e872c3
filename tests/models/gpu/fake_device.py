"""A stand-in for the CUDA driver and TensorRT's runtime. It proves the order of calls, no more.

Its "GPU memory" is ordinary memory, and ONNX Runtime does its sums on the CPU. An FP16 graph goes
to ONNX's reference evaluator, which really overflows. Work on a stream happens only when the stream
is waited for, so a missing wait gives a wrong answer.
"""
# ruff: noqa: N802, N815 - the names are CUDA's

import ctypes
import itertools
import math
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

_TYPE_NAMES = {"float32": "FLOAT", "int64": "INT64", "int32": "INT32"}


class FakeDriver:
    def __init__(self, bindings):
        self._bindings = bindings
        self._handles = itertools.count(1)
        self._thread = threading.local()
        self.calls = []
        self.memory = {}  # by address: the GPU, or None if it is pinned, and the bytes
        self.streams, self.events, self.graphs = {}, {}, {}
        self.free_bytes = 1 << 30
        self.failures = {}  # the error that a function gives on its next call

    def __getattr__(self, name):
        real = getattr(self._bindings, name)
        if not name.startswith("cu"):
            return real

        def function(*arguments):
            # With no driver, the real binding converts its arguments and only then gives up.
            with suppress(RuntimeError):
                real(*arguments)
            self.calls.append(name)
            try:
                if name in self.failures:
                    raise _Failure(self.failures.pop(name))
                result = getattr(self, f"_{name}")(*arguments)
            except _Failure as failure:
                return (getattr(self._bindings.CUresult, f"CUDA_ERROR_{failure}"),)
            return (self._bindings.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return function

    @property
    def gpu(self):
        if not getattr(self._thread, "stack", None):
            raise _Failure("INVALID_CONTEXT")
        return self._thread.stack[-1]

    def leaks(self):
        return [*self.memory, *self.streams, *self.events, *self.graphs]

    def array(self, address, dtype, shape):
        gpu, room = self.memory[address]
        assert gpu == self.gpu
        return np.frombuffer(room, dtype, math.prod(shape)).reshape(shape)

    def put(self, stream, work):
        state = self.streams[int(stream)]
        assert state.gpu == self.gpu
        (state.work if state.capture is None else state.capture).append(work)

    def _cuInit(self, flags):
        pass

    def _cuDeviceGetCount(self):
        return 2

    def _cuDeviceGet(self, ordinal):
        return self._bindings.CUdevice(ordinal)

    def _cuDeviceGetName(self, length, device):
        return b"Fake GPU".ljust(length, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        return 8

    def _cuDevicePrimaryCtxRetain(self, device):
        return self._bindings.CUcontext(int(device) + 1)

    def _cuCtxPushCurrent(self, context):
        self._thread.stack = [*getattr(self._thread, "stack", []), int(context) - 1]

    def _cuCtxPopCurrent(self):
        return self._bindings.CUcontext(self._thread.stack.pop() + 1)

    def _allocate(self, size, gpu):
        room = ctypes.create_string_buffer(size)
        self.memory[ctypes.addressof(room)] = (gpu, room)
        return ctypes.addressof(room)

    def _cuMemGetInfo(self):
        return self.free_bytes

    def _cuMemAlloc(self, size):
        if size > self.free_bytes:
            raise _Failure("OUT_OF_MEMORY")
        return self._bindings.CUdeviceptr(self._allocate(size, self.gpu))

    def _cuMemHostAlloc(self, size, flags):
        return self._allocate(size, None)

    def _cuMemFree(self, address):
        assert self.memory.pop(int(address))[0] == self.gpu

    def _cuMemFreeHost(self, address):
        assert self.memory.pop(address)[0] is None

    def _copy(self, target, source, size, stream, places):
        for address, place in zip((target, source), places, strict=True):
            assert self.memory[address][0] == place
            assert size <= len(self.memory[address][1])
        self.put(stream, lambda: ctypes.memmove(target, source, size))

    def _cuMemcpyHtoDAsync(self, *arguments):
        self._copy(*arguments, (self.gpu, None))

    def _cuMemcpyDtoHAsync(self, *arguments):
        self._copy(*arguments, (None, self.gpu))

    def _new(self, table, value, kind):
        table[handle := next(self._handles)] = value
        return kind(handle)

    def _cuStreamCreate(self, flags):
        state = SimpleNamespace(gpu=self.gpu, work=[], capture=None)
        return self._new(self.streams, state, self._bindings.CUstream)

    def _cuStreamDestroy(self, stream):
        del self.streams[int(stream)]

    def _cuEventCreate(self, flags):
        return self._new(self.events, None, self._bindings.CUevent)

    def _cuEventDestroy(self, event):
        del self.events[int(event)]

    def _cuEventRecord(self, event, stream):
        self.events[int(event)] = state = self.streams[int(stream)]
        assert state.capture is None

    def _cuEventSynchronize(self, event):
        work = self.events[int(event)].work
        while work:
            work.pop(0)()

    def _cuStreamBeginCapture(self, stream, mode):
        self.streams[int(stream)].capture = []

    def _cuStreamEndCapture(self, stream):
        state = self.streams[int(stream)]
        captured, state.capture = state.capture, None
        return self._new(self.graphs, captured, self._bindings.CUgraph)

    def _cuGraphInstantiate(self, graph, flags):
        return self._new(self.graphs, self.graphs[int(graph)], self._bindings.CUgraphExec)

    def _cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]

    _cuGraphExecDestroy = _cuGraphDestroy

    def _cuGraphLaunch(self, graph, stream):
        for work in self.graphs[int(graph)]:
            self.put(stream, work)


class _Failure(Exception):  # noqa: N818
    pass


class FakeEngine:
    """`profiles` gives each input's Range, for each profile."""

    device_memory_size_v2 = 256

    def __init__(self, trt, driver, model, profiles):
        self._trt, self._driver, self._profiles = trt, driver, profiles
        if any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer):
            self._session = ReferenceEvaluator(model)
        else:
            self._session = onnxruntime.InferenceSession(model.SerializeToString())
        self._outputs = [output.name for output in model.graph.output]
        self._tensors = {
            t.name: t.type.tensor_type for t in (*model.graph.input, *model.graph.output)
        }
        self._found = [node.output[0] for node in model.graph.node if node.op_type == "NonZero"]
        self._can_be_captured = not any(node.op_type == "If" for node in model.graph.node)
        self.num_io_tensors, self.num_optimization_profiles = len(self._tensors), len(profiles)

    def _dtype(self, name):
        return onnx.helper.tensor_dtype_to_np_dtype(self._tensors[name].elem_type)

    def _run(self, inputs):
        with np.errstate(all="ignore"):
            return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        modes = self._trt.TensorIOMode
        return modes.INPUT if name in self._profiles[0] else modes.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(self._trt.DataType, _TYPE_NAMES[self._dtype(name).name])

    def get_tensor_format(self, name):
        return self._trt.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return False

    def get_tensor_shape(self, name):
        return self._trt.Dims([dim.dim_value or -1 for dim in self._tensors[name].shape.dim])

    def get_tensor_profile_shape(self, name, profile):
        return [self._trt.Dims(shape) for shape in self._profiles[profile][name]]

    def create_execution_context(self, strategy):
        return FakeContext(self)


class FakeContext:
    def __init__(self, engine):
        self._engine, self._driver = engine, engine._driver
        self._ranges = engine._profiles[0]
        self._shapes, self._addresses, self._allocators = {}, {}, {}
        self._scratch = None
        self._has_run = self._is_captured = False

    def _example(self, name):
        ones = {n: np.ones(shape, self._engine._dtype(n)) for n, shape in self._shapes.items()}
        return self._engine._run(ones)[name]

    def set_optimization_profile_async(self, profile, stream):
        self._ranges = self._engine._profiles[profile]
        return True

    def set_device_memory(self, address, size):
        self._scratch = self._driver.array(address, np.uint8, (size,))

    def set_input_shape(self, name, shape):
        assert not self._is_captured, "its graph holds the old state"
        self._shapes[name], self._has_run = shape, False
        return self._ranges[name].holds(shape)

    def get_tensor_shape(self, name):
        if name in self._engine._found:
            return self._engine.get_tensor_shape(name)
        return self._engine._trt.Dims(self._example(name).shape)

    def get_max_output_size(self, name):
        return self._example(name).nbytes

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def execute_async_v3(self, stream):
        assert self._scratch is not None
        assert self._addresses.keys() == self._engine._tensors.keys()
        self._driver.calls.append("execute_async_v3")
        state, shapes = self._driver.streams[stream], dict(self._shapes)
        if state.capture is not None:
            assert self._has_run, "the first run of a shape cannot be captured"
            if not self._engine._can_be_captured:
                return False
            self._is_captured = True
        self._has_run = True
        self._driver.put(stream, lambda: self._compute(shapes))
        while self._allocators and state.work:  # TensorRT waits, to learn the shapes
            state.work.pop(0)()
        return True

    def _compute(self, shapes):
        def on_device(name, shape):
            return self._driver.array(self._addresses[name], self._engine._dtype(name), shape)

        inputs = {name: on_device(name, shape) for name, shape in shapes.items()}
        for name, value in self._engine._run(inputs).items():
            if allocator := self._allocators.get(name):
                address = allocator.reallocate_output_async(name, 0, value.nbytes, 256, 0)
                assert address == self._addresses[name]
                allocator.notify_shape(name, self._engine._trt.Dims(value.shape))
            on_device(name, value.shape)[...] = value
