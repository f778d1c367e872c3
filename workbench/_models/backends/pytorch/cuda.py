"""Runs an instance's batches on a CUDA stream of its own, as CUDA graphs if the config asks."""

import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from workbench._base import cuda_context
from workbench._models.backends.pytorch.programs import cause_of

NamedTensors: TypeAlias = dict[str, Any]  # of tensors, or of lists of strings

_MAX_GRAPHS = 64  # further shapes run without one
_RUNS_BEFORE_CAPTURE = 3  # TorchScript profiles and compiles in its first calls
_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process
_log = logging.getLogger("workbench")


class _Graph(NamedTuple):
    graph: Any
    inputs: NamedTensors  # it reads and writes these same tensors at each replay
    outputs: NamedTensors


def release_memory() -> None:
    """PyTorch keeps what its tensors have freed, where no other runtime can use it."""
    import torch

    with _capturing:  # it must not run during a capture
        torch.cuda.empty_cache()


class StreamRunner:
    def __init__(
        self, call: Callable[[NamedTensors], NamedTensors], gpu: int, graphs: bool
    ) -> None:
        import torch

        self._torch, self._call, self._device = torch, call, torch.device("cuda", gpu)
        self.stream = torch.cuda.Stream(self._device)
        self.stream.wait_stream(torch.cuda.current_stream(self._device))  # the weights' upload
        self.graphs: dict[Hashable, _Graph] = {}
        self._captures = graphs
        # The graphs share memory, which is safe since each one's outputs are read at once.
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, inputs: NamedTensors) -> NamedTensors:
        """Takes and gives tensors on the CPU."""
        try:
            return self._run(inputs)
        except Exception:
            try:
                self.stream.synchronize()
            except RuntimeError as error:  # only a fault in a kernel fails the next call too
                cuda_context.note_lost(cause_of(error))
            raise

    def _run(self, inputs: NamedTensors) -> NamedTensors:
        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self.stream):
            captured = self._graph_for(inputs)
            if captured is None:
                return self._moved(self._call(self._moved(inputs, self._device)), "cpu")
            for name, tensor in inputs.items():
                captured.inputs[name].copy_(tensor)
            captured.graph.replay()
            return self._moved(captured.outputs, "cpu")

    def _moved(self, values: NamedTensors, device: Any) -> NamedTensors:
        is_tensor = self._torch.is_tensor
        return {name: each.to(device) if is_tensor(each) else each for name, each in values.items()}

    def _graph_for(self, inputs: NamedTensors) -> _Graph | None:
        if not self._captures or not all(map(self._torch.is_tensor, inputs.values())):
            return None
        shapes = frozenset((name, tensor.shape) for name, tensor in inputs.items())
        if shapes not in self.graphs and len(self.graphs) < _MAX_GRAPHS:
            fixed = self._moved(inputs, self._device)
            for _ in range(_RUNS_BEFORE_CAPTURE):
                self._call({name: tensor.clone() for name, tensor in fixed.items()})
            try:
                self.graphs[shapes] = self._capture(fixed)
            except RuntimeError as error:  # as when the model branches on a tensor's value
                self._captures = False
                _log.warning("the model runs without CUDA graphs, as capture failed: %s", error)
        return self.graphs.get(shapes)

    def _capture(self, inputs: NamedTensors) -> _Graph:
        # Not torch.cuda.graph, which would wait for the streams of all the other instances.
        graph = self._torch.cuda.CUDAGraph()
        self.stream.synchronize()
        with _capturing:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = self._call(inputs)
            finally:
                graph.capture_end()
        return _Graph(graph, inputs, outputs)
