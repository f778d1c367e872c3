"""Give a new model the tensor names that the clients of the old one already use."""

from collections.abc import Sequence, Set
from dataclasses import replace

from workbench._base.errors import LoadError
from workbench._triton.tensors import Signature, TensorSpec, format_shape, shape_fits


def keep_names(own: Signature, chosen: Set[str], served: Signature) -> Signature:
    """`own` with the names of the `served` tensors that correspond to its own."""
    return Signature(
        _renamed("input", own.inputs, chosen, served.inputs),
        _renamed("output", own.outputs, chosen, served.outputs),
    )


def describe_tensors(tensors: Sequence[TensorSpec]) -> str:
    return ", ".join(
        f"'{tensor.name}' {tensor.datatype} {format_shape(tensor.shape or ())}"
        for tensor in tensors
    )


def _renamed(
    side: str, own: Sequence[TensorSpec], chosen: Set[str], served: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...]:
    served_names = {tensor.name for tensor in served}
    if served_names <= {tensor.name for tensor in own}:
        return tuple(own)
    # Only a chosen name is evidence: one more hidden layer makes dense_2 a different output.
    settled = served_names & chosen & {tensor.name for tensor in own}
    free = [tensor for tensor in own if tensor.name not in settled]
    wanted = [tensor for tensor in served if tensor.name not in settled]
    names: dict[str, str] = {}
    for target in wanted:
        # With one on each side they correspond, and a later check names any difference.
        fits = free if len(free) == len(wanted) == 1 else [t for t in free if _fits(t, target)]
        if len(fits) != 1 or fits[0].name in names:
            raise LoadError(
                f"cannot tell which {side} of the model is {describe_tensors([target])}: it has "
                f"{describe_tensors(own)}. Name its {side} layers after the served tensors"
            )
        names[fits[0].name] = target.name
    for tensor in free:
        if tensor.name not in names and tensor.name in served_names:
            names[tensor.name] = f"{tensor.name}_unused"
    return tuple(replace(tensor, name=names.get(tensor.name, tensor.name)) for tensor in own)


def _fits(own: TensorSpec, served: TensorSpec) -> bool:
    if own.datatype != served.datatype:
        return False
    return own.shape is None or served.shape is None or shape_fits(served.shape, own.shape)
