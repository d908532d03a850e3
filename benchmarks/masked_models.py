"""Which stock models `masked` makes exact, and how wrong plain zero padding is for each.

    python -m benchmarks.masked_models                         # for docs/masked-models.md
    python -m benchmarks.masked_models torch/BiGRU timm/vgg11  # only these models

Needs timm and transformers, and downloads the pretrained models.
"""

import re
import sys
import textwrap
import warnings
from ast import literal_eval
from dataclasses import dataclass
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from collatekit import Pad, UnsupportedOperation, masked

from . import sequence_models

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
legacy_xception xception41 pvt_v2_b0 poolformer_s12 efficientvit_b0 mobilevit_xxs""".split()  # noqa: SIM905
PRETRAINED = [*sequence_models.PRETRAINED, "timm/resnet18.a1_in1k"]
FAMILIES = {
    "Pretrained": [f"pretrained/{name}" for name in PRETRAINED],
    "torch.nn": [f"torch/{name}" for name in sequence_models.TORCH],
    **{
        f"transformers, {takes}": [f"transformers/{name}" for name in names.split()]
        for takes, names in sequence_models.TRANSFORMERS.items()
    },
    "torchvision": [f"torchvision/{name}" for name in TORCHVISION],
    "timm": [f"timm/{name}" for name in TIMM],
}
SENTENCES = [
    "The signs at the crossing were hard to read in the rain, so the driver slowed down.",
    "It rained all day.",
    "Set an alarm for noon, and remind me to call home.",
]
SIZES = [(77, 101), (98, 79), (83, 83)]
# These take only multiples of a step, alone too.
STEPS = {"timm/dla46_c": 32, "timm/hrnet_w18_small": 32, "timm/tresnet_m": 4}
EXACT_WITHIN = 1e-9
# Some models compute a norm or a softmax in float32, whatever their dtype.
FLOAT32_WITHIN = 1e-5


@dataclass
class Result:
    """Each figure is the largest difference from the samples alone, over the largest value."""

    name: str
    outputs: float
    gradients: float
    naive: float  # of the outputs of the plain model, on a zero-padded batch
    alone: list[str]  # the classes of the modules that had to run alone

    def is_within(self, limit: float) -> bool:
        return self.outputs <= limit and self.gradients <= limit


def build(name: str) -> nn.Module:
    """A float64 model in evaluation mode, with nothing left at a value that could hide a leak."""
    library, _, model_name = name.partition("/")
    torch.manual_seed(0)
    if library == "pretrained":
        return pretrained(model_name).double().eval()
    if library in ("torch", "transformers"):
        model = sequence_models.build(library, model_name)
    elif library == "timm":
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
        if library in ("timm", "torchvision"):
            model.train()(torch.randn(4, 3, 96, 96))  # BatchNorm takes these statistics
    return model.double().eval()


def pretrained(name: str) -> nn.Module:
    if name.startswith("timm/"):
        return timm.create_model(f"hf_hub:{name}", pretrained=True)
    return sequence_models.Pretrained(name)


def inputs(name: str, model: nn.Module) -> tuple[list[Tensor], tuple[int, ...]]:
    kind, step = getattr(model, "takes", "images"), STEPS.get(name, 1)
    if kind == "sentences":
        return [torch.tensor(model.tokenizer(text).input_ids) for text in SENTENCES], (0,)  # type: ignore[operator]
    if kind == "tokens":
        return [torch.randint(3, sequence_models.WORDS, (n,)) for n in (23, 9, 16)], (0,)
    if kind == "audio":
        return [torch.randn(n).double() for n in (3100, 1700, 2400)], (0,)
    return [torch.randn(3, h - h % step, w - w % step).double() for h, w in SIZES], (-2, -1)


def outputs_and_gradients(model: nn.Module, batches: list[Any]) -> tuple[Tensor, Tensor]:
    outputs = torch.cat([row.flatten() for batch in batches for row in model(batch).unbind()])
    direction = torch.linspace(-1, 2, len(outputs), dtype=outputs.dtype)
    gradients = torch.autograd.grad(outputs, [*model.parameters()], direction, allow_unused=True)
    return outputs.detach(), torch.cat([g.flatten() for g in gradients if g is not None])


def relative(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def measure(name: str) -> Result:
    model = build(name)
    samples, dims = inputs(name, model)
    outputs, gradients = outputs_and_gradients(model, [x[None] for x in samples])
    with torch.no_grad():
        pairs = zip(model(Pad(dims=dims)(samples).data), samples, strict=True)
        real = [row[tuple(map(slice, model(x[None])[0].shape))].flatten() for row, x in pairs]
    batch = Pad(torch.nan if samples[0].is_floating_point() else 0, dims=dims)(samples)
    alone = []
    try:
        ours = outputs_and_gradients(masked(model), [batch])
    except UnsupportedOperation as error:
        if not (advice := re.search(r"alone=(.*)\) runs", str(error))):
            raise
        names = literal_eval(advice[1])
        names = [names] if isinstance(names, str) else names
        alone = sorted({type(model.get_submodule(n)).__name__ for n in names})
        ours = outputs_and_gradients(masked(model, alone=names), [batch])
    return Result(
        name,
        outputs=relative(ours[0], outputs),
        gradients=relative(ours[1], gradients),
        naive=relative(torch.cat(real), outputs),
        alone=alone,
    )


def table_row(family: str, results: list[Result]) -> str:
    outputs = max(result.outputs for result in results)
    gradients = max(result.gradients for result in results)
    naive = [result.naive for result in results]
    return f"| {family} | {outputs:.0e} | {gradients:.0e} | {min(naive):.0%} to {max(naive):,.0%} |"


def paragraph(family: str, results: list[Result]) -> str:
    """The models' names, and a sentence for each one that isn't simply exact."""
    names = [result.name.partition("/")[2] for result in results]
    sentences = [f"**{family}:** {', '.join(names)}."]
    for name, result in zip(names, results, strict=True):
        if result.alone:
            sentences.append(f"`{name}` needs `alone=[{', '.join(result.alone)}]`.")
        if not result.is_within(FLOAT32_WITHIN):
            sentences.append(f"**`{name}` is wrong.**")
        elif not result.is_within(EXACT_WITHIN):
            sentences.append(f"`{name}` is exact only to float32.")
    return textwrap.fill(" ".join(sentences), 120, break_on_hyphens=False)


def report(results: list[Result]) -> str:
    table = ["| models | outputs | gradients | naive padding |", "| --- | --- | --- | --- |"]
    paragraphs = []
    for family, names in FAMILIES.items():
        if members := [result for result in results if result.name in names]:
            table.append(table_row(family, members))
            paragraphs.append(paragraph(family, members))
    return "\n\n".join(["\n".join(table), *paragraphs])


def main() -> None:
    results = []
    for name in sys.argv[1:] or [name for names in FAMILIES.values() for name in names]:
        results.append(measure(name))
        print(results[-1], file=sys.stderr)  # as progress, and for a model's own figures
    print(report(results))


if __name__ == "__main__":
    main()
