"""`:predict`, in row form (`instances`) and column form (`inputs`)."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from workbench._base.errors import RequestError
from workbench._triton.config.findings import quoted
from workbench._triton.protocol import json_pieces, json_values
from workbench._triton.protocol.json_pieces import LISTS
from workbench._triton.protocol.limits import LARGE_BYTES, Limits
from workbench._triton.protocol.v1 import values
from workbench._triton.protocol.v1.grid import Grid
from workbench._triton.tensors import MAX_AXES, Tensors, TensorSpec, format_shape

_FORMS = ("instances", "inputs")


def loads(body: bytes, limits: Limits) -> dict[str, Any]:
    """The request's fields. If its only lists are one tensor of numbers, that is a `Grid`."""
    start, end = body.find(b"["), body.rfind(b"]") + 1
    most_axes = min(MAX_AXES, limits.max_json_depth - 1)
    if 0 <= start < end and len(body) <= LARGE_BYTES and body.find(b'"', start, end) < 0:
        with suppress(RequestError):  # read whole, the error says where the mistake is
            if grid := Grid.of(body[start:end], most_axes):
                fields = json_values.loads(b"%b[]%b" % (body[:start], body[end:]), limits)
                if key := next((key for key in _FORMS if fields.get(key) == []), None):
                    return fields | {key: grid}
    return json_values.loads(body, limits, tensors=True)


def decode(specs: Sequence[TensorSpec], fields: dict[str, Any], limits: Limits) -> Tensors:
    if ("instances" in fields) == ("inputs" in fields):
        raise RequestError(
            "the request needs either 'instances', a list of rows, or 'inputs', the tensors by name"
        )
    form = "inputs" if "inputs" in fields else "instances"
    if isinstance(grid := fields[form], Grid):
        with suppress(RequestError):  # the way below takes more, and explains what it refuses
            if len(specs) == 1 and (spec := specs[0]).datatype not in ("BYTES", "BOOL"):
                limits.check_tensor(spec.name, spec.datatype, grid.shape)
                array = json_values.read_tensor(spec.name, spec.datatype, grid.shape, grid.numbers)
                return {spec.name: array}
        fields = {form: json_pieces.parse(grid.text)}
    if form == "inputs":
        return values.read_inputs(specs, fields["inputs"], limits)
    instances = fields["instances"]
    if not (isinstance(instances, LISTS) and instances):
        raise RequestError("'instances' must be a list of at least one row")
    first = next(iter(instances))
    if not isinstance(first, dict):
        return values.read_inputs(specs, instances, limits)

    def read_some(some: list[Any], start: int) -> Tensors:
        rows = [values.by_name(specs, instance) for instance in some]
        named = columns("instances", values.by_name(specs, first), rows, start)
        return values.read_inputs(specs, named, limits)

    return values.read_rows(instances, read_some, limits)


def columns(
    field: str, first: Mapping[str, Any], rows: Sequence[Any], start: int
) -> dict[str, list[Any]]:
    """`first` is the request's first row, and `rows` are those from `start` on."""
    names = first.keys()
    for index, row in enumerate(rows, start):
        if row.keys() != names:
            raise RequestError(
                f"{field}[{index}] has {quoted(row):.200}, but {field}[0] has "
                f"{quoted(names):.200}; give each the same inputs"
            )
    return {name: [row[name] for row in rows] for name in names}


def encode_columns(outputs: Tensors) -> dict[str, Any]:
    written = values.write_all(outputs)
    return {"outputs": next(iter(written.values())) if len(written) == 1 else written}


def encode_rows(outputs: Tensors) -> dict[str, Any]:
    firsts = {array.shape[:1] for array in outputs.values()}
    if len(firsts) > 1 or () in firsts:
        shapes = ", ".join(f"'{name}' {format_shape(a.shape)}" for name, a in outputs.items())
        raise RequestError(
            f"the outputs do not divide into rows: {shapes}. Send 'inputs' in place of 'instances'"
        )
    if len(outputs) == 1:
        return {"predictions": values.write(*next(iter(outputs.items())))}

    def write(some: slice) -> object:
        written = [values.rows_of(name, array[some]) for name, array in outputs.items()]
        return [dict(zip(outputs, row, strict=True)) for row in zip(*written, strict=True)]

    count = max(map(len, outputs.values()), default=0)
    elements = sum(array.size for array in outputs.values())
    return {"predictions": json_values.write_rows(count, elements, write)}
