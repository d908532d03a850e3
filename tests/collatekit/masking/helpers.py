import torch
from torch import nn

from collatekit import Pad, Padded, masked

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


def assert_exact(model, samples, **options):
    """Outputs and parameter gradients equal those of each sample alone."""
    together = masked(model)(pad(samples, **options))
    together = together.unbind() if isinstance(together, Padded) else list(together.unbind())
    alone = [model(sample[None])[0] for sample in samples]
    torch.testing.assert_close(together, alone, rtol=1e-9, atol=1e-9)
    directions, gradients = [torch.randn_like(output) for output in alone], []
    for outputs in (together, alone):
        model.zero_grad()
        torch.autograd.backward(outputs, directions)
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-9)
