"""What the blame and the advice need to know of a call's arguments."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .randomness import RECURRENT

MAXIMA = {"max", "amax", "argmax", "max_pool1d", "max_pool2d", "max_pool3d"}
MAXIMA |= {"adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d"}
MINIMA = {"min", "amin", "argmin"}
RANKINGS = {"topk", "sort", "kthvalue", "median"}
SPREADS = {"var", "std", "var_mean", "std_mean"}
DIVISIONS = {"div", "divide", "true_divide", "truediv", "itruediv"}
ATTENTIONS = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_ID_TESTS = {"eq", "ne", "gt"}
_MOST_KEPT = 2**22  # values


def is_loss(name: str) -> bool:
    return name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"


def as_array(x: Tensor) -> np.ndarray | None:
    """None for what has no plain values, such as a sparse tensor."""
    try:
        return x.detach().as_subclass(Tensor).resolve_conj().cpu().numpy()
    except (RuntimeError, TypeError):
        return None


def uneven_dims(x: Tensor) -> list[int]:
    """Those of dims 0 and 1 along which the first two slices differ."""
    array = as_array(x)
    if array is None or array.ndim < 2:  # such as offsets, or the weights of two classes
        return []
    dims = [dim for dim in (0, 1) if array.shape[dim] > 1]
    return [dim for dim in dims if not np.array_equal(array.take(0, dim), array.take(1, dim), True)]


def facts_of(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if not args:
        return facts
    if name in DIVISIONS and len(args) > 1:
        facts["numerator"], facts["divisor"] = _number(args[0]), _number(args[1])
    if not isinstance(args[0], Tensor):
        return facts
    is_small = args[0].numel() <= _MOST_KEPT
    if is_small and (name in MAXIMA | MINIMA or is_loss(name)):
        facts["input"] = np.unique(as_array(args[0]))  # type: ignore[arg-type]
    if is_small and name in MAXIMA | MINIMA and "pool" not in name:
        facts["rows"] = _rows(args, kwargs)
    if is_small and name in MAXIMA | MINIMA | RANKINGS:
        facts["picked"] = _picked(name, args, kwargs, result)
    if is_loss(name):
        facts["reduction"] = kwargs.get("reduction")
    if name == "pad":
        facts["leading"] = [int(size) for size in (args[1:] or [kwargs["pad"]])[0][::2]]
    if name in ATTENTIONS:
        facts |= _of_attention(name, args, kwargs)
    if name.startswith("conv") and len(args) > 1:
        facts["is_pointwise"] = all(size == 1 for size in args[1].shape[2:])
    if name in RECURRENT and not isinstance(args[-3], float):  # else it is packed
        facts["bidirectional"], facts["batch_first"] = args[-2:]
        facts["steps"] = args[0].shape[1 if facts["batch_first"] else 0]
    if name in ("cross_entropy", "nll_loss") and not args[1].is_floating_point():
        targets, ignored = args[1], kwargs.get("ignore_index", -100)
        counted = targets[targets != ignored]
        weight = kwargs.get("weight")
        facts["weight"] = float(len(counted) if weight is None else weight[counted].sum())
        facts["ids"], facts["pad_id"] = _counts(targets), ignored
        facts["classes"] = args[0].shape[min(1, args[0].dim() - 1)]
    elif name == "embedding" and kwargs.get("padding_idx") is not None:
        facts["ids"], facts["pad_id"] = _counts(args[0]), kwargs["padding_idx"]
    elif name in _ID_TESTS and args[0].dtype == torch.int64 and type(args[-1]) is int:
        facts["ids"], facts["pad_id"] = _counts(args[0]), args[-1]
    return facts


def _picked(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> np.ndarray | None:
    """The values that a call's indices point to, in rising order. None if it gives no indices."""
    if name in ("argmax", "argmin"):
        dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        extreme = torch.amax if name == "argmax" else torch.amin
        values = extreme(args[0].detach(), () if dim is None else dim)
    elif isinstance(result, tuple):
        values = result[0]
    else:
        return None
    array = as_array(values) if values.is_floating_point() else None
    return None if array is None else np.unique(array[np.isfinite(array)])


def _rows(args: Any, kwargs: dict[str, Any]) -> np.ndarray | None:
    """The input of a max or a min over one dim, with a row for each result."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    array = as_array(args[0])
    if not isinstance(dim, int) or array is None or array.ndim == 0 or array.size == 0:
        return None
    return np.moveaxis(array, dim, -1).reshape(-1, array.shape[dim]).copy()


def _of_attention(name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    is_multi_head = name == "multi_head_attention_forward"
    if is_multi_head:
        mask = kwargs.get("key_padding_mask")
    else:
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
    keys = args[1] if len(args) > 1 else kwargs["key"]
    return {
        "steps": None if keys.is_nested else keys.shape[0 if is_multi_head else -2],
        "has_mask": mask is not None or kwargs.get("attn_mask") is not None,
        "masks_every_key": _masks_every_key(mask, is_multi_head),
    }


def _masks_every_key(mask: Tensor | None, is_multi_head: bool) -> bool:
    if mask is None:
        return False
    if mask.is_floating_point():
        return bool(mask.isneginf().all())
    return bool(mask.all() if is_multi_head else not mask.any())


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return float(value.detach())
    return float(value) if isinstance(value, numbers.Real) else None


def _counts(ids: Tensor) -> dict[int, int]:
    values, counts = ids.unique(return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))
