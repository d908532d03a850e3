"""`attention` within each sample of a `Packed` batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._core.errors import CollateError
from .containers import Packed


def attention(q: Packed, k: Packed, v: Packed, *, causal: bool = False) -> Packed:
    """Scaled dot-product attention on packed samples, in which no sample sees another.

    It makes one call to torch for each sample. On an Ampere or later GPU it makes one call in
    all, given half precision, a D that is a multiple of 8 up to 128, no empty sample, and with
    `causal` as many keys as queries.

    Args:
        q: The queries, as a `Packed` with values [N, heads, D].
        k: The keys of the same samples, in the same form. Their lengths may differ from `q`'s.
        v: The values, with the lengths of `k`.
        causal: Whether query i of a sample sees only that sample's keys up to i.

    Returns:
        A `Packed` with the offsets of `q`. Each sample has what `F.scaled_dot_product_attention`
        gives it alone, or 0 if it has no keys.

    >>> from collatekit import Pack
    >>> x = Pack()([torch.ones(2, 1, 4), torch.zeros(3, 1, 4)])
    >>> attention(x, x, x).values[:, 0, 0].tolist()
    [1.0, 1.0, 0.0, 0.0, 0.0]
    """
    queries, keys = _checked_lengths(q, k, v)
    # The fused kernel lines a causal mask up with the last key, and torch's with the first.
    alike = queries == keys or not causal
    if alike and all(queries + keys) and _suits_fused_kernel(q.values, v.values):
        from torch.nn.attention.varlen import varlen_attn  # which takes seconds

        query, key, value = (_aligned(x.values.to(q.values.dtype)) for x in (q, k, v))
        layout = q.offsets.int(), k.offsets.int(), max(queries), max(keys)
        window = (-1, 0 if causal else -1)
        fused: Any = varlen_attn(query, key, value, *layout, window_size=window)
        if fused.requires_grad:  # the backward kernel asks the same of the gradient
            fused.register_hook(lambda gradient: None if gradient is None else _aligned(gradient))
        return q.with_values(fused)

    samples = zip(_heads(q, queries), _heads(k, keys), _heads(v, keys), strict=True)
    outputs = [F.scaled_dot_product_attention(*own, is_causal=causal) for own in samples]
    return q.with_values(torch.cat([output.transpose(1, 2).squeeze(0) for output in outputs]))


def _heads(x: Packed, lengths: list[int]) -> tuple[Tensor, ...]:
    """Views [1, heads, L, D]. With 4 dims, torch never holds a sample's whole L x L scores."""
    return tuple(part.transpose(1, 2) for part in x.values[None].split(lengths or [0], dim=1))


def _aligned(x: Tensor) -> Tensor:
    """`x` [N, heads, D], or a copy, in which each row is dense and starts on a 16-byte boundary.

    Given any other layout, the fused kernels raise an error or silently read the wrong memory.
    """
    *row_strides, last_stride = x.stride()
    rows_fit = all(stride and stride * x.element_size() % 16 == 0 for stride in row_strides)
    # A subclass, such as a fake tensor, may have no address to ask for.
    if last_stride == 1 and rows_fit and type(x) is Tensor and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _suits_fused_kernel(q: Tensor, v: Tensor) -> bool:
    """What FlashAttention needs."""
    size = q.shape[2]
    if not (q.is_cuda and q.dtype in (torch.float16, torch.bfloat16) and q.numel()):
        return False
    fits = size == v.shape[2] and size % 8 == 0 and size <= 128
    built = torch.backends.cuda.is_flash_attention_available()
    return fits and built and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _checked_lengths(q: Packed, k: Packed, v: Packed) -> tuple[list[int], list[int]]:
    for name, x in {"q": q, "k": k, "v": v}.items():
        is_packed = isinstance(x, Packed)
        if not (is_packed and getattr(x.values, "ndim", 0) == 3 and x.dim in (0, -3)):
            raise CollateError(
                f"attention: {name} is {repr(x) if is_packed else 'a ' + type(x).__name__}.\n"
                "Fix: pass a Packed with values [N, heads, D], as in "
                "x.with_values(project(x.values).unflatten(1, (heads, -1)))."
            )
        if len(x) != len(q):
            raise CollateError(
                f"attention: q has {len(q)} samples but {name} has {len(x)}.\n"
                "Fix: pack both from the same samples. One with no keys needs an empty tensor."
            )
    queries, keys, values = (x._host_lengths().tolist() for x in (q, k, v))
    if keys != values:
        odd = next(i for i in range(len(keys)) if keys[i] != values[i])
        raise CollateError(
            f"attention: sample {odd} has {keys[odd]} keys in k but {values[odd]} values in v.\n"
            "Fix: make both from one Packed, with its with_values()."
        )
    shapes = [list(x.values.shape) for x in (q, k, v)]
    if len({shape[1] for shape in shapes}) > 1 or shapes[0][2] != shapes[1][2]:
        raise CollateError(
            f"attention: the values of q, k and v are {', '.join(map(str, shapes))}.\n"
            "Fix: give all three as many heads, in dim 1, and q and k the same size in dim 2."
        )
    return queries, keys
