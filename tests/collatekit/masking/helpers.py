import torch
from torch import nn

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
