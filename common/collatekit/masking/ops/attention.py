"""Fused attention gets a mask for the padded keys, on top of any that the model gives."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..axes import Axes, Axis, is_padded, real_mask
from ..broadcasting import from_right, line_up
from ..dispatch import apply
from ..table import Func, UnsupportedOperation, rule
from ..tensor import dims_of, in_order, require_fixed_dims, shape_of, with_axes
from .along import for_softmax

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)
_LABELS = {  # time-major: the module has transposed them
    "query": ("queries", "rows", "query"),
    "key": ("keys", "rows", "key"),
    "value": ("keys", "rows", "value"),
    "key_padding_mask": ("rows", "keys"),
    "attn_mask": ("rows", "heads", "queries", "keys"),
}


@rule(F.scaled_dot_product_attention, several=True)
def attention(
    func: Func,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    tensors = [query, key, value]
    for x in tensors:
        require_fixed_dims(x, -1)
        dims_of(x, -2)
    if is_causal:
        tensors = [in_order(x, [-2]) for x in tensors]
    heads = ["key heads"] if options.get("enable_gqa") else []  # fewer than the queries have
    last = [("queries", "depth"), (*heads, "keys", "depth"), (*heads, "keys", "values")]
    if attn_mask is not None:
        tensors.append(attn_mask)
        last.append(("queries", "keys")[-attn_mask.dim() :])
    labels = [from_right(x.dim(), *names) for x, names in zip(tensors, last, strict=True)]
    [query, key, value, *given], found = line_up(tensors, labels)
    scores = [found[label] for label in from_right(max(map(len, labels)), "queries", "keys")]

    mask = given[0] if given else None
    # With as many keys as queries, a causal query never gets as far as the padding.
    if is_padded(scores[-1]) and not (is_causal and scores[-1] == scores[-2]):
        if is_causal:
            shape = query.shape[-2], key.shape[-2]
            mask, is_causal = query.new_ones(shape, dtype=torch.bool).tril(), False
        mask = _with_padding(mask, scores, query)
    result = func(query, key, value, mask, dropout_p, is_causal, **options)
    return with_axes(result, [*scores[:-1], ()])


def _additive(mask: Tensor, like: Tensor, blocks: bool) -> Tensor:
    """A mask to add to the scores. In one of bools, `blocks` is what keeps a key out."""
    if mask.dtype != torch.bool:
        return mask
    return like.new_zeros(mask.shape).masked_fill(mask == blocks, -torch.inf)


def _with_padding(mask: Tensor | None, scores: Axes, like: Tensor) -> Tensor:
    """The model's own mask, if it has one, with the padded keys blocked too."""
    if mask is None:
        return real_mask(scores, [-1], like.device)
    mask = _additive(mask, like, blocks=False)
    mask = mask[(None,) * (len(scores) - mask.dim())]
    return for_softmax(with_axes(mask, scores), [len(scores) - 1])


@rule(F.multi_head_attention_forward, several=True)
def multi_head(func: Func, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    given = _MULTI_HEAD.bind(*args, **kwargs).arguments
    if given["query"].dim() != 3 or given["static_k"] is not None:
        raise UnsupportedOperation("needs a batch dim of its own, and no static keys")
    for name in ("query", "key", "value"):
        require_fixed_dims(given[name], -1)
        given[name] = in_order(given[name], [0])
    query, heads, mask = given["query"], given["num_heads"], given["attn_mask"]
    if mask is not None and mask.dim() == 3:
        given["attn_mask"] = apply(Tensor.unflatten, mask, 0, (shape_of(query)[1], heads))
    names = [name for name in _LABELS if given[name] is not None]
    labels = [_LABELS[name][-given[name].dim() :] for name in names]
    tensors, found = line_up([given[name] for name in names], labels)
    given.update(zip(names, tensors, strict=True))
    rows, queries, keys = found["rows"], found["queries"], found["keys"]

    if given["attn_mask"] is not None or given["key_padding_mask"] is not None:
        mask = _one_mask(given, [rows, (), queries, keys])
        given.update(attn_mask=mask.flatten(0, 1), key_padding_mask=None, is_causal=False)
    elif is_padded(keys):
        given["key_padding_mask"] = ~real_mask([rows, keys], [1], query.device)

    output, weights = func(**given)
    if weights is not None:
        leading = [rows, *[()] * (weights.dim() - 3), queries]
        weights = _tracked_weights(weights, leading, keys, len(given["key"]))
    return with_axes(output, [queries, rows, ()]), weights


def _one_mask(given: dict[str, Any], scores: Axes) -> Tensor:
    """Both of the model's masks and the padding as one, in which no row blocks every key."""
    query, key = given["query"], given["key"]
    total = query.new_zeros(query.shape[1], given["num_heads"], len(query), len(key))
    if given["attn_mask"] is not None:
        total = total + _additive(given["attn_mask"], query, blocks=True)
    if given["key_padding_mask"] is not None:
        total = total + _additive(given["key_padding_mask"][:, None, None], query, blocks=True)
    return for_softmax(with_axes(total, scores), [3])


def _tracked_weights(weights: Tensor, leading: Axes, keys: Axis, key_count: int) -> Tensor:
    """`add_bias_kv` and `add_zero_attn` put keys behind the padding. Those have to move up."""
    own = with_axes(weights[..., :key_count], [*leading, keys])
    if weights.shape[-1] == key_count:
        return own
    added = with_axes(weights[..., key_count:], [*leading, ()])
    return apply(torch.cat, [own, added], -1)
