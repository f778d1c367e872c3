"""Finds what a trace of a PyTorch module would lose: the choices that its Python code makes."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

_VALUE_READERS = "__bool__ __int__ __float__ __index__ __array__ item tolist numpy"
_SHAPE_READERS = ("size", "numel")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "mod", "remainder")
_PLUMBING = (__name__, "torch._tensor", "torch.overrides")


class Choices:
    """What one call read. `can_try` says whether a size's comparison with a number is testable."""

    def __init__(self, can_try: Callable[[int, int], bool]) -> None:
        self.readers: list[str] = []  # the methods that read the inputs' values
        self.comparisons: set[tuple[int, int]] = set()  # each size, and what it was compared with
        # By line of code, the sizes behind any other choice, such as one made with len() or int().
        self.hidden = defaultdict[str, set[int]](set)
        self._can_try = can_try
        self._from_input: set[Any] = set()  # tensors hash by identity
        self._from_sizes: dict[Any, set[int]] = {}  # the sizes that each other tensor comes from
        self._from_arrays: set[Any] = set()  # those like arange(length).max(), which are no sizes

    def _see(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        import torch
        from torch.utils._pytree import tree_leaves

        is_shape = isinstance(result, torch.Size)
        gives = args[:1] if name == "__setitem__" else list(result) if is_shape else result
        given, made = (
            list(filter(torch.is_tensor, tree_leaves(each))) for each in ((args, kwargs), gives)
        )
        if name == "__len__":
            self._hide([int(result)])
        elif is_shape or name in _SHAPE_READERS:
            self._from_sizes.update({each: {int(each)} for each in made})
        elif self._from_input.isdisjoint(given):
            self._follow_sizes(name, args, given, made)
        elif name in _VALUE_READERS.split():
            self.readers.append(name)
        else:
            self._from_input.update(made)

    def _follow_sizes(self, name: str, args: Any, given: list[Any], made: list[Any]) -> None:
        if not (sizes := {size for each in given for size in self._from_sizes.get(each, ())}):
            return
        is_plain = not any(each.ndim or each in self._from_arrays for each in given)
        if name in _VALUE_READERS.split() and not (name == "__bool__" and is_plain):
            self._hide(sizes)
        elif name.strip("_") in _COMPARISONS and is_plain and made and len(args) == 2:
            size, number = (int(np.nan_to_num(float(each))) for each in args)
            if len(given) == 2:  # of two sizes, it is the smaller that can grow past the other
                size, number = sorted((size, number))
            if self._can_try(size, number):
                self.comparisons.add((size, number))
            else:
                self._hide(sizes)
        self._from_sizes.update(dict.fromkeys(made, sizes))
        self._from_arrays.update(() if is_plain else made)

    def _hide(self, sizes: Iterable[int]) -> None:
        for frame, line in traceback.walk_stack(None):
            if frame.f_globals.get("__name__") not in _PLUMBING:
                self.hidden[f"line {line} of {Path(frame.f_code.co_filename).name}"].update(sizes)
                return


def choices_in(
    module: Any, tensors: tuple[Any, ...], can_try: Callable[[int, int], bool]
) -> Choices:
    """Watch one call under the tracer.

    There a size is a tensor, so its uses can be seen. And transformers, which looks at a mask's
    values to save work, does not do so there.
    """
    import torch

    choices = Choices(can_try)

    class Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = function(*args, **(kwargs or {}))
            choices._see(getattr(function, "__name__", ""), args, kwargs, result)
            return result

    def watched(*inputs: Any) -> Any:
        choices._from_input.update(inputs)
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
