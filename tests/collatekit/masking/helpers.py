import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models

from collatekit import Pad, masked

SIZES = [(9, 14), (16, 7), (11, 11), (8, 15)]  # as many as there are channels


class Net(nn.Module):
    """A convolution, so that the padding is dirty and there are gradients, and then `step`."""

    def __init__(self, step):
        super().__init__()
        self.conv, self.step = nn.Conv2d(4, 4, 3, padding=1), step

    def forward(self, x):
        return self.step(self.conv(x))


def images(sizes=SIZES, channels=4):
    return [torch.randn(channels, *size, dtype=torch.float64) for size in sizes]


def pad(samples, value=torch.nan, **options):
    return Pad(value, dims=tuple(range(1, samples[0].dim())), **options)(samples)


def unsettle(model):
    """Move statistics, biases and gains off their initial values, which can hide a leak."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 2)
            elif tensor.is_floating_point() and tensor.squeeze().dim() <= 1:
                tensor.add_(0.1 * torch.randn_like(tensor))
    return model.double()


class Model(nn.Module):
    """`forward(self, *inputs)`, with the given layers, in float64."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.double()

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


def sequences(lengths=(5, 2, 7, 4), width=4):
    return [torch.randn(length, width, dtype=torch.float64) for length in lengths]


def tokens(lengths=(5, 2, 7, 4)):
    return [torch.randint(1, 30, (length,)) for length in lengths]


def pad_time(samples):
    """With padding that nothing can read unnoticed."""
    return Pad(torch.nan if samples[0].is_floating_point() else 10**6)(samples)


def assert_same(model, together, alone, tolerance=1e-9):
    """Two lists of outputs are equal, and so are the parameter gradients that they give."""
    torch.testing.assert_close(together, alone, rtol=tolerance, atol=tolerance)
    directions, gradients = [torch.randn_like(output) for output in alone], []
    for outputs in (together, alone):
        model.zero_grad()
        torch.autograd.backward(outputs, directions)
        gradients.append(
            [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
        )
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


def assert_exact(model, samples, alone=(), **options):
    """Outputs and parameter gradients equal those of each sample alone."""
    together = masked(model, alone=alone)(pad(samples, **options))
    assert_same(model, list(together.unbind()), [model(sample[None])[0] for sample in samples])


def assert_exact_in_time(model, *arguments, alone=(), tolerance=1e-9):
    """The same, where each argument is a list of samples that differ in dim 0."""
    together = masked(model, alone=alone)(*map(pad_time, arguments))
    each = [model(*(x[None] for x in sample))[0] for sample in zip(*arguments, strict=True)]
    assert_same(model, list(together.unbind()), each, tolerance)


class UNet(nn.Module):
    """For any size: what comes up is padded, or resized, to meet the skip connection."""

    def __init__(self, up):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv2d(n, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
            for n in (3, 4, 4, 8, 8)
        ]
        self.down, self.merge = nn.ModuleList(blocks[:3]), nn.ModuleList(blocks[3:])
        self.up, self.transposed = up, nn.ConvTranspose2d(4, 4, 2, stride=2)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block, skip in zip(self.merge, reversed(skips), strict=True):
            if self.up == "transposed":
                x = self.transposed(x)
                rows, columns = skip.size(2) - x.size(2), skip.size(3) - x.size(3)
                x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
            else:
                x = F.interpolate(x, skip.shape[2:], mode=self.up)
            x = block(torch.cat([skip, x], 1))
        return x


class Encoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.places = nn.Embedding(30, 8), nn.Parameter(torch.randn(64, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, ids):
        x = self.encoder(self.embedding(ids) + self.places[: ids.size(1)])
        return {"tokens": x, "mean": x.mean(1)}


def thin_resnet():
    return models.ResNet(models.resnet.BasicBlock, [1] * 4, num_classes=3)


def thin_convnext():
    blocks = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)]
    return models.ConvNeXt(blocks, num_classes=3)


# Each with a function from a seed to its samples, and the size that holds them all.
def _pictures(seed):
    return images(torch.randint(20, 50, (3, 2), generator=torch.manual_seed(seed)).tolist(), 3)


def _sentences(seed):
    return tokens(torch.randint(1, 13, (4,), generator=torch.manual_seed(seed)).tolist())


PICTURES = _pictures, Pad(torch.nan, dims=(1, 2), size=(49, 51))
SENTENCES = _sentences, Pad(10**6, size=13)
NETS = {
    "resnet": (thin_resnet, *PICTURES),
    "mobilenet": (lambda: models.mobilenet_v3_small(dropout=0.0, width_mult=0.3), *PICTURES),
    "convnext": (thin_convnext, *PICTURES),
    "u-net that pads": (lambda: UNet("transposed"), *PICTURES),
    "bilinear u-net": (lambda: UNet("bilinear"), *PICTURES),
    "nearest u-net": (lambda: UNet("nearest"), *PICTURES),
    "transformer": (Encoder, *SENTENCES),
}
