"""The CUDA driver through NVIDIA's cuda-bindings, with every return code checked."""

import ctypes
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np

from workbench._base import cuda_context
from workbench._base.errors import ModelError
from workbench._triton.tensors import Array

Shape: TypeAlias = tuple[int, ...]
OUT_OF_MEMORY = (
    "the GPU is out of memory; unload a model, or lower max_batch_size or the instance count"
)
# After one of these, CUDA refuses all further work from the process.
_FATAL = (
    *("ASSERT", "ECC_UNCORRECTABLE", "HARDWARE_STACK_ERROR", "ILLEGAL_ADDRESS", "INVALID_PC"),
    *("ILLEGAL_INSTRUCTION", "INVALID_ADDRESS_SPACE", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"),
    *("MISALIGNED_ADDRESS", "CONTAINED", "EXTERNAL_DEVICE", "MPS_CLIENT_TERMINATED"),
    "TENSOR_MEMORY_LEAK",
)


class CudaError(ModelError):
    pass


class OutOfMemoryError(CudaError):
    pass


@functools.cache
def _driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def call(function: str, *arguments: object) -> Any:
    """The function's one result, if it has one."""
    status, *results = getattr(_driver(), function)(*arguments)
    if not status:
        return results[0] if results else None
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OutOfMemoryError(f"{OUT_OF_MEMORY} ({function} failed)")
    if status.name.removeprefix("CUDA_ERROR_") in _FATAL:
        cuda_context.note_lost(status.name)
        raise CudaError(cuda_context.why_lost())
    raise CudaError(f"{function} failed with {status.name}")


@functools.cache
def count_gpus() -> int:
    try:
        call("cuInit", 0)
    except RuntimeError as error:  # there is no driver library to load
        raise CudaError(str(error)) from None
    return int(call("cuDeviceGetCount"))


def gpu_name(gpu: int) -> str:
    name: bytes = call("cuDeviceGetName", 256, call("cuDeviceGet", gpu))
    return name.partition(b"\0")[0].decode()


def gpu_kind(gpu: int) -> list[int]:
    """What an engine is tied to beside the name: compute capability, and the share of the chip."""
    names = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    attributes = [getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{n}") for n in names]
    return [call("cuDeviceGetAttribute", each, call("cuDeviceGet", gpu)) for each in attributes]


@functools.cache
def _primary_context(gpu: int) -> Any:
    """The one that TensorFlow, PyTorch and TensorRT use too. It lasts as long as the process."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", gpu))


@contextmanager
def on_gpu(gpu: int) -> Iterator[None]:
    """Aims this thread's CUDA and TensorRT calls at one GPU, then restores what it had."""
    call("cuCtxPushCurrent", _primary_context(gpu))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def probe(gpu: int) -> None:
    """After a framework's error, learn whether CUDA is lost: then any call gives the fault."""
    with suppress(CudaError, ImportError, RuntimeError), on_gpu(gpu):
        call("cuMemGetInfo")


def allocate(size: int, owner: ExitStack) -> int:
    address = call("cuMemAlloc", max(1, size))
    owner.callback(call, "cuMemFree", address)
    return int(address)


class Stream:
    """A queue of GPU work. `owner` frees it, with the graphs captured from it."""

    def __init__(self, owner: ExitStack) -> None:
        driver, self._owner = _driver(), owner
        # It must not wait for the default stream, where other code in the kernel may be working.
        self._stream = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        owner.callback(call, "cuStreamDestroy", self._stream)
        # Waiting on the stream itself would spin, and take a core from the server.
        flags = driver.CUevent_flags
        sleeping = flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING
        self._done = call("cuEventCreate", sleeping)
        owner.callback(call, "cuEventDestroy", self._done)
        self.handle = int(self._stream)

    def enqueue(self, function: str, *arguments: object) -> None:
        call(function, *arguments, self._stream)

    def wait(self) -> None:
        self.enqueue("cuEventRecord", self._done)
        call("cuEventSynchronize", self._done)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Record what `work` enqueues as a CUDA graph. The result enqueues all of it at once."""
        # In the default mode, an allocation by any other thread would spoil the capture.
        mode = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self._stream, mode)
        try:
            work()
        except BaseException:
            with suppress(CudaError):  # the stream takes no work until its capture has ended
                call("cuGraphDestroy", call("cuStreamEndCapture", self._stream))
            raise
        graph = call("cuStreamEndCapture", self._stream)
        try:
            runnable = call("cuGraphInstantiate", graph, 0)
        finally:
            call("cuGraphDestroy", graph)
        self._owner.callback(call, "cuGraphExecDestroy", runnable)
        return functools.partial(self.enqueue, "cuGraphLaunch", runnable)


class Buffer:
    """Room for one tensor, on the GPU and in pinned memory, which the GPU copies on its own."""

    def __init__(self, dtype: np.dtype[Any], capacity: int, owner: ExitStack) -> None:
        self.size = max(1, capacity) * dtype.itemsize
        self.device = allocate(self.size, owner)
        self._host = call("cuMemHostAlloc", self.size, 0)
        owner.callback(call, "cuMemFreeHost", self._host)
        memory = memoryview((ctypes.c_byte * self.size).from_address(self._host))
        self._pinned: Array = np.frombuffer(memory, dtype)
        self._pinned[:] = 0

    def view(self, shape: Shape) -> Array:
        """The pinned memory as a tensor. It must not be kept: the next batch overwrites it."""
        return self._pinned[: math.prod(shape)].reshape(shape)

    def has_room_for(self, shape: Shape) -> bool:
        return -1 in shape or math.prod(shape) <= self._pinned.size

    def holds(self, array: Array) -> bool:
        return array.base is self._pinned

    def upload(self, shape: Shape, stream: Stream) -> None:
        if size := math.prod(shape) * self._pinned.itemsize:
            stream.enqueue("cuMemcpyHtoDAsync", self.device, self._host, size)

    def download(self, shape: Shape, stream: Stream) -> None:
        if size := math.prod(shape) * self._pinned.itemsize:
            stream.enqueue("cuMemcpyDtoHAsync", self._host, self.device, size)
