"""One instance of an engine, with its own stream, contexts and buffers, all made once."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import NamedTuple

import numpy as np

from workbench._base import cuda_context
from workbench._base.errors import ModelError, RequestError
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.parameters import outputs_to_fetch
from workbench._models.backends.tensorrt import cuda, library
from workbench._models.backends.tensorrt.engine import Context, Engine, Shapes
from workbench._triton.config import ModelConfig
from workbench._triton.config.findings import brief, quoted
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.tensors import DTYPES, Array, Tensors, TensorSpec, format_shape

# Each graph costs a context, so above this size only the preferred and the largest get one.
_EVERY_GRAPH_UP_TO = 32
_OVERFLOWS_LOGGED = 10  # after which only each thousandth is
_log = logging.getLogger("workbench")


class _Graph(NamedTuple):
    launch: Callable[[], None]
    output_shapes: Shapes
    context: Context  # the graph has its state baked in, so nothing else may use it


class TensorRTInstance(ArrayInstance):
    gpu: int

    def __init__(
        self, config: ModelConfig, engine: Engine, profiles: Sequence[int], may_be_half: bool
    ) -> None:
        super().__init__(config)
        self._may_be_half, self._overflows = may_be_half, 0
        self.gpu, self._engine = engine.gpu, [engine]  # in a list, so that closing can drop it
        self._inputs = [spec.name for spec in engine.signature.inputs]
        self._fetches = outputs_to_fetch(config)
        self._contexts: list[Context] = []
        self._buffers: dict[str, cuda.Buffer] = {}
        self._graphs: dict[tuple[cuda.Shape, ...], _Graph] = {}
        self._owned = ExitStack()
        try:
            with cuda.on_gpu(self.gpu):
                self._allocate(engine, profiles)
                started = perf_counter()
                self._warm_up()
                graphs = self._capture_graphs(config) if config.optimization.cuda.graphs else ""
        except BaseException:
            self.close()
            raise
        self.notes = (
            f"TensorRT {library.tensorrt().__version__} runs the model on GPU {self.gpu} "
            f"({cuda.gpu_name(self.gpu)}). {engine.origin}, and warm-up took "
            f"{1000 * (perf_counter() - started):.0f} ms; no request waits for either.{graphs}",
        )

    def usual_shapes(self) -> dict[TensorSpec, cuda.Shape]:
        """Each input, with the shape that the engine is tuned for."""
        ranges = self._contexts[0].ranges
        return {spec: ranges[spec.name].usual for spec in self._engine[0].signature.inputs}

    def takes(self, inputs: Tensors) -> bool:
        """Whether the engine was built for these names and shapes."""
        shapes = {name: array.shape for name, array in inputs.items()}
        return shapes.keys() == set(self._inputs) and any(c.holds(shapes) for c in self._contexts)

    def count_cuda_graphs(self) -> int:
        return len(self._graphs)

    def gather(self, requests: Sequence[InferRequest]) -> Tensors:
        """Straight into the pinned buffers."""
        if self._ragged or self._batch_inputs or len(requests) == 1:
            return self._staged(super().gather(requests))
        first, rows = requests[0].inputs, sum([request.rows for request in requests])
        shapes = {name: (rows, *self._given(first, name).shape[1:]) for name in self._inputs}
        self._context_for(shapes)
        return {
            name: np.concatenate(
                [request.inputs[name] for request in requests], out=self._buffers[name].view(shape)
            )
            for name, shape in shapes.items()
        }

    def execute(self, inputs: Tensors) -> Tensors:
        shapes = {name: array.shape for name, array in self._staged(inputs).items()}
        with cuda.on_gpu(self.gpu):
            if graph := self._graphs.get(tuple(shapes.values())):
                graph.launch()
                output_shapes = graph.output_shapes
            else:
                output_shapes = self._enqueue(self._context_for(shapes), shapes)
            self._stream.wait()
        return {n: self._buffers[n].view(output_shapes[n]).copy() for n in self._fetches}

    def split(self, result: Tensors, requests: Sequence[InferRequest]) -> list[InferResponse]:
        responses = super().split(result, requests)
        if self._may_be_half and _non_finite(result):
            for request, response in zip(requests, responses, strict=True):
                # A request that was never queued is the server's own.
                if request.queued_ns and (names := _non_finite(response.outputs)):
                    self._log_overflow(request, names)
        return responses

    def close(self) -> None:
        # What a lost context holds cannot be freed.
        excused = [cuda.CudaError] if cuda_context.why_lost() else []
        with suppress(*excused), cuda.on_gpu(self.gpu), self._owned:
            # TensorRT frees an object's GPU memory when the last reference to it goes.
            for holder in (self._graphs, self._contexts, self._buffers, self._engine):
                holder.clear()

    def _log_overflow(self, request: InferRequest, outputs: list[str]) -> None:
        self._overflows += 1
        if self._overflows > _OVERFLOWS_LOGGED and self._overflows % 1000:
            return
        inputs = ", ".join(
            f"'{name}' {format_shape(x.shape)} from {float(x.min()):.6g} to {float(x.max()):.6g}"
            for name, x in request.inputs.items()
            if x.size
        )
        sender = f"request {brief(request.id)!r}" if request.id else "a request with no id"
        self.alert = (
            f"The engine gave NaN or infinity in {quoted(outputs)} for {sender}, with {inputs}. "
            "FP16 ends at 65504; if the engine uses it, scale the inputs or choose FP32."
        )
        _log.warning("model '%s' (%d so far): %s", request.model, self._overflows, self.alert)

    def _allocate(self, engine: Engine, profiles: Sequence[int]) -> None:
        self._stream = cuda.Stream(self._owned)
        self._scratch = cuda.allocate(engine.native.device_memory_size_v2, self._owned)
        contexts = self._contexts
        contexts += [Context(engine, index, self._stream, self._scratch) for index in profiles]
        for spec in (*engine.signature.inputs, *engine.signature.outputs):
            name, dtype = spec.name, DTYPES[spec.datatype]
            if name in self._inputs:
                capacity = max(math.prod(context.ranges[name].most) for context in contexts)
            else:
                capacity = math.ceil(max(c.output_bytes[name] for c in contexts) / dtype.itemsize)
            self._buffers[name] = cuda.Buffer(dtype, capacity, self._owned)
        for context in contexts:
            context.bind(self._buffers)

    def _warm_up(self) -> None:
        for context in self._contexts:
            self._enqueue(context, {name: each.usual for name, each in context.ranges.items()})
            self._stream.wait()

    def _capture_graphs(self, config: ModelConfig) -> str:
        """Gives a sentence on how it went. A batch that has no graph runs without one."""
        if self._contexts[0].data_dependent:
            return " CUDA graphs are off: an output's shape depends on the data."
        try:
            for profile, shapes in self._graph_shapes(config):
                if (key := tuple(shapes.values())) not in self._graphs:
                    self._graphs[key] = self._capture(profile, shapes)
        except ModelError as error:  # loops, conditions and some plugins cannot be captured
            return f" Capture stopped after {len(self._graphs)} CUDA graphs: {error}"
        if not self._graphs:
            return " CUDA graphs are off: they need inputs whose only free axis is the batch."
        return f" That includes capturing {len(self._graphs)} CUDA graphs."

    def _graph_shapes(self, config: ModelConfig) -> Iterator[tuple[int, Shapes]]:
        most = config.max_batch_size
        small = range(1, min(most, _EVERY_GRAPH_UP_TO) + 1)
        for rows in sorted({*small, *config.dynamic_batching.preferred_batch_size, most}):
            batch = (rows,) if rows else ()
            for context in self._contexts:
                least = {n: (*batch, *r.least[len(batch) :]) for n, r in context.ranges.items()}
                shapes = {n: (*batch, *r.most[len(batch) :]) for n, r in context.ranges.items()}
                if least == shapes and context.holds(shapes):
                    yield context.profile, shapes

    def _capture(self, profile: int, shapes: Shapes) -> _Graph:
        context = Context(self._engine[0], profile, self._stream, self._scratch)
        context.bind(self._buffers)
        # The first run after a change of shape does work that cannot be captured.
        output_shapes = self._enqueue(context, shapes)
        self._stream.wait()
        launch = self._stream.capture(lambda: self._enqueue(context, shapes))
        return _Graph(launch, output_shapes, context)

    def _enqueue(self, context: Context, shapes: Shapes) -> Shapes:
        context.set_shapes(shapes)
        for name, shape in shapes.items():
            self._buffers[name].upload(shape, self._stream)
        output_shapes = context.enqueue()
        for name in self._fetches:
            self._buffers[name].download(output_shapes[name], self._stream)
        return output_shapes

    def _staged(self, inputs: Tensors) -> Tensors:
        """The inputs in the pinned buffers, in the engine's order."""
        staged = {name: self._given(inputs, name) for name in self._inputs}
        if not all(self._buffers[name].holds(array) for name, array in staged.items()):
            self._context_for({name: array.shape for name, array in staged.items()})
            for name, array in staged.items():
                staged[name] = self._buffers[name].view(array.shape)
                np.copyto(staged[name], array)
        return staged

    def _given(self, inputs: Tensors, name: str) -> Array:
        if not self._buffers:
            raise ModelError("this instance has been unloaded")
        if name not in inputs:
            raise RequestError(f"input '{name}' is missing; an engine needs even optional ones")
        return inputs[name]

    def _context_for(self, shapes: Shapes) -> Context:
        for context in self._contexts:
            if context.holds(shapes):
                return context
        ranges = self._contexts[-1].ranges
        name = next(name for name, shape in shapes.items() if not ranges[name].holds(shape))
        raise RequestError(
            f"input '{name}' has the shape {format_shape(shapes[name])} in this batch, but the "
            f"engine was built for {ranges[name]}"
        )


def _non_finite(outputs: Tensors) -> list[str]:
    return [name for name, array in outputs.items() if not np.isfinite(array).all()]
