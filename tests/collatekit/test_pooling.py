"""sum, mean, amax, softmax and attention, each beside plain torch on the sample alone."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from collatekit import CollateError, Keep, Pack, Packed, Pad, attend, attention, masked
from tests.helpers import TOLERANCE

from .helpers import slow

METHODS = ["sum", "mean", "amax", "softmax"]
LAYOUTS = [  # the rule, a sample's shape from two sizes, and its ragged dims
    (Pad(torch.nan), lambda a, _: (a,), (0,)),
    (Pad(torch.inf, side="left", multiple_of=4), lambda a, _: (a, 3), (0,)),
    (Pad(9, dims=(-2, -1)), lambda a, b: (2, a, b), (1, 2)),
    (Pad(9, dims=(2, 0)), lambda a, b: (a, 2, b), (0, 2)),
    (Pack(), lambda a, _: (a,), (0,)),
    (Pack(), lambda a, _: (a, 2, 3), (0,)),
    (Pack(dim=-1), lambda a, _: (2, 3, a), (2,)),
]
both_rules = pytest.mark.parametrize("rule", [Pad(), Pack()], ids=repr)


def by_torch(method, x, dims):
    if method == "softmax":
        return (x - x.logsumexp(dims, keepdim=True)).exp()
    return getattr(x, method)(dims) if x.numel() else x.sum(dims)


def assert_same_with_gradients(ours, theirs, inputs):
    assert_close(list(ours), theirs, **TOLERANCE)
    directions = [torch.randn_like(x) for x in theirs]
    gradients = [
        torch.autograd.grad(list(outputs), inputs, directions, materialize_grads=True)
        for outputs in (ours, theirs)
    ]
    assert_close(*gradients, **TOLERANCE)


@pytest.mark.parametrize("method", METHODS)
@given(st.sampled_from(LAYOUTS), st.lists(st.tuples(*[st.integers(0, 4)] * 2), min_size=1))
def test_each_sample_pools_as_it_does_alone(method, layout, sizes):
    rule, shape, dims = layout
    # Rounded, for ties and for maxima of 0. Mostly below any padding of 0.
    samples = [(torch.randn(shape(*s)).round() - 1).double().requires_grad_() for s in sizes]
    pooled = getattr(rule(samples), method)().unbind()
    alone = [by_torch(method, x, dims) for x in samples]
    with torch.autograd.set_detect_anomaly(True):  # no NaN on the way back, not even in the padding
        assert_same_with_gradients(pooled, alone, samples)


@both_rules
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_adds_up_in_float32(rule, dtype):
    batch = rule([torch.full((4096,), 100, dtype=dtype), torch.ones(4096, dtype=dtype)])
    assert_close(batch.mean(), torch.tensor([100, 1], dtype=dtype), rtol=0, atol=0)
    assert batch.sum()[1] == 4096
    assert_close(batch.softmax().unbind()[0], torch.full((4096,), 1 / 4096, dtype=dtype))


@both_rules
def test_integers_and_bools_pool_without_overflow(rule):
    pixels = rule([torch.tensor(row, dtype=torch.uint8) for row in ([200, 201], [])])
    assert (pixels.sum().tolist(), pixels.mean().tolist()) == ([401, 0], [200.5, 0])
    assert rule([[-3, -2], [-7]]).amax().tolist() == [-2, -7]
    right = rule([[True, False], [False]])
    assert (right.mean().tolist(), right.amax().tolist()) == ([0.5, 0], [True, False])


@both_rules
def test_softmax_takes_huge_and_hidden_scores(rule):
    shares = rule([[1e4, -torch.inf, 1e4], [-1e30]]).softmax()
    assert [x.tolist() for x in shares.unbind()] == [[0.5, 0, 0.5], [1]]
    assert Pad(5)([[1.0], [], [1.0, 1.0]]).softmax().data.tolist() == [[1, 0], [0, 0], [0.5, 0.5]]


def test_pooling_items_that_are_no_tensor_says_what_to_do():
    with pytest.raises(CollateError, match=r"mean\(\) needs values that are one tensor"):
        Pack(Keep())([["a"], []]).mean()


def test_a_loss_over_a_masked_nets_real_pixels():
    net, images = nn.Conv2d(1, 1, 3, padding=1), [torch.rand(1, 2, 3), torch.rand(1, 5, 4)]
    batch = Pad(dims=(-2, -1))(images)
    errors = F.mse_loss(masked(net)(batch).data, batch.data, reduction="none")
    assert_close(
        batch.with_data(errors).mean()[:, 0], torch.stack([F.mse_loss(net(x), x) for x in images])
    )


def attended_alone(q, k, v, causal):
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v)


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 2), min_size=1, max_size=5), st.booleans())
def test_attention_gives_each_sample_what_it_gets_alone(lengths, causal):
    q, k, v = (
        [torch.randn(n[side], 2, size).double().requires_grad_() for n in lengths]
        for side, size in [(0, 4), (1, 4), (1, 3)]
    )
    ours = attention(*map(Pack(), (q, k, v)), causal=causal).unbind()
    alone = [attended_alone(*sample, causal) for sample in zip(q, k, v, strict=True)]
    assert_same_with_gradients(ours, alone, q + k + v)


def test_attention_on_no_samples_gives_none():
    x = Packed(torch.zeros(0, 2, 4), torch.tensor([0]))
    assert attention(x, x, x).values.shape == (0, 2, 4)


def heads(*lengths, count=2, size=8):
    return Pack()([torch.randn(n, count, size) for n in lengths])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((heads(1, 2), heads(3), heads(3)), "q has 2 samples but k has 1"),
        ((heads(1, 2), heads(1, 2), heads(2, 1)), "sample 0 has 1 keys in k but 2 values in v"),
        ((heads(1), heads(1), torch.ones(1, 2, 8)), "v is a Tensor"),
        ((Pack()([torch.ones(3, 8)]), heads(3), heads(3)), r"q is Packed\(values=float32\[3, 8\]"),
        ((heads(1), heads(1, count=1), heads(1, count=1)), "as many heads"),
    ],
)
def test_attention_names_what_does_not_fit(arguments, message):
    with pytest.raises(CollateError, match=f"(?s)(?=.*Fix: ).*{message}"):
        attention(*arguments)


@pytest.mark.parametrize("causal", [False, True])
def test_the_fused_kernel_gets_the_layout_through_torchs_own_signature(causal, monkeypatch):
    seen = []

    def kernel(q, k, v, *layout):
        seen.append([x.tolist() if torch.is_tensor(x) else x for x in layout[:5]])
        assert layout[0].dtype == layout[1].dtype == torch.int32
        return q, None, None

    pytest.importorskip("torch.nn.attention.varlen")
    monkeypatch.setattr(attend, "_suits_fused_kernel", lambda *_: True)
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", kernel)
    x, other, empty = heads(2, 3), heads(4, 1), heads(0, 5)
    for keys in (x, other, empty):
        attention(x, keys, keys, causal=causal)
    expected = [[[0, 2, 5], [0, 2, 5], 3, 3, causal], [[0, 2, 5], [0, 4, 5], 3, 4, False]]
    assert seen == (expected[:1] if causal else expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("causal", [False, True])
def test_attention_on_a_gpu_equals_the_cpus(causal):
    x = heads(5, 130, 1, size=64)
    half = x.to("cuda", torch.float16)
    on_gpu = attention(half, half, half, causal=causal).values.cpu().float()
    assert_close(on_gpu, attention(x, x, x, causal=causal).values, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("length", [10**6, *slow(2 * 10**7)])
def test_a_long_packed_sample_adds_up_as_exactly_as_a_padded_one(length):
    batch = Pack()([torch.ones(3), torch.full((length,), 0.1), torch.ones(0), torch.ones(70)])
    assert_close(batch.mean(), torch.tensor([1, 0.1, 0, 1]), rtol=2e-6, atol=0)
    assert_close(batch.softmax().values[3], torch.tensor(1 / length), rtol=2e-6, atol=0)


@given(st.lists(st.sampled_from([0, 1, 63, 64, 65, 128, 129, 9000]), min_size=1, max_size=6))
def test_adding_up_in_blocks_keeps_each_item_with_its_sample(lengths):
    # Whole numbers, which float32 adds exactly in any order.
    samples = [torch.randint(9, (2, n)).float().requires_grad_() for n in lengths]
    assert_same_with_gradients(Pack(dim=1)(samples).sum(), [x.sum(1) for x in samples], samples)


ODD_LAYOUTS = {
    "last stride of 2": lambda: torch.randn(5, 2, 16).half()[..., ::2],
    "transposed": lambda: torch.randn(5, 8, 2).half().mT,
    "rows of 18 bytes": lambda: torch.randn(5, 2, 9).half()[..., :8],
    "contiguous from an odd address": lambda: torch.randn(81).half()[1:].view(5, 2, 8),
}


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_the_fused_kernel_gets_dense_aligned_rows_forward_and_backward(layout, monkeypatch):
    seen = []

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(_, q, k, v):
            seen.extend([q, k, v])
            return q.clone()

        @staticmethod
        def backward(_, gradient):
            seen.append(gradient)
            return gradient, None, None

    monkeypatch.setattr(attend, "_suits_fused_kernel", lambda *_: True)
    monkeypatch.setattr(
        "torch.nn.attention.varlen.varlen_attn", lambda *x, **_: Kernel.apply(*x[:3])
    )
    odd, sound = ODD_LAYOUTS[layout]().requires_grad_(), torch.randn(5, 3, 2, 8).half()[:, 1]
    x = heads(2, 3)
    attention(*map(x.with_values, (odd, odd, sound))).values.backward(odd.detach())
    query, key, value, gradient = seen
    for copy in (query, key, gradient):
        assert (copy.stride(), copy.data_ptr() % 16) == ((16, 8, 1), 0)
        assert torch.equal(copy, odd)
    assert value.data_ptr() == sound.data_ptr()  # a slice of a joint projection needs no copy


@pytest.mark.parametrize("samples", [1, 2])
def test_an_exported_mean_takes_any_number_of_items(samples):
    class Mean(nn.Module):
        def forward(self, x):
            return x.mean()

    short, long = (Pack()([torch.full((n,), 0.1)] * samples) for n in (3, 10**6))
    shapes = ([{0: torch.export.Dim("items")}, None],)
    program = torch.export.export(Mean(), (short,), dynamic_shapes=shapes)
    assert_close(program.module()(long), torch.full((samples,), 0.1), rtol=2e-6, atol=0)
