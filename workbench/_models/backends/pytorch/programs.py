"""The kinds of PyTorch file, each as a function from tensors by position to tensors by position."""

import warnings
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from workbench._base.errors import LoadError
from workbench._models.backends.bindings import Binding
from workbench._triton.tensors import DTYPES, Signature

_DATATYPES = {f"torch.{dtype.name}": name for name, dtype in DTYPES.items()}
_EXPORT = "save it with torch.export.save, or as TorchScript with torch.jit.save"


class Program(ABC):
    """`device` is None when the program is opened only to be described."""

    @abstractmethod
    def __init__(self, file: Path, device: str | None) -> None: ...

    @abstractmethod
    def signature(self) -> Signature:
        """Its tensors are `Binding`s."""

    @abstractmethod
    def __call__(self, arguments: dict[int, Any]) -> Any:
        """Gives a tensor, or tensors in tuples, lists and dicts."""

    def keeps_state(self) -> bool:
        """Whether a call changes its buffers or attributes, as far as the file shows."""
        return False


class Script(Program):
    def __init__(self, file: Path, device: str | None) -> None:
        import torch

        self._module = torch.jit.load(file, map_location=device or "cpu").eval()
        self._schema = self._module.forward.schema
        self._names = [argument.name for argument in self._schema.arguments[1:]]

    def signature(self) -> Signature:
        inputs = [
            _script_binding(f"INPUT__{index}", argument.type, argument.name, argument)
            for index, argument in enumerate(self._schema.arguments[1:])
        ]
        returned = list(_flat_types(self._schema.returns[0].type))
        outputs = [_script_binding(f"OUTPUT__{index}", kind) for index, kind in enumerate(returned)]
        if any(binding.many for binding in outputs):
            outputs = [Binding("OUTPUT__0", "", None, many=True)]
        return Signature(tuple(inputs), tuple(outputs))

    def __call__(self, arguments: dict[int, Any]) -> Any:
        return self._module(**{self._names[index]: value for index, value in arguments.items()})

    def keeps_state(self) -> bool:
        import torch

        # Freezing makes a constant of each attribute that no call changes in `eval` mode.
        try:
            with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
                graph = torch.jit.freeze(self._module, optimize_numerics=False).graph
        except RuntimeError:  # not every module can be frozen
            return False
        return any(graph.findAllNodes(kind) for kind in ("prim::GetAttr", "prim::SetAttr"))


class Exported(Program):
    """What `torch.export.save` writes."""

    def __init__(self, file: Path, device: str | None) -> None:
        import torch
        from torch.export.passes import move_to_device_pass

        with file.open("rb") as opened:
            self._program = torch.export.load(opened)
        if device:
            self._module = move_to_device_pass(self._program, device).module()
        self._tree = self._program.call_spec.in_spec

    def signature(self) -> Signature:
        program, described = self._program, self._program.graph_signature
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        bare = _tree_signature(self._tree, program.call_spec.out_spec)

        def filled(
            bindings: Sequence[Any], names: Sequence[Any], named: bool
        ) -> tuple[Binding, ...]:
            return tuple(
                _with_value(binding, values.get(name), (name,) if named else ())
                for binding, name in zip(bindings, names, strict=True)
            )

        return Signature(
            filled(bare.inputs, described.user_inputs, named=True),
            filled(bare.outputs, described.user_outputs, named=False),
        )

    def __call__(self, arguments: dict[int, Any]) -> Any:
        positional, keywords = self._tree.unflatten(_in_order(arguments))
        return self._module(*positional, **keywords)

    def keeps_state(self) -> bool:
        described = self._program.graph_signature
        held = {*described.inputs_to_buffers, *described.inputs_to_parameters}
        for node in self._program.graph.nodes:
            arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
            for argument, value in zip(arguments, node.args, strict=False):
                if argument.alias_info and getattr(value, "name", None) in held:
                    if argument.alias_info.is_write:
                        return True
                    held.add(node.name)  # a view of it
        return bool(described.buffers_to_mutate)


class Compiled(Program):
    """An AOTInductor package, which runs only on the kind of device that it was compiled for."""

    def __init__(self, file: Path, device: str | None) -> None:
        from torch._inductor.package import load_package

        kind, _, index = (device or "").partition(":")
        # One thread calls it, and its own synchronisation cannot be captured in a CUDA graph.
        package = load_package(file, run_single_threaded=True, device_index=int(index or -1))
        built_for = package.get_metadata()["AOTI_DEVICE_KEY"]
        if kind and kind != built_for:
            wanted = "KIND_CPU" if built_for == "cpu" else "KIND_GPU"
            raise LoadError(
                f"{file} was compiled for {built_for}; write kind: {wanted} in instance_group, or "
                f"compile it again for {kind}"
            )
        self._loader = package.loader

    def signature(self) -> Signature:
        from torch.utils._pytree import treespec_loads

        return _tree_signature(*map(treespec_loads, self._loader.get_call_spec()))

    def __call__(self, arguments: dict[int, Any]) -> Any:
        return self._loader.boxed_run(_in_order(arguments))


def kind_of(file: Path) -> type[Program]:
    """By its content, since all of them are often called .pt."""
    if not file.is_file():
        raise LoadError(f"{file} is missing; put the PyTorch model there")
    try:
        with zipfile.ZipFile(file) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise LoadError(f"{file} is cut short or is not a PyTorch program; {_EXPORT}") from None
    if "constants.pkl" in names:
        return Script
    if "data.pkl" in names:
        raise LoadError(f"{file} is from torch.save, so it lacks the model's code; {_EXPORT}")
    return Compiled if any(name.startswith("data/aotinductor/") for name in names) else Exported


def open_program(file: Path, device: str | None) -> Program:
    kind = kind_of(file)
    try:
        return kind(file, device)
    except LoadError:
        raise
    except Exception as error:  # PyTorch's errors share no other base class
        raise LoadError(f"PyTorch cannot load {file}: {cause_of(error)}") from error


def cause_of(error: Exception) -> str:
    """TorchScript puts the cause last, below a traceback of the model's code."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1] if "Traceback of TorchScript" in str(error) else " ".join(lines[:3])


def _flat_types(kind: Any) -> Iterator[Any]:
    if kind.kind() == "TupleType":
        for element in kind.elements():
            yield from _flat_types(element)
    else:
        yield kind


def _script_binding(name: str, kind: Any, alias: str = "", argument: Any = None) -> Binding:
    written = kind.annotation_str
    return Binding(
        name,
        "BYTES" if written == "List[str]" else "",
        None,
        optional=bool(argument and argument.has_default_value()),
        aliases=(alias,) if alias else (),
        many=written.startswith(("Dict[str,", "List[Tensor")),
    )


def _tree_signature(inputs: Any, outputs: Any) -> Signature:
    """With Triton's second name for each tensor, such as ARGS[0] or RESULT[scores]."""
    from torch.utils._pytree import tree_flatten_with_path

    def bindings(side: str, tree: Any, roots: Sequence[str]) -> Iterator[Binding]:
        numbers = tree.unflatten(range(tree.num_leaves))
        parts = zip(roots, numbers if len(roots) > 1 else [numbers], strict=True)
        for root, part in parts:
            for path, number in tree_flatten_with_path(part)[0]:
                keys = [astuple(step)[0] for step in path]
                aliases = (root + "".join(f"[{key}]" for key in keys), *map(str, keys[-1:]))
                yield Binding(f"{side}__{number}", "", None, aliases=aliases)

    return Signature(
        tuple(bindings("INPUT", inputs, ["ARGS", "KWARGS"])),
        tuple(bindings("OUTPUT", outputs, ["RESULT"])),
    )


def _with_value(binding: Binding, value: Any, aliases: tuple[str, ...]) -> Binding:
    if not hasattr(value, "dtype"):
        raise LoadError(f"{binding.aliases[0]} is not a tensor; export the model with tensors only")
    return replace(
        binding,
        datatype=_DATATYPES.get(str(value.dtype), str(value.dtype)),
        shape=tuple(size if isinstance(size, int) else -1 for size in value.shape),
        aliases=(*binding.aliases, *aliases),
    )


def _in_order(arguments: dict[int, Any]) -> list[Any]:
    return [arguments[index] for index in sorted(arguments)]
