"""Which stock conv nets `masked` makes exact, and how wrong plain zero padding is for each.

Prints the table in docs/masked-models.md. Needs timm. Name models to run only those.
"""

import sys
import warnings
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from collatekit import Pad, UnsupportedOperation, masked

TORCHVISION = """alexnet vgg11_bn resnet18 resnext50_32x4d densenet121 squeezenet1_1 googlenet
inception_v3 shufflenet_v2_x0_5 mobilenet_v2 mobilenet_v3_small mnasnet0_5 efficientnet_b0
efficientnet_v2_s regnet_y_400mf convnext_tiny""".split()  # noqa: SIM905
# One small model from each of timm's convolutional model files, and the variants that differ most.
TIMM = """gernet_s repvgg_a0 regnetz_b16 mobileone_s0 convmixer_1024_20_ks9_p14 convnext_atto
convnextv2_atto cs3darknet_focus_s cspresnet50 densenet121 dla46_c dpn48b efficientnet_lite0
tf_efficientnet_b0 mixnet_s fasternet_t0 focalnet_tiny_srf ghostnet_050 ghostnetv2_100 hardcorenas_a
hgnetv2_b0 hrnet_w18_small inception_next_atto inception_resnet_v2 inception_v3 inception_v4
mambaout_femto mobilenetv3_small_050 mobilenetv4_conv_small nasnetalarge nf_regnet_b0 dm_nfnet_f0
pnasnet5large rdnet_tiny regnety_002 repghostnet_050 repvit_m0_9 res2net50_14w_8s resnest14d
resnet10t ecaresnet26t resnetblur18 gcresnext26ts resnetv2_50x1_bit resnetv2_50d_evos rexnet_100
selecsls42 legacy_seresnet18 skresnet18 starnet_s050 tresnet_m vgg11 ese_vovnet19b_dw
legacy_xception xception41""".split()  # noqa: SIM905
SIZES = [(77, 101), (98, 79), (83, 83)]
# These take only multiples of a step, alone too.
STEPS = {"timm/dla46_c": 32, "timm/hrnet_w18_small": 32, "timm/tresnet_m": 4}
EXACT_WITHIN = 1e-9
CASTS_TO_FLOAT32 = {"timm/resnetv2_50d_evos"}  # in its own code, so 1e-6 is all that it can reach


def build(name: str) -> nn.Module:
    """A float64 model in evaluation mode, with nothing left at a value that could hide a leak."""
    library, _, model_name = name.partition("/")
    torch.manual_seed(0)
    if library == "timm":
        model = timm.create_model(model_name, pretrained=False, num_classes=10)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            heads = {"aux_logits": False} if model_name in ("googlenet", "inception_v3") else {}
            model = torchvision.models.get_model(model_name, num_classes=10, **heads)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.squeeze().dim() <= 1:  # biases and gains, of which some start at 0
                parameter.add_(0.1 * torch.randn_like(parameter))
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
        model.train()(torch.randn(4, 3, 96, 96))  # BatchNorm takes these statistics
    return model.double().eval()


def outputs_and_gradients(model: nn.Module, batches: list[Any]) -> tuple[Tensor, Tensor]:
    outputs = torch.cat([model(batch) for batch in batches])
    direction = torch.linspace(-1, 2, outputs.numel(), dtype=outputs.dtype).view_as(outputs)
    gradients = torch.autograd.grad(outputs, [*model.parameters()], direction, allow_unused=True)
    return outputs.detach(), torch.cat([g.flatten() for g in gradients if g is not None])


def relative(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def row(name: str) -> str:
    model = build(name)
    step = STEPS.get(name, 1)
    images = [torch.randn(3, h - h % step, w - w % step).double() for h, w in SIZES]
    outputs, gradients = outputs_and_gradients(model, [image[None] for image in images])
    with torch.no_grad():
        naive = relative(model(Pad(dims=(-2, -1))(images).data), outputs)
    try:
        ours = outputs_and_gradients(masked(model), [Pad(torch.nan, dims=(-2, -1))(images)])
    except UnsupportedOperation as error:
        return f"| {name} | refused: {str(error).splitlines()[0]} | | | {naive:.1%} |"
    errors = relative(ours[0], outputs), relative(ours[1], gradients)
    verdict = "exact" if all(error <= EXACT_WITHIN for error in errors) else "WRONG"
    if name in CASTS_TO_FLOAT32 and all(error <= 1e-6 for error in errors):
        verdict = "exact to float32, in which it computes its norms"
    return f"| {name} | {verdict} | {errors[0]:.0e} | {errors[1]:.0e} | {naive:.1%} |"


def main() -> None:
    every = [f"torchvision/{name}" for name in TORCHVISION] + [f"timm/{name}" for name in TIMM]
    print("| model | with `masked` | outputs | gradients | naive padding |")
    print("| --- | --- | --- | --- | --- |")
    for name in sys.argv[1:] or every:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
