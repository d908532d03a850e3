"""torchvision's conv nets, unmodified but for their input channels, through `masked`."""

import difflib

import torch
import torchvision
from torch import Tensor, nn

from collatekit import Padded, UnsupportedOperation, masked
from examplekit.errors import UserError

_TRANSFORMERS = ("vit", "swin", "maxvit")


class StockNet(nn.Module):
    """Called like `MaskedConvNet`. The weights are random: nothing is downloaded."""

    def __init__(self, name: str, channels: int, classes: int) -> None:
        super().__init__()
        known = torchvision.models.list_models(torchvision.models)
        known = [other for other in known if not other.startswith(_TRANSFORMERS)]
        if name not in known:
            close = difflib.get_close_matches(name, known) or ["resnet18"]
            raise UserError(
                f"--model {name} is no conv net of torchvision's. Try {', '.join(close)}."
            )
        has_side_heads = name in ("googlenet", "inception_v3")
        options = {"aux_logits": False, "init_weights": True} if has_side_heads else {}
        net = torchvision.models.get_model(name, weights=None, num_classes=classes, **options)

        first = next(module for module in net.modules() if isinstance(module, nn.Conv2d))
        if channels != first.in_channels:
            first.in_channels = channels
            first.weight = nn.Parameter(
                first.weight.new_empty(first.out_channels, channels, *first.kernel_size)
            )
            first.reset_parameters()
        self.name, self.net = name, masked(net)

    def compile_masked(self) -> None:
        """Compile the net together with its masks, once for each padded shape."""
        self.net = masked(self.net, compile=True)

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        if sizes is None:
            sizes = torch.tensor(images.shape[2:]).expand(len(images), 2)
        try:
            return self.net(Padded(images, torch.as_tensor(sizes, device="cpu"), dims=(-2, -1)))
        except UnsupportedOperation as error:
            reason = str(error).splitlines()[0]
            raise UserError(
                f"--model {self.name}, {reason} Choose another model, or --strategy resize with a "
                "larger --size."
            ) from None
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                f"--model {self.name} shrinks a batch of one image to one pixel, which BatchNorm "
                "can't train on. Use --strategy pad or resize, with a --batch-size of 3 or more."
            ) from None
