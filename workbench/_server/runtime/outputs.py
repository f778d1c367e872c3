"""The outputs that a request named, as tensors or as ranked classes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench._base.errors import RequestError
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.tensors import Array


@dataclass(frozen=True)
class OutputSelection:
    class_counts: dict[str, int]  # 0 asks for the tensor itself
    batched: bool

    @classmethod
    def of(cls, request: InferRequest, contract: Contract) -> "OutputSelection | None":
        """None if the request asks for just what the model gives."""
        counts = {}
        for name, parameters in request.outputs.items():
            count = parameters.get("classification", 0)
            if type(count) is not int or count < 0:
                raise RequestError(
                    f"classification for output '{name}' must be a count of classes, got {count!r}"
                )
            if count and (datatype := contract.outputs[name].datatype) in ("BYTES", "BOOL"):
                raise RequestError(
                    f"classification needs numbers to rank, but output '{name}' is {datatype}"
                )
            counts[name] = count
        if len(counts) == len(contract.outputs) and not any(counts.values()):
            return None
        return cls(counts, contract.max_batch_size > 0)

    def send(
        self,
        respond: Callable[[InferResponse], None],
        labels: Mapping[str, Sequence[str]],
        response: InferResponse,
    ) -> None:
        given = response.outputs
        outputs = {
            name: self._classes(given[name], count, labels.get(name, ())) if count else given[name]
            for name, count in self.class_counts.items()
            if name in given
        }
        respond(replace(response, outputs=outputs))

    def _classes(self, scores: Array, count: int, labels: Sequence[str]) -> Array:
        """`score:index:label` for the best `count` of each row."""
        score_format = "d" if scores.dtype.kind in "iu" else "f"
        rows = []
        for row in scores if self.batched else [scores]:
            flat = np.ravel(row)
            ranked = []
            for index in np.argsort(-flat.astype(np.float64), kind="stable")[:count]:
                label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
                ranked.append(f"{flat[index].item():{score_format}}:{index}{label}".encode())
            rows.append(ranked)
        return np.array(rows if self.batched else rows[0], dtype=object)
