"""Finds what a trace of a PyTorch module would lose: the choices that its Python code makes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_VALUE_READERS = "__bool__ __int__ __float__ __index__ __array__ item tolist numpy"
_SHAPE_READERS = ("size", "numel", "__len__")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass
class Choices:
    readers: list[str] = field(default_factory=list)  # the methods that read the inputs' values
    # Each size that was compared with a number, and that number.
    comparisons: set[tuple[int, int]] = field(default_factory=set)


def choices_in(module: Any, tensors: tuple[Any, ...]) -> Choices:
    """Watch one call under the tracer.

    There a size is a tensor, so its comparisons can be seen. And transformers, which looks at a
    mask's values to save work, does not do so there.
    """
    import torch
    from torch.utils._pytree import tree_leaves

    choices, readers = Choices(), _VALUE_READERS.split()
    from_input: dict[int, Any] = {}  # it holds the tensors, so that no id is used again

    class Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name, given = getattr(function, "__name__", ""), tree_leaves((args, kwargs))
            result = function(*args, **(kwargs or {}))
            if not any(id(each) in from_input for each in given):
                if name.strip("_") in _COMPARISONS and len(args) == 2:
                    size, number = args
                    if type(number) is int and size.dtype == torch.int64 and not size.ndim:
                        choices.comparisons.add((int(size), number))
            elif name in readers:
                choices.readers.append(name)
            elif name not in _SHAPE_READERS and not isinstance(result, torch.Size):
                made = args[:1] if name == "__setitem__" else tree_leaves(result)
                from_input.update({id(each): each for each in made if torch.is_tensor(each)})
            return result

    def watched(*inputs: Any) -> Any:
        from_input.update({id(each): each for each in inputs})
        with Watcher():
            return module(*inputs)

    torch.jit.trace(as_module(watched, module), tensors, strict=False, check_trace=False)
    return choices


def as_module(call: Callable[..., Any], *owners: Any) -> Any:
    """A module that runs `call`. `owners` are the modules that hold its weights."""
    import torch

    class Wrapper(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.owners = torch.nn.ModuleList(owners)

        def forward(self, *inputs: Any) -> Any:
            return call(*inputs)

    return Wrapper().eval()
