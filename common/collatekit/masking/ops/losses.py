"""Losses. As in any batch they sum or average over all samples, but over real positions only."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..axes import has_batch, is_padded, is_ragged, real_mask, size_of
from ..broadcasting import broadcast, line_up
from ..dispatch import apply
from ..extent import Extent
from ..table import Func, UnsupportedOperation, rule
from ..tensor import (
    axes_of,
    checked_positions,
    filled,
    require_fixed_dims,
    shape_of,
    with_axes,
    with_safe_padding,
)
from .along import for_softmax


def _reduction(options: dict[str, Any]) -> str:
    if options.get("size_average") is not None or options.get("reduce") is not None:
        raise UnsupportedOperation("is called with size_average= or reduce=")
    return options.pop("reduction", "mean")


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    """A loss for each position, reduced as the model asked, over the real ones."""
    if reduction == "batchmean":
        rows = real_mask(axes_of(losses), [0]).expand(len(losses), *[-1] * (losses.dim() - 1))
        if rows.numel() != len(losses):
            raise UnsupportedOperation("divides by a size that differs between the samples")
        return apply(torch.sum, losses) / int(rows.sum())
    return losses if reduction == "none" else apply(getattr(torch, reduction), losses)


@rule(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, several=True)
@rule(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.poisson_nll_loss)
def by_position(func: Func, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    reduction = _reduction(options)
    names = [name for name, value in options.items() if isinstance(value, Tensor)]  # of weights
    if names and "binary" not in func.__name__:
        raise UnsupportedOperation("is given weights")
    tensors, axes = broadcast([input, target, *(options[name] for name in names)])
    input, target, *weights = map(with_safe_padding, tensors)
    options |= dict(zip(names, weights, strict=True))
    return _reduced(with_axes(func(input, target, reduction="none", **options), axes), reduction)


@rule(F.cross_entropy, F.nll_loss, several=True)
def by_class(func: Func, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    reduction, is_soft = _reduction(options), target.is_floating_point()
    rows = ("rows", *range(input.dim() - 2))
    labels = (rows[0], "classes", *rows[1:])
    if input.dim() < 2:
        raise UnsupportedOperation("needs a batch dim")
    ignored = options["ignore_index"]
    if type(ignored) is Extent:  # an answer past the end of its text
        target = apply(torch.where, apply(torch.eq, target, ignored), -100, target)
        options["ignore_index"] = -100
    [input, target], found = line_up([input, target], [labels, labels if is_soft else rows])
    axes = [found[label] for label in rows]
    if has_batch(found["classes"]):
        raise UnsupportedOperation("takes the samples for its classes")
    if is_padded(found["classes"]):  # it points at a position, as a question's answer does
        if is_soft or options.get("label_smoothing"):
            require_fixed_dims(input, 1)
        input = for_softmax(input, [1])
    if is_soft:
        losses = func(input, target, reduction="none", **options)
        return _reduced(with_axes(losses, axes), reduction)
    target = filled(with_axes(target.view_as(target), axes), options["ignore_index"])
    if is_padded(found["classes"]):
        is_ignored = target == options["ignore_index"]
        counted = with_axes(target.masked_fill(is_ignored, 0), axes)
        counted = checked_positions(counted, size_of(found["classes"]), input.shape[1])
        target = target.where(is_ignored, counted)
    result = func(input, target, reduction=reduction, **options)
    return with_axes(result, axes) if reduction == "none" else result


@rule(F.ctc_loss, several=True)
def ctc(func: Func, log_probs: Tensor, targets: Tensor, *lengths: Tensor, **options: Any) -> Tensor:
    """It reads no further than the lengths, which the model works out from its shapes."""
    if not all(isinstance(n, Tensor) for n in lengths) or log_probs.dim() != 3:
        raise UnsupportedOperation("needs a batch dim, and its lengths as tensors")
    names = [("time", "rows", "classes"), ("rows",), ("rows",)]
    [x, *own], found = line_up([log_probs, *lengths], names)
    if not has_batch(found["rows"]) or (is_ragged(*axes_of(targets)) and targets.dim() != 2):
        raise UnsupportedOperation("needs the batch in dim 1, and a row of targets for each sample")
    frames, labels = (with_axes(n.view_as(n), [found["rows"]]) for n in own)
    frames = checked_positions(frames, shape_of(x)[0] + 1, len(x) + 1)
    if targets.dim() == 2:
        labels = checked_positions(labels, shape_of(targets)[1] + 1, targets.shape[1] + 1)
    result = func(x, targets, frames, labels, **options)
    return with_axes(result, [found["rows"]] * result.dim())
