"""Each kind of operation is exact, or is refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from collatekit import UnsupportedOperation, masked
from collatekit.masking import handles, table
from collatekit.masking.ragged import each_alone, extents_of, filled, track

from .helpers import Model, Net, assert_exact, images, pad, unsettle


def same_padding(x, kernel=3, stride=2):
    """Padding worked out from the shape, as TensorFlow ports do."""
    top, left = (max((math.ceil(n / stride) - 1) * stride + kernel - n, 0) for n in x.shape[2:])
    x = F.pad(x, [left // 2, left - left // 2, top // 2, top - top // 2], value=-math.inf)
    return F.max_pool2d(x, kernel, stride)


def shuffle_channels(x):
    batch, channels, height, width = x.size()
    x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2).contiguous()
    return x.view(batch, -1, height, width)


def through_tokens(x):
    tokens = x.flatten(2).transpose(1, 2)  # [B, HW, C]
    mixed = (tokens @ tokens.mT).softmax(-1) @ tokens
    return mixed.transpose(1, 2).reshape(x.shape)


def write_to_channels(x):
    x = x.clone()
    x[:, :2] = F.avg_pool2d(x[:, :2].clone(), 3, 1, 1)
    return x


def in_place(x):
    x += 1
    x /= x.clone().square() + 1
    return x.abs().mul_(2).sqrt_()


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        [x] = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Centre(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x - x.mean((2, 3), keepdim=True))
    backward = staticmethod(lambda ctx, grad: grad - grad.mean((2, 3), keepdim=True))


EXACT = {
    "same": lambda: nn.Conv2d(4, 4, 5, padding="same", dilation=2, groups=2),
    "valid": lambda: nn.Conv2d(4, 4, (3, 2), padding="valid"),
    "reflect": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    "circular": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"),
    "transposed": lambda: nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1),
    "grid average": lambda: nn.AdaptiveAvgPool2d((3, 5)),
    "row average": lambda: nn.AdaptiveAvgPool2d((None, 1)),
    "global max": lambda: nn.AdaptiveMaxPool2d(1),
    "divisor": lambda: nn.AvgPool2d(3, 2, 1, divisor_override=2),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "response norm": lambda: nn.LocalResponseNorm(3),
    "prelu": lambda: nn.PReLU(4),
    "upsample": lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    "pixel shuffle": lambda: nn.PixelShuffle(2),
    "constant pad": lambda: nn.ConstantPad2d((1, 2, 0, 3), 0.5),
    "crop by pad": lambda: nn.ZeroPad2d((-1, -2, 0, 1)),
}
EXACT_FUNCTIONS = {
    "mean": lambda x: x.mean((2, 3)),
    "mean twice": lambda x: x.mean(3).mean(-1),
    "sum over area": lambda x: x.sum((2, 3)) / (x.shape[2] * x.shape[3]),
    "amax": lambda x: (x - 9).amax((-2, -1)),
    "amin of rows": lambda x: x.amin(3, keepdim=True) * x,
    "max of channels": lambda x: torch.max(x, 1, keepdim=True)[0],
    "max of pixels": lambda x: x.flatten(2).max(2).values,
    "std": lambda x: x.std((2, 3), unbiased=False),
    "std of channels": lambda x: x.relu().add(x * 0.1).std(1),
    "global response": lambda x: x / x.norm(p=2, dim=(2, 3), keepdim=True).mean(1, keepdim=True),
    "normalize": lambda x: F.normalize(x),
    "pool by shape": lambda x: F.avg_pool2d(x, x.size()[2:]).view(len(x), -1),
    "pool by height": lambda x: F.avg_pool2d(x[:, :, :4], x[:, :, :4].size(2)),
    "view and mean": lambda x: x.view(x.size(0), x.size(1), -1).mean(2),
    "channels last": lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [4]).movedim(3, 1),
    "swap sides": lambda x: F.avg_pool2d(x.transpose(2, 3), (3, 1), 1, (1, 0)),
    "expand_as": lambda x: x * x.mean((2, 3), keepdim=True).expand_as(x),
    "slices": lambda x: x[:, 1:3, 1::2, :-2],
    "last row": lambda x: x[..., -1, -3:],
    "centre": lambda x: x[:, :, x.shape[2] // 2, x.shape[3] // 2],
    "pick channels": lambda x: x[:, [2, 0]][:, None].squeeze(1),
    "split and cat": lambda x: torch.cat(x.chunk(2, dim=1)[::-1], 1),
    "cat sideways": lambda x: torch.cat([x, x.flip(3)], 3).roll(2, 2),
    "stack": lambda x: torch.stack(x.unbind(1), 2),
    "down and up": lambda x: (
        x + F.interpolate(F.max_pool2d(x, 2), size=x.shape[2:], mode="bicubic")
    ),
    "up from global": lambda x: x * F.interpolate(F.adaptive_avg_pool2d(x, 2), size=x.shape[-2:]),
    "to a fixed size": lambda x: F.interpolate(x, size=(5, 5), mode="bilinear").view(len(x), -1),
    "zeros by shape": lambda x: torch.cat([x, torch.zeros(x.shape, dtype=x.dtype)], 1) + 1,
    "log": lambda x: F.pad(x.abs(), (0, 0)).log() + (1 - x) ** 2 + 2 / (x * x + 1),
    "own backward": Swish.apply,
    "-inf on zeros": lambda x: (y := x.log_softmax(2)).masked_fill(y == 0, -math.inf).mean((2, 3)),
    "a table as long as the batch": lambda x: x + torch.ones(4, 1, 1) / x.shape[2],
    "sizes are ints": lambda x: x * isinstance(x.shape[2], int) * isinstance(x.shape, torch.Size),
    "ties in a global max": lambda x: F.max_pool2d(x - x.detach() + x.detach().sign(), x.shape[2:]),
    "sort": lambda x: x.sort(-1).values + x.topk(2, dim=2).values.sum(2, keepdim=True),
    "coordinates": lambda x: x * torch.linspace(0, 1, x.shape[3], dtype=x.dtype),
    "write to a flat view": lambda x: x.flatten(2).add_(1).view_as(x) + x,
    "write to a cut": lambda x: x[..., :-1][:, 0].zero_().sum((1, 2))[:, None, None, None] + x,
    "write to a copy": lambda x: x[..., -1, -1].relu_(),
    "zeros by len": lambda x: (
        F.avg_pool2d(x + 1, 3, 1, 1) + torch.ones(len(x), *x.shape[1:]).cumsum(2)
    ),
    "repeat": lambda x: x.repeat(1, 2, 2, 1).repeat_interleave(2, dim=3),
    "normalise all": lambda x: F.layer_norm(x, x.shape[1:]),
    "table of tokens": lambda x: x.flatten(2) + torch.arange(x.shape[2] * x.shape[3]),
    "sliding windows": lambda x: x.unfold(2, 3, 2).amax(-1),
    **{
        f.__name__: f
        for f in (same_padding, shuffle_channels, through_tokens, write_to_channels, in_place)
    },
}


@pytest.mark.parametrize("name", [*EXACT, *EXACT_FUNCTIONS])
@pytest.mark.parametrize(
    "sizes", [[(9, 14), (16, 7), (11, 11), (8, 15)], [(9, 8), (9, 13)], [(8, 9)], [(8, 9), (9, 8)]]
)
def test_an_operation_is_exact(name, sizes):
    step = EXACT[name]() if name in EXACT else EXACT_FUNCTIONS[name]
    assert_exact(unsettle(Net(step)).eval(), images(sizes))


@given(st.data())
def test_any_window_is_exact_in_one_two_and_three_dims(data):
    ndim, kernel = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 4))
    stride, padding = data.draw(st.integers(1, 3)), data.draw(st.integers(0, kernel // 2))
    ceil_mode, include, dilation = data.draw(st.tuples(*[st.booleans()] * 2, st.integers(1, 2)))
    kind, options = data.draw(
        st.sampled_from(
            [
                ("Conv", {"in_channels": 2, "out_channels": 2, "dilation": dilation}),
                ("MaxPool", {"ceil_mode": ceil_mode, "dilation": dilation}),
                ("AvgPool", {"ceil_mode": ceil_mode, "count_include_pad": include}),
            ]
        )
    )
    window = getattr(nn, f"{kind}{ndim}d")(
        kernel_size=kernel, stride=stride, padding=padding, **options
    )
    model = nn.Sequential(getattr(nn, f"Conv{ndim}d")(2, 2, 1), window).double()
    sizes = data.draw(st.lists(st.tuples(*[st.integers(7, 13)] * ndim), min_size=2, max_size=3))
    assert_exact(model, images(sizes, channels=2))


def write_to_a_gathered_view(x):
    x[..., -1].add_(1)
    return x


def read_a_stale_view(x):
    last = x[:, :, -2:]
    x.relu_()
    return last


def write_through_data(x):
    last = x[:, :, -2:]
    x.data.relu_()
    return last + 1


def swallow_the_refusal(x):
    try:
        return torch.fft.fft2(x).real
    except RuntimeError:
        return x


def replace_the_refusal(x):
    try:
        return x[..., : int(x.shape[3] * 0.5)]
    except RuntimeError:
        raise KeyError("width") from None


REFUSED = {
    "fft_rfft2": torch.fft.rfft2,
    "mean works across the batch": lambda x: x - x.mean(0),
    "softmax works across the batch": lambda x: x.softmax(0),
    "matmul sums across the batch": lambda x: torch.matmul(x.transpose(0, 3), x.new_ones(4, 2)),
    "doesn't keep each sample in its row": lambda x: x.view(1, -1),
    "linear": lambda x: F.linear(x, torch.ones(3, 15).double()),
    "add meets the sizes": lambda x: x + torch.ones(16, 15),
    "__getitem__ works across": lambda x: x[0],
    "numpy": lambda x: x.detach().numpy(),
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "conv2d takes its weights": lambda x: F.conv2d(x, x),
    "Python code needs one number": lambda x: x if x.shape[2] > 10 else -x,
    "from a tensor's shape": lambda x: x / math.sqrt(x.shape[2]),
    "needs one number, and gets": lambda x: x + torch.Tensor([x.shape[3]]),
    "Centre, which has its own backward": Centre.apply,
    "too small": lambda x: F.avg_pool2d(x, 8),
    "fails on sample 1 alone": lambda x: F.pad(x, (7, 7, 0, 0), mode="reflect"),
    "fft_fft2": swallow_the_refusal,
    "needs one number from": replace_the_refusal,
}


@pytest.mark.parametrize("words", REFUSED)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_what_cannot_be_exact_is_refused_by_operation_and_module(words):
    model = nn.Sequential(nn.Identity(), Net(REFUSED[words])).double()
    with pytest.raises(UnsupportedOperation, match=rf'module "1" \(Net\): .*{words}'):
        masked(model)(pad(images()))


def test_torchscript_cannot_slip_past():
    unit = torch.jit.CompilationUnit("def pool(x):\n    return x.mean((2, 3))\n")
    with pytest.raises(UnsupportedOperation, match="TorchScript"):
        masked(Net(unit.pool).double())(pad(images()))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch can't script a module")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_is_refused():
    with pytest.raises(UnsupportedOperation, match=r'"step".*scripted'):
        masked(Net(torch.jit.script(nn.ReLU())))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("step", [write_to_a_gathered_view, read_a_stale_view, write_through_data])
def test_a_write_that_a_view_would_carry_is_refused_where_the_view_is_a_copy(step, mode):
    with mode(), pytest.raises(UnsupportedOperation, match="after a write to a view"):
        masked(Net(step).double())(pad(images()))


def test_a_variance_by_hand_survives_padding_that_overflows_float16():
    def variance(_, x):
        centred = x - x.mean((2, 3), keepdim=True)
        return torch.stack(
            [y.mean((2, 3)) for y in (centred**2, centred * centred, centred.square())], 1
        )

    samples = [(300 + x).half() for x in images()]
    alone = torch.cat([variance(None, x[None]) for x in samples])
    torch.testing.assert_close(masked(Model(variance))(pad(samples)), alone, atol=0.01, rtol=0.01)


def test_a_gradient_hook_averages_over_real_pixels():
    def watch(x):
        x.register_hook(lambda gradient: weights.append(gradient.mean((2, 3))))
        x.register_hook(lambda gradient: gradient + gradient.amax((2, 3), keepdim=True))
        return x.tanh().sum((2, 3))

    model, samples, weights = Net(watch).double(), images(), []
    masked(model)(pad(samples)).sum().backward()
    for sample in samples:
        model(sample[None]).sum().backward()
    torch.testing.assert_close(weights[0], torch.cat(weights[1:]))
    assert_exact(model, samples)


ACROSS_THE_BATCH = {
    "norm over named dims": lambda p: p / p.norm(dim=(0, 1)),
    "batch size": lambda p: p / p.shape[0],
    "a bare squeeze": lambda p: p[:, :1].squeeze(),
    "pairs": lambda p: p @ p.T,
    "first row": lambda p: p[0] + p.mean(0),
    "NumPy": lambda p: torch.tensor(p.detach().numpy()),
    "BatchNorm with no statistics": nn.BatchNorm1d(4, track_running_stats=False).double().eval(),
}


@pytest.mark.parametrize("name", ACROSS_THE_BATCH)
def test_what_a_model_does_across_a_batch_it_goes_on_doing(name):
    samples, head = images(), ACROSS_THE_BATCH[name]
    together = masked(Model(lambda _, x: head(x.mean((2, 3)))))(pad(samples))
    torch.testing.assert_close(together, head(torch.stack([x.mean((1, 2)) for x in samples])))
    assert type(together) is torch.Tensor


@pytest.mark.parametrize("name", ["sum", "mean", "max", "std", "norm", "median"])
def test_a_reduction_of_everything_is_over_the_real_values(name):
    samples = images()
    together = masked(Model(lambda _, x: getattr(x - 9, name)()))(pad(samples))
    torch.testing.assert_close(
        together, getattr(torch.cat([x.flatten() for x in samples]) - 9, name)()
    )


def test_a_flop_counter_sees_both_passes():
    model, batch = Net(lambda x: x.tanh().mean((2, 3))).double(), pad(images(), 0)
    counts = []
    for run in (lambda: masked(model)(batch), lambda: model(batch.data)):
        with FlopCounterMode(display=False) as counter:
            run().sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_pooled_features_that_a_hook_keeps_are_saved_as_plain_tensors(tmp_path):
    model, kept = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), []
    model[1].register_forward_hook(lambda module, args, output: kept.append(output))
    output = masked(model)(pad(images()))
    torch.save(kept[0], tmp_path / "features.pt")
    torch.testing.assert_close(torch.load(tmp_path / "features.pt"), output)


@pytest.fixture
def own_table(monkeypatch):
    monkeypatch.setattr(table, "HANDLERS", dict(table.HANDLERS))


def test_a_handler_can_be_added(own_table):
    model = Net(torch.sinc).double()
    with pytest.raises(UnsupportedOperation, match="sinc has no handler"):
        assert_exact(model, images())
    handles("sinc")(lambda func, input: track(func(input), extents_of(input)))
    assert_exact(model, images())


def test_a_handler_sees_the_batch_first_and_no_padding_between_real_positions(own_table):
    @handles("trapezoid")
    def last_dim(func, input):
        return each_alone(func, [input], {}, dims=[])

    @handles("nansum")
    def total(func, input, dim):
        [length] = extents_of(input).values()
        assert input.shape[dim] == max(length.values)
        return func(filled(input, torch.nan), dim)

    assert_exact(
        Net(lambda x: x.flatten(2).nansum(2) + torch.trapezoid(x.flatten(2))).double(), images()
    )
    # Where the batch isn't first, the built-in rule serves, if there is one.
    assert_exact(Net(lambda x: x.flatten(2).transpose(0, 2).nansum(0).t()).double(), images())
    with pytest.raises(UnsupportedOperation, match="trapezoid has no handler"):
        assert_exact(Net(lambda x: torch.trapezoid(x.transpose(0, 1))).double(), images())
