"""Attention on real rows: one call for each sample, which then needs no mask for the padding.

Attention grows with the square of the length, so its share of padding is larger still. But a loop
over the samples would leave an accelerator idle, so this is for a CPU alone.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..axes import Axes
from ..samples import samples_of
from ..table import Func, row_rule
from ..tensor import Ragged, axes_of
from .deferred import can_defer, from_rows, rows_of, written
from .layout import Layout, join_samples, layout_of, split_samples
from .rules import broadcasts_to, is_plain, layout_to_start

# The multiplications in one padded sample's scores, below which a call for each costs too much.
LEAST_WORK_PER_SAMPLE = 2**20
_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


@row_rule(F.scaled_dot_product_attention)
def attention(
    func: Func,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> Tensor | None:
    """For tensors of the shape [B, H, L, D]."""
    if not can_defer() or query.dim() != 4 or not is_plain(args, options):
        return None
    heads, depth = query.shape[1], query.shape[3]
    if layout_to_start(query, heads * depth * key.shape[-2]) is None:
        return None
    layouts = _layouts(query, key, value, dims=(0, 2))
    if layouts is None:
        return None
    queries, keys = layouts
    masks = _masks(attn_mask, [*queries.axes[:3], keys.axes[2]], len(queries.lengths))
    if masks is None:
        return None
    samples = zip(
        split_samples(rows_of(query, queries), queries),
        split_samples(rows_of(key, keys), keys),
        split_samples(rows_of(value, keys), keys),
        masks,
        strict=True,
    )
    results = [func(*sample, *args, **options) for sample in samples]
    return from_rows(join_samples(results, queries), queries, like=query)


@row_rule(F.multi_head_attention_forward)
def multi_head(func: Func, *args: Any, **kwargs: Any) -> tuple[Tensor, None] | None:
    """`nn.MultiheadAttention` as torch's Transformer layers call it, on tensors of [L, B, D]."""
    given = _MULTI_HEAD.bind(*args, **kwargs).arguments
    query, key, value = given.pop("query"), given.pop("key"), given.pop("value")
    mask, padding = given.pop("attn_mask"), given.pop("key_padding_mask")
    unusual = ("need_weights", "add_zero_attn", "use_separate_proj_weight")
    if any(given[name] for name in unusual) or not is_plain(given) or not can_defer():
        return None
    if any(x is not None for x in (padding, given["bias_k"], given["static_k"], given["static_v"])):
        return None
    if query.dim() != 3 or layout_to_start(query, given["in_proj_weight"].numel()) is None:
        return None
    layouts = _layouts(query, key, value, dims=(1, 0))
    if layouts is None or (mask is None and given["is_causal"]):
        return None
    queries, keys = layouts
    masks = _masks(mask, [queries.axes[0], keys.axes[0]], len(queries.lengths))
    if masks is None:
        return None

    weights, bias = given["in_proj_weight"].chunk(3), given["in_proj_bias"]
    biases = [None] * 3 if bias is None else bias.chunk(3)

    def heads(x: Tensor, layout: Layout, index: int) -> list[Tensor]:
        rows = F.linear(rows_of(x, layout), weights[index], biases[index])  # [1, N, D]
        rows = rows.unflatten(-1, (given["num_heads"], -1)).transpose(1, 2)  # [1, H, N, D / H]
        return list(rows.split(layout.lengths, 2))

    dropout = given["dropout_p"] if given["training"] else 0.0
    results = []
    samples = heads(query, queries, 0), heads(key, keys, 1), heads(value, keys, 2), masks
    for q, k, v, own_mask in zip(*samples, strict=True):
        if own_mask is not None and own_mask.dtype == torch.bool:
            own_mask = ~own_mask  # here True blocks a key, and there it lets one in
        results.append(F.scaled_dot_product_attention(q, k, v, own_mask, dropout))
    rows = torch.cat(results, 2).transpose(1, 2).flatten(2)  # [1, N, D]
    output = F.linear(rows, given["out_proj_weight"], given["out_proj_bias"])
    return from_rows(output, queries), None


def _layouts(
    query: Tensor, key: Tensor, value: Tensor, dims: tuple[int, int]
) -> tuple[Layout, Layout] | None:
    """Those of the queries and the keys, if both have the batch and the length in `dims`."""
    if not query.is_cpu or any(type(x) is not Ragged for x in (query, key, value)):
        return None
    queries, keys = layout_of(axes_of(query)), layout_of(axes_of(key))
    if queries is None or keys is None or not queries.dims == keys.dims == dims:
        return None
    if key.dim() != query.dim() or axes_of(value) != keys.axes:
        return None
    work_per_sample = query.numel() // len(queries.lengths) * keys.width
    if len(keys.lengths) != len(queries.lengths) or work_per_sample < LEAST_WORK_PER_SAMPLE:
        return None
    return queries, keys


def _masks(mask: Tensor | None, scores: Axes, count: int) -> list[Any] | None:
    """Each sample's part of the model's mask, or None if its dims aren't those of the scores."""
    if mask is None:
        return [None] * count
    if not broadcasts_to(mask, scores):
        return None
    return samples_of(written(mask), count)
