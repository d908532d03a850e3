"""Random programs, written as for one sample, that wander through layouts.

Each dim has a kind: "B" for the batch, "R" for ragged, "F" for fixed, or several once merged.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

STEPS = {}


def step(function):
    STEPS[function.__name__] = function


class Program(nn.Module):
    def __init__(self, steps, kinds):
        super().__init__()
        self.steps, self.start = steps, kinds
        self.table = nn.Parameter(torch.randn(4096, dtype=torch.float64))
        self.rnn = nn.GRU(1, 2, bidirectional=True).double()
        self.attention = nn.MultiheadAttention(2, 2).double()

    def forward(self, x, other):
        self.kinds, self.merged, self.other = list(self.start), [None] * x.dim(), other
        x, self.random = x * self.table[0] + self.table[1], random.Random(0)
        for name, seed in self.steps:
            self.random = random.Random(seed)
            x = STEPS[name](self, x)
        while self.kinds[dim := self.dim(lambda kind: "B" in kind)] != "B":
            x = self.unmerge(x, dim)
        return x.movedim(dim, 0)

    def dim(self, fits=lambda kind: "B" not in kind):
        dims = [dim for dim, kind in enumerate(self.kinds) if fits(kind)]
        return self.random.choice(dims) if dims else None

    def pick(self, *choices):
        return self.random.choice(choices)

    def put(self, dim, count, kinds, merged=None):
        self.kinds[dim : dim + count] = kinds
        self.merged[dim : dim + count] = merged or [None] * len(kinds)

    def unmerge(self, x, dim):
        sizes, kinds, merged = self.merged[dim]
        self.put(dim, 1, kinds, merged)
        return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])

    def weights(self, *shape):
        return self.table[: math.prod(shape)].view(shape)


def along(function):
    """A step along one dim that holds no batch."""

    def run(p, x):
        dim = p.dim()
        return x if dim is None else function(p, x, dim)

    STEPS[function.__name__] = run


def resizing(function):
    def run(p, x, dim):
        p.put(dim, 1, ["F" if set(p.kinds[dim]) == {"F"} else "R"])
        return function(p, x, dim)

    run.__name__ = function.__name__
    along(run)


def at(dim, entry):
    return (*[slice(None)] * dim, entry)


def on_rows(x, dim, function):
    """`function` of [rows, size], where all the other dims, and the batch, are in the rows."""
    x = x.movedim(dim, -1)
    result = function(x.reshape(-1, x.shape[-1]))
    return result.reshape(*x.shape[:-1], result.shape[-1]).movedim(-1, dim)


@step
def permute(p, x):
    order = p.random.sample(range(x.dim()), x.dim())
    p.kinds, p.merged = [p.kinds[d] for d in order], [p.merged[d] for d in order]
    return x.permute(order)


@step
def merge(p, x):
    if x.dim() < 2:
        return x
    dim = p.random.randrange(x.dim() - 1)
    pair = slice(dim, dim + 2)
    p.put(dim, 2, ["".join(p.kinds[pair])], [(x.shape[pair], p.kinds[pair], p.merged[pair])])
    return x.flatten(dim, dim + 1)


@step
def unmerge(p, x):
    dims = [dim for dim, merged in enumerate(p.merged) if merged]
    return p.unmerge(x, p.pick(*dims)) if dims else x


@step
def new_dim(p, x):
    if x.dim() > 3:
        return x
    dim = p.random.randrange(x.dim() + 1)
    p.put(dim, 0, ["F"])
    wide = x.unsqueeze(dim).expand([2 if d == dim else -1 for d in range(x.dim() + 1)])
    return p.pick(wide, torch.stack([x, x.sin()], dim))


@step
def pointwise(p, x):
    return p.pick(
        torch.tanh,
        F.gelu,
        lambda x: x * x.sigmoid() + p.table[2],
        lambda x: (x.square() + 0.1).log(),
        lambda x: x / (x.abs() + 0.5),
        lambda x: torch.where(x > 0, x, x.tanh().expm1()),
        lambda x: (y := x.abs() + 1).masked_fill(y == 0, -math.inf) * p.table[3],
        lambda x: x.clone().mul_(0.5).abs().add_(1).sqrt_(),
    )(x)


@along
def reduce(p, x, dim):
    name = p.pick("sum", "mean", "amax", "amin", "logsumexp", "norm", "var", "max")
    options = {"correction": 0} if name == "var" else {}
    result = getattr(x, name)(dim=dim, keepdim=True, **options)
    result = result.values if name == "max" else result
    if p.pick(True, True, False):
        return (x - result).tanh()
    p.put(dim, 1, [])
    return result.squeeze(dim)


@along
def large_gains(p, x, dim):
    """Gated blocks as in a Llama. Only the norms keep the values from overflowing."""

    def normed(x):
        return x * (x.square().mean(dim, keepdim=True) + 1).rsqrt()

    for _ in range(8):
        hidden = normed(x + p.table[6]) * 30
        x = x + normed(hidden * F.silu(hidden) + 900) / 4
    return x


@along
def softmax(p, x, dim):
    return p.pick(torch.softmax, torch.log_softmax)(x, dim) * p.table[4]


@along
def reorder(p, x, dim):
    return p.pick(
        lambda: x.flip(dim),
        lambda: x.roll(2, dim),
        lambda: x.cumsum(dim).sin(),
        lambda: x + x.flip(dim),
    )()


@along
def positions(p, x, dim):
    size = x.size(dim)
    table = p.pick(
        lambda: torch.arange(size).to(x).sin(),
        lambda: p.table[:size],
        lambda: p.table[torch.arange(size) + 3],
        lambda: p.table[-size:],
        lambda: torch.linspace(0, 1, size, dtype=x.dtype),
        lambda: torch.arange(size, dtype=x.dtype) / size,
        lambda: p.table[:size].softmax(0),
    )()
    return x + table.view([-1 if d == dim else 1 for d in range(x.dim())])


@along
def by_size(p, x, dim):
    size = x.shape[dim]
    return p.pick(lambda: x / size**0.5, lambda: x + size, lambda: x.clamp(max=size / 9))()


@along
def select(p, x, dim):
    picked = x[at(dim, p.pick(0, -1, x.shape[dim] // 2))]
    if p.pick(True, False):
        return x + picked.unsqueeze(dim)
    p.put(dim, 1, [])
    return picked


@resizing
def cut(p, x, dim):
    half = (x.shape[dim] + 1) // 2
    bounds = p.pick((None, None, 2), (-3, None), (None, 3), (None, half), (half - 1, None))
    return x[at(dim, slice(*bounds))]


@resizing
def cat(p, x, dim):
    first = x[at(dim, slice(1))]
    return torch.cat(p.pick([x, first], [first, x], [x, x[at(dim, slice(1, None))].cos()]), dim)


@resizing
def pad(p, x, dim):
    return F.pad(x, [0, 0] * (x.dim() - 1 - dim) + [*p.pick((1, 0), (1, 2))], value=0.5)


@along
def along_the_batch(p, x, dim):
    """Two blocks are joined along the batch, and taken apart after a step that reads padding."""
    rows = p.dim(lambda kind: kind == "B")
    if rows is None:
        return x
    first, second = torch.cat([x, x.sin()], rows).softmax(dim).chunk(2, rows)
    return first - 2 * second


@along
def sorted_batch(p, x, dim):
    rows = p.dim(lambda kind: kind == "B")
    if rows is None:
        return x
    order = torch.arange(x.size(rows)).roll(1)
    ordered = x.index_select(rows, order).flip(dim).roll(1, dim) / x.size(dim)
    return ordered.softmax(dim).index_select(rows, order.argsort())


@along
def scatter(p, x, dim):
    return x.scatter_add(dim, torch.zeros_like(x, dtype=torch.long), x.sin()).tanh()


@along
def write(p, x, dim):
    y, entry = x.clone(), p.pick(0, -1, slice(1, None), slice(-1), slice(-2, None))
    y[at(dim, entry)] = x.sin()[at(dim, entry)] * 2
    return y


@resizing
def window(p, x, dim):
    function = p.pick(
        lambda rows: F.conv1d(rows, p.weights(1, 1, 3), p.table[5:6], stride=2, padding=1),
        lambda rows: F.max_pool1d(rows, 3, 2, 1),
        lambda rows: F.avg_pool1d(rows, 3, 2, 1, count_include_pad=False),
        lambda rows: F.interpolate(rows, scale_factor=1.5, mode="linear"),
        lambda rows: F.group_norm(F.pad(rows, (1, 1), value=1.0), 1, eps=0.1),
    )
    return on_rows(x, dim, lambda rows: function(rows[:, None])[:, 0])


@along
def recurrent(p, x, dim):
    def run(rows):
        output, last = p.rnn(rows.t()[..., None])
        return output.sum(-1).t() + last.sum((0, 2))[:, None]

    return on_rows(x, dim, run)


@along
def attention(p, x, dim):
    def run(rows):
        q, size = rows[..., None] * p.weights(2), rows.shape[1]
        future = torch.ones(size, size, dtype=torch.bool).triu(1)
        result = p.pick(
            lambda: (q @ q.mT).masked_fill(future, -math.inf).softmax(-1) @ q,
            lambda: torch.einsum("rik,rjk,rjd->rid", q, q.sin(), q).tanh(),
            lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True),
            lambda: F.scaled_dot_product_attention(q, q, q, ~future.t()),
            lambda: p.attention(*[q.transpose(0, 1)] * 3)[0].transpose(0, 1),
            lambda: p.attention(*[q.transpose(0, 1)] * 3, attn_mask=future.t())[1] @ q,
        )()
        return result.sum(-1)

    return on_rows(x, dim, run)


@along
def cross_attention(p, x, dim):
    """To the second argument, of [B, M, 2], which has lengths of its own."""
    if "B" not in p.kinds:
        return x
    moved = x.movedim((p.kinds.index("B"), dim), (0, -1))
    q = moved[..., None] * p.weights(2)
    other = p.other[(slice(None), *[None] * (q.dim() - 3))]
    result = p.pick(
        lambda: (q @ other.mT).softmax(-1) @ other,
        lambda: F.scaled_dot_product_attention(q, other, other),
        lambda: F.scaled_dot_product_attention(q, other, other, is_causal=True),
    )()
    return result.sum(-1).movedim((0, -1), (p.kinds.index("B"), dim))
