"""Hooks that a PyTorch module has only while it is traced."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


@contextmanager
def plain_attention(module: Any) -> Iterator[None]:
    """Have PyTorch's transformer layers give their usual answers without their short cuts.

    They choose those by a mask's values, and ONNX lacks the fused operators. A function mode turns
    most of them off, for this thread alone.
    """
    import torch

    with ExitStack() as hooks, torch.overrides.BaseTorchFunctionMode():
        for each in module.modules():
            if isinstance(each, torch.nn.TransformerDecoder):
                hook = partial(_without_guess, "tgt_is_causal", 6)
                hooks.enter_context(each.register_forward_pre_hook(hook, with_kwargs=True))
            elif isinstance(each, torch.nn.TransformerEncoder):
                hook = partial(_without_guess, "is_causal", 3)
                hooks.enter_context(each.register_forward_pre_hook(hook, with_kwargs=True))
                if each.use_nested_tensor:
                    last = each.layers[-1]
                    hooks.enter_context(last.register_forward_hook(_as_nested, with_kwargs=True))
        yield


def _without_guess(hint: str, position: int, module: Any, args: Any, kwargs: Any) -> Any:
    """Without the hint, a trace would keep whether the example's mask happened to be causal."""
    return args, kwargs if len(args) > position else {**kwargs, hint: bool(kwargs.get(hint))}


def _as_nested(layer: Any, args: Any, kwargs: Any, output: Any) -> Any:
    """Nested tensors leave zeros at the padding, and are used if all of it is on the right."""
    if kwargs.get("src_key_padding_mask") is None or kwargs.get("src_mask") is not None:
        return output
    padding = kwargs["src_key_padding_mask"] != 0
    gaps = (padding[..., :-1] & ~padding[..., 1:]).sum()
    return output.masked_fill((padding & (gaps == 0)).unsqueeze(-1), 0)


@contextmanager
def size_checks(
    module: Any, names: Sequence[str], sizes: Sequence[tuple[str, int, int]]
) -> Iterator[None]:
    """Have the trace refuse any size but these, each given after its input's name and its axis."""
    import torch

    def checked(tensor: torch.Tensor, axis: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
        if tensor.size(int(axis)) != int(size):
            raise ValueError(
                f"axis {int(axis)} must have the size {int(size)}, as the trace of this module "
                "holds for no other; add what torch.export.export gives, or serve it as a function"
            )
        return tensor

    script = torch.jit.script(checked)  # a trace keeps a script's branches

    def check(module: Any, args: Any, kwargs: Any) -> Any:
        tensors = dict(zip(names, args, strict=False)) | kwargs
        for name, axis, size in sizes:
            tensors[name] = script(tensors[name], torch.tensor(axis), torch.tensor(size))
        return tuple(tensors.pop(name) for name in names[: len(args)]), tensors

    with module.register_forward_pre_hook(check, with_kwargs=True):
        yield


@contextmanager
def free_unflatten() -> Iterator[None]:
    """PyTorch's own ONNX for unflatten, which its attention calls, keeps the example's sizes."""
    import torch
    from torch.onnx import symbolic_helper, symbolic_opset13

    def unflatten(graph: Any, tensor: Any, axis: Any, sizes: Any) -> Any:
        result = symbolic_opset13.unflatten(graph, tensor, axis, sizes)
        rank = symbolic_helper._get_tensor_rank(graph.original_node.output())
        return result.setType(tensor.type().with_sizes([None] * rank))

    torch.onnx.register_custom_op_symbolic("aten::unflatten", unflatten, 13)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::unflatten", 13)
