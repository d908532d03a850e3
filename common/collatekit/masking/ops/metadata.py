"""Questions about a tensor, and its ties to autograd. Sizes are answered per sample."""

from typing import Any

import torch
from torch import Tensor

from ..axes import has_batch, is_ragged
from ..dispatch import untracked
from ..extent import find, substitute
from ..forward_pass import current_pass
from ..table import READS_NO_VALUES, RUNS_MODEL_CODE, Func, UnsupportedOperation, rule
from ..tensor import PerSample, Ragged, axes_of, shape_of, with_axes, with_safe_padding


@rule(
    "dtype device layout ndim dim ndimension is_floating_point is_complex is_contiguous is_cpu "
    "is_cuda is_mps is_xpu is_meta is_nested is_sparse is_quantized get_device element_size "
    "requires_grad requires_grad_ grad grad_fn is_leaf retain_grad retains_grad",
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)
def same_for_every_sample(func: Func, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


@rule("shape size")
def size(func: Func, input: Tensor, dim: int | None = None) -> Any:
    shape = shape_of(input)
    if dim is not None:
        return shape[dim]
    # Only a real Size is a shape to torch.FloatTensor(), which takes any other tuple for data.
    return shape if is_ragged(*axes_of(input)) else torch.Size(shape)


@rule("__len__")
def length(func: Func, input: Tensor) -> int:
    if has_batch(*axes_of(input)[:1]):
        current_pass().may_know_batch_size = True
    return int(shape_of(input)[0]) if input.dim() else func(input)


@rule("numel nelement")
def numel(func: Func, input: Tensor) -> Any:
    return shape_of(input).numel()


@rule("__repr__ __format__")
def text(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> str:
    if isinstance(input, PerSample) or is_ragged(*axes_of(input)):
        return f"Ragged({input.dtype}, {list(shape_of(input))})"
    return func(input.as_subclass(Tensor), *args, **kwargs)


@rule("register_hook")
def register_hook(func: Func, input: Tensor, hook: Func) -> Any:
    """The hook gets a tracked gradient, so that it can average it, as Grad-CAM does."""
    axes = axes_of(input)

    def tracked(gradient: Tensor) -> Tensor | None:
        with untracked():
            gradient = with_axes(gradient.view_as(gradient), axes)
        if (result := hook(gradient)) is None:
            return None
        with untracked():
            return with_safe_padding(with_axes(result.clone(), axes), 0).as_subclass(Tensor)

    return func(input, tracked if is_ragged(*axes) else hook)


@rule(torch.autograd.backward)
def backward(func: Func, *args: Any, **kwargs: Any) -> None:
    """Reentrant checkpointing calls this. Checkpoints nested in it must still be tracked."""
    if find([kwargs.get("inputs")], Ragged):
        raise UnsupportedOperation(
            "backward(inputs=...) can't reach a tensor from inside masked(model).\n"
            "Fix: call retain_grad() on that tensor, and backward() with no inputs."
        )
    with untracked(), torch.enable_grad():
        args, kwargs = substitute((args, kwargs), Ragged, lambda x: x.view_as(x))
    func(*args, **kwargs)


READS_NO_VALUES.update([same_for_every_sample, size, length, numel, text])
RUNS_MODEL_CODE.add(backward)
