"""Finds what a trace of a PyTorch module would lose: the choices that its Python code makes.

Under the tracer a size is a tensor, so it can be followed as the inputs' values can. Any call that
turns either into a Python object is a choice, unless it is known to be harmless. A branch on sizes
is replayed for other sizes, to find those at which it goes the other way.
"""

import ast
import inspect
import linecache
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

_HARMLESS = {"dim", "ndim", "ndimension", "dtype", "device", "layout", "type", "result_type"}
_HARMLESS |= {"get_device", "element_size", "itemsize", "requires_grad", "grad_fn", "_version"}
_HARMLESS |= {"_nested_tensor_from_mask_left_aligned"}  # see `plain_attention`
_SIZES = ("size", "shape", "numel", "nelement", "__len__")
_HIDDEN_SIZES = ("stride", "nbytes", "is_same_size", "unbind", "split")
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")  # a list becomes a constant
_SELECTORS = ("nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount")
_TAKE_SIZES = ("arange", "zeros", "ones", "new_zeros", "new_ones", "narrow", "repeat", "topk")
_SCRIPT_CALLS = ("prim::CallFunction", "prim::CallMethod", "prim::TupleUnpack", "prim::ListUnpack")
_PLUMBING = (__name__, "torch._tensor", "torch.overrides")
_LIBRARIES = ("torch.", "transformers.", "workbench.")  # whose code is written to be traced
_RNN_CHECKS = ("get_expected_hidden_size", "get_expected_cell_size", "check_hidden_size")
_REPLAYED_SIZES, _MAX_TURNS = 1 << 16, 4


class _Formula(NamedTuple):
    """How a tensor follows from `sizes`. `replay(size, others)` computes it for other sizes."""

    sizes: frozenset[int]
    replay: Callable[[int, Any], Any] | None  # None if an array went into it: arange(n).max()


class Choices:
    """What one call read. `limits` has each free size of the inputs, and how far tests take it."""

    def __init__(self, limits: dict[int, int]) -> None:
        self.readers: list[str] = []  # the methods that read the inputs' values
        self.turns: set[tuple[int, int]] = set()  # a size, and one that takes another branch
        # By line of code, the sizes behind any other choice, such as one made with len() or int().
        self.hidden = defaultdict[str, set[int]](set)
        # By line too, the other sizes that can turn a branch, such as an inner tensor's length.
        self.inner = defaultdict[str, set[int]](set)
        self.sizes = defaultdict[str, set[int]](set)  # and those behind any choice at all
        self._limits = limits
        self._looks_untraced = self._has_asked = False  # to and by code that asks if it is traced
        self._seen: dict[int, Any] = {}  # by id(), as are the next three; it keeps the ids in use
        self._from_input: set[int] = set()
        self._formulas: dict[int, _Formula] = {}
        self._counts: dict[int, set[int]] = {}  # its sizes that depend on values, as nonzero's does
        self._branches: list[tuple[str, _Formula]] = []
        self._numbers = {1 << power for power in range(40)}  # sizes to replay beside the small ones

    def _see(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        given, made = _tensors((args, kwargs)), _tensors(result)
        if name == "__setitem__" or (made and given and made[0] is given[0] and name[-1] == "_"):
            made = _tensors((given[0], given[0]._base))  # writing to a view changes its base
        unseen = [each for each in given if id(each) not in self._seen]
        self._from_input.update(map(id, filter(_is_from_script, unseen)))
        self._seen |= {id(each): each for each in given + made}
        if name in _SIZES:
            self._note_sizes(name, given[0], made)
            return
        if name in _HIDDEN_SIZES:
            sizes = _sizes_behind(name, args, kwargs, result)
            if not self._counts.get(id(given[0]), set()).isdisjoint(sizes):
                self.readers.append(name)
            self._hide(sizes)
            is_read = False
        elif made:  # the tracer takes both of these for constants
            is_listed = name in _CONSTRUCTORS and any(isinstance(a, list | tuple) for a in args)
            is_read = is_listed or name == "data"
        else:
            is_flag = name.startswith(("is_", "_is_")) and name != "is_nonzero"
            is_read = not (result is None or is_flag or name in _HARMLESS or _is_message(result))
        if self._from_input.isdisjoint(map(id, given)):
            self._follow_sizes(name, given, made, is_read)
        elif is_read:
            # A check of values may be lost if its author hid it from the tracer.
            if not (_is_rnn_check() or (self._looks_untraced and _is_check())):
                self.readers.append(name)
        else:
            self._from_input.update(map(id, made))
            self._follow_counts(name, args, given, made)

    def _note_sizes(self, name: str, source: Any, sizes: list[Any]) -> None:
        counts = self._counts.get(id(source), set())
        for each in sizes:
            if int(each) in counts or (counts and name in ("numel", "nelement")):
                self._from_input.add(id(each))
            else:
                self._formulas[id(each)] = _size_formula(int(each))

    def _follow_sizes(self, name: str, given: list[Any], made: list[Any], is_read: bool) -> None:
        formulas = [self._formulas[id(each)] for each in given if id(each) in self._formulas]
        if not formulas:
            return
        sizes = frozenset[int]().union(*(each.sizes for each in formulas))
        is_branch = name == "__bool__" or (name == "item" and str(given[0].dtype) == "torch.bool")
        if is_read and _is_check():
            return
        if is_branch and formulas[0].replay:
            self.sizes[_line()].update(sizes)
            self._branches.append((_line(), formulas[0]))
        elif is_read:
            self._hide(sizes)
        self._formulas |= {id(each): _Formula(sizes, None) for each in made}

    def _follow_counts(self, name: str, args: Any, given: list[Any], made: list[Any]) -> None:
        """A size is taken for a count if no other argument explains it."""
        counts = {size for each in given for size in self._counts.get(id(each), ())}
        is_new = self._is_sized_by_values(name, args)
        if counts or is_new:
            others = {int(size) for each in given for size in each.shape}
            others |= {each for each in _leaves(args) if isinstance(each, int)}
            for each in made:
                shape = set(map(int, each.shape))
                self._counts[id(each)] = shape - (others - counts) or (shape if is_new else set())

    def _is_sized_by_values(self, name: str, args: Any) -> bool:
        import torch

        values = [each for each in _tensors(args) if id(each) in self._from_input]
        if name == "__getitem__" and any(each.dtype == torch.bool for each in _tensors(args[1:])):
            return any(each.dtype == torch.bool for each in values)
        if name == "__getitem__" or name in _TAKE_SIZES:
            return any(not each.ndim for each in values if each is not args[0] or name == "arange")
        if name == "repeat_interleave":
            return any(each is not args[0] for each in values)
        return name in _SELECTORS or (name == "where" and len(args) == 1)

    def _replay_of(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The call as a function of one size, if it takes only sizes and numbers."""
        formulas = [self._formulas.get(id(each)) for each in args]
        if (
            any(each.ndim for each in _tensors(args))
            or len(_tensors((args, kwargs))) > sum(hasattr(each, "ndim") for each in args)
            or not any(formulas)
            or any(formula and not formula.replay for formula in formulas)
        ):
            return None
        numbers = (each for each in args if isinstance(each, int | float) and 0 < each < 1 << 40)
        self._numbers.update(map(int, numbers))
        replays = [formula and formula.replay for formula in formulas]

        def replay(size: int, others: Any) -> Any:
            pairs = zip(replays, args, strict=True)
            return function(*(each(size, others) if each else arg for each, arg in pairs), **kwargs)

        return replay

    def _hide(self, sizes: Iterable[int]) -> None:
        for size in () if _is_check() else sizes:
            self.hidden[_line()].add(size)
            self.sizes[_line()].add(size)

    def _pretends(self, frame: Any) -> bool:
        """Whether to tell this code, which has asked, that it is not being traced."""
        if frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            return False
        self._has_asked = True
        return self._looks_untraced

    def _find_turns(self) -> None:
        import torch

        near = {number + step for number in self._numbers for step in (0, 1)}
        others = torch.tensor(sorted({*range(1, _REPLAYED_SIZES), *near}))
        for line, (sizes, replay) in self._branches:
            turns = None
            with suppress(Exception):  # not every function takes an array in place of a number
                turns = {(size, n) for size in sizes for n in _turns(replay, size, others)}
            # With no turn, it may still take two sizes to change at once.
            is_known = turns is not None and (turns or len(sizes) == 1)
            if not is_known:
                self.hidden[line].update(sizes)
            for size, other in turns or ():
                if size not in self._limits:
                    if other > 1 and size + other > 3:  # the shortest input gives it a size of 1
                        self.inner[line].add(size)
                elif other <= max(size + 1, self._limits[size]):
                    self.turns.add((size, other))
                else:
                    self.hidden[line].update(sizes)


def choices_in(module: Any, tensors: tuple[Any, ...], limits: dict[int, int]) -> Choices:
    """Watch one call under the tracer.

    There transformers, which looks at a mask's values to save work, does not do so. Other code
    that asks whether it is traced, or whether a size is an int, is watched with each answer.
    """
    import torch

    choices = Choices(limits)
    is_tracing = torch._C._is_tracing

    class Size(torch.Tensor):  # type: ignore[misc]
        """A tensor hashes by identity, so as a key it finds nothing that the number would."""

        __torch_function__ = torch._C._disabled_torch_function_impl

        def __hash__(self) -> int:
            choices._hide(choices._formulas[id(self)].sizes)
            return id(self)

        @property  # type: ignore[misc]
        def __class__(self) -> type:  # which isinstance reads
            return int if choices._pretends(sys._getframe(1)) else Size

    class Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            result = function(*args, **kwargs)
            replay = choices._replay_of(function, args, kwargs)
            named = function.__self__ if function.__name__ == "__get__" else function
            choices._see(getattr(named, "__name__", ""), args, kwargs, result)
            for each in _tensors(result):
                if (formula := choices._formulas.get(id(each))) and not each.ndim:
                    choices._formulas[id(each)] = formula._replace(replay=formula.replay or replay)
                    if type(each) is not Size:
                        each.__class__ = Size
            return result

    def watched(*inputs: Any) -> Any:
        choices._from_input.update(map(id, inputs))
        choices._seen |= {id(each): each for each in inputs}
        with Watcher(), mock.patch.object(torch._C, "_is_tracing", seems_traced):
            return module(*inputs)

    def seems_traced() -> bool:
        return is_tracing() and not choices._pretends(sys._getframe(2))  # past torch.jit's

    for choices._looks_untraced in (False, True):
        if choices._has_asked == choices._looks_untraced:
            copies = tuple(each.clone() for each in tensors)
            torch.jit.trace(as_module(watched, module), copies, strict=False, check_trace=False)
    choices._find_turns()
    return choices


def _size_formula(own: int) -> _Formula:
    def replay(size: int, others: Any) -> Any:
        return others.clone() if size == own else others.new_full(others.shape, own)

    return _Formula(frozenset([own]), replay)


def _turns(replay: Any, size: int, others: Any) -> list[int]:
    """The first few sizes that lie next to a change of branch, on the side not taken."""
    taken = replay(size, others.new_tensor([size])).bool()
    differs = (replay(size, others).bool() != taken).reshape(others.shape)
    changes = (differs[1:] != differs[:-1]).nonzero().flatten()[:_MAX_TURNS]
    return list(others[changes + differs[changes + 1]].tolist())


def _sizes_behind(name: str, args: Any, kwargs: Any, result: Any) -> list[int]:
    """The number of pieces that a tensor is cut into is a Python number too."""
    if name == "split":
        is_even = len(args) > 1 and isinstance(args[1], int)
        return [int(args[0].shape[kwargs.get("dim", (*args, 0)[2])])] if is_even else []
    if name == "is_same_size":
        return [int(size) for each in args for size in each.shape]
    return [len(result)] if name == "unbind" else list(map(int, _leaves(result)))


def _is_from_script(tensor: Any) -> bool:
    """The calls inside TorchScript cannot be watched, so its results count as the inputs do."""
    import torch

    if tensor.requires_grad:  # a weight
        return False
    return torch._C._get_value_trace(tensor).node().kind() in _SCRIPT_CALLS


def _is_message(result: Any) -> bool:
    """Libraries format the text of an error before they know whether to raise it."""
    caller = _caller()[0].f_globals.get("__name__", "") if isinstance(result, str) else ""
    return bool(caller.startswith(("torch.", "transformers.")))


def _is_rnn_check() -> bool:
    """For packed sequences, the batch size that these check is a value."""
    return _caller()[0].f_code.co_name in _RNN_CHECKS


def _is_check() -> bool:
    """Whether the module's code is at a condition that can only raise an error."""
    frame, line = _caller()
    return line in _checks_in("".join(linecache.getlines(frame.f_code.co_filename)))


@lru_cache(maxsize=32)
def _checks_in(source: str) -> set[int]:
    """The lines of each `assert`, and of each `if` that only raises, outside any `try`."""
    lines: set[int] = set()
    with suppress(SyntaxError):
        nodes: list[ast.AST] = [ast.parse(source)]
        for node in nodes:
            if isinstance(node, ast.Assert) or (
                isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
            ):
                lines.update(range(node.test.lineno, (node.test.end_lineno or 0) + 1))
            if not isinstance(node, ast.Try):
                nodes += ast.iter_child_nodes(node)
    return lines


def _caller() -> tuple[Any, int]:
    frames = traceback.walk_stack(inspect.currentframe())
    return next(each for each in frames if each[0].f_globals.get("__name__") not in _PLUMBING)


def _line() -> str:
    frame, line = _caller()
    return f"line {line} of {Path(frame.f_code.co_filename).name}"


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, dict):
        value = list(value.values())
    is_nested = isinstance(value, list | tuple)
    return [leaf for each in value for leaf in _leaves(each)] if is_nested else [value]


def _tensors(value: Any) -> list[Any]:
    import torch

    return list(filter(torch.is_tensor, _leaves(value)))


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
