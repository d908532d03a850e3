"""Stock models, training, and the rest of torch."""

import copy
import io
import sys
import tarfile
import warnings

import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import nn
from torch.utils.checkpoint import checkpoint

from collatekit import Pad, Padded, UnsupportedOperation, masked

from ..helpers import slow, slow_except
from .helpers import Net, assert_exact, images, pad, unsettle

models = torchvision.models
THIN = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)]
HEADLESS = {"aux_logits": False, "init_weights": False}


def with_small_head(build, features):
    """The real head has up to 120 million weights, and only sees a tensor of a fixed size."""
    with torch.device("meta"):
        model = build()
    model.classifier = nn.Linear(features, 3)
    for module in model.to_empty(device="cpu").modules():
        getattr(module, "reset_parameters", lambda: None)()
    return model


# Each family's own code, shallow where it lets us. benchmarks/masked_models.py runs them whole.
FAMILIES = {
    "alexnet": lambda: with_small_head(models.alexnet, 256 * 36),
    "vgg": lambda: with_small_head(models.vgg11_bn, 512 * 49),
    "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1] * 4),
    "resnext": lambda: models.ResNet(
        models.resnet.Bottleneck, [1] * 4, groups=4, width_per_group=4
    ),
    "densenet": lambda: models.DenseNet(4, (2, 2, 2), 8, memory_efficient=True),
    "squeezenet": models.squeezenet1_1,
    "googlenet": lambda: models.googlenet(transform_input=True, **HEADLESS),
    "inception": lambda: models.inception_v3(**HEADLESS),
    "shufflenet": models.shufflenet_v2_x0_5,
    "mobilenet": models.mobilenet_v3_small,
    "mnasnet": lambda: models.MNASNet(0.25),
    "efficientnet": lambda: models.EfficientNet(
        [models.efficientnet.MBConvConfig(2, 5, 2, 8, 16, 2)], 0.2
    ),
    "regnet": models.regnet_y_400mf,
    "convnext": lambda: models.ConvNeXt(THIN),
}


def small_net():
    block = [nn.Conv2d(4, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True)]
    head = [nn.Conv2d(6, 3, 3, stride=2, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return unsettle(nn.Sequential(*block, *head))


@pytest.mark.parametrize("family", slow_except(FAMILIES, "resnet", "mobilenet", "convnext"))
def test_each_torchvision_family_is_exact(family):
    sizes = [(75, 91), (93, 77)] if family in ("alexnet", "inception") else [(33, 47), (51, 35)]
    assert_exact(unsettle(FAMILIES[family]()).eval(), images(sizes, channels=3))


@pytest.mark.parametrize(
    "name", ["tf_mobilenetv3_small_075", *slow("convnextv2_atto", "skresnet18")]
)
def test_timm_models_are_exact(name):
    model = pytest.importorskip("timm").create_model(name, num_classes=3)
    assert_exact(unsettle(model).eval(), images([(33, 47), (50, 36)], channels=3))


@pytest.mark.slow
def test_a_pretrained_resnet_is_exact_on_real_images(real_data):
    timm = pytest.importorskip("timm")
    try:
        model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).double().eval()
    except OSError as error:
        pytest.skip(f"the model hub can't be reached: {error}")
    with tarfile.open(real_data / "gtsrb_subset.tar.gz") as archive:
        files = (archive.extractfile(member).read() for member in archive if member.isfile())
        signs = [Image.open(io.BytesIO(next(files))) for _ in range(5)]
    signs = [torchvision.transforms.functional.to_tensor(sign).double() for sign in signs]
    assert_exact(model, signs)
    alone = model(signs[0][None])[0]
    assert (model(pad(signs, 0).data)[0] - alone).abs().max() > 0.1


@pytest.mark.parametrize("options", [{"side": "left"}, {"multiple_of": 32}, {"value": 1e300}])
def test_the_padding_may_lie_anywhere_and_hold_anything(options):
    assert_exact(small_net().eval(), images(), **options)


@pytest.mark.parametrize("size", [None, 40])
def test_batchnorm_in_training_sees_the_real_pixels_alone(size):
    model, samples = small_net().train(), images()
    plain = copy.deepcopy(model)
    together = masked(model)(pad(samples, size=size))

    # By hand: the real pixels of all images in one row, through the plain BatchNorm.
    maps = [plain[0](sample[None]) for sample in samples]
    row = plain[1](torch.cat([m.flatten(2) for m in maps], 2)[..., None])
    parts = row.split([m[0, 0].numel() for m in maps], 2)
    expected = torch.cat(
        [plain[2:](p.reshape(m.shape).clone()) for p, m in zip(parts, maps, strict=True)]
    )

    torch.testing.assert_close(together, expected)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    for output in (together, expected):
        output.square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (model, plain)))


def test_a_spatial_output_is_padded_even_when_all_sizes_match():
    class Heads(nn.Module):
        def forward(self, x, scale, *, other):
            return {"map": F.max_pool2d(x + other, 2) * scale, "pooled": x.mean((2, 3))}

    for sizes in ([(4, 6), (8, 2)], [(4, 6), (4, 6)]):
        batch = pad(images(sizes))
        output = masked(Heads())(batch, 2, other=batch)
        assert isinstance(output["map"], Padded)
        assert output["map"].sizes.tolist() == [[h // 2, w // 2] for h, w in sizes]
        assert type(output["map"].data) is type(output["pooled"]) is torch.Tensor
        assert not output["map"].data.masked_fill(output["map"].broadcast_mask, 0).any()


def test_the_wrapper_shares_parameters_names_and_mode_with_the_model():
    model = small_net()
    wrapped = masked(model)
    assert list(map(id, wrapped.parameters())) == list(map(id, model.parameters()))
    small_net().load_state_dict(wrapped.state_dict())
    other = small_net()
    wrapped.load_state_dict(other.state_dict())
    torch.testing.assert_close(model.state_dict(), other.state_dict())
    assert not wrapped.eval().training
    assert not model[1].training
    assert model.train().training == wrapped.training

    twin, batch = copy.deepcopy(wrapped.eval()), pad(images())
    torch.testing.assert_close(twin(batch), wrapped(batch))
    nn.init.zeros_(twin.get_parameter("0.weight"))
    assert not torch.allclose(twin(batch), wrapped(batch))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_is_exact(reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh())

        def forward(self, x):
            x = checkpoint(self.inner, x, use_reentrant=reentrant)
            return checkpoint(lambda y: self.inner(y).mean((2, 3)), x, use_reentrant=reentrant)

    assert_exact(unsettle(Net(Checkpointed())), images())


def test_reentrant_checkpointing_under_saved_tensor_hooks_is_refused():
    model = Net(lambda x: checkpoint(torch.tanh, x, use_reentrant=True)).double()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    with pytest.raises(UnsupportedOperation, match="saved-tensor hooks"), hooks:
        masked(model)(pad(images()))


@pytest.mark.parametrize("training", [True, False])
def test_autocast_gives_what_float32_gives_roughly(training):
    model, batch = masked(small_net().float().train(training)), pad(images()).to(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(batch)
    output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    torch.testing.assert_close(output.float(), model(batch), atol=0.02, rtol=0.02)


def test_inference_mode_leaves_no_trace_in_later_training():
    def write_through_a_view(x):
        x = x.clone()
        x[:, :2] = 0
        return x.view(x.shape).relu_()

    model, samples = nn.Sequential(Net(write_through_a_view), small_net()).double().eval(), images()
    with torch.inference_mode():
        torch.testing.assert_close(masked(model)(pad(samples))[0], model(samples[0][None])[0])
    assert_exact(model, samples)


def test_torch_compile_runs_the_wrapper_uncompiled_and_right():
    model, batch = masked(small_net().eval()), pad(images())
    torch.testing.assert_close(torch.compile(model, backend="eager")(batch), model(batch))


def one_rank(rank, folder, model, samples):
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    warnings.filterwarnings("error", "masked")  # no quiet fall back to uncompiled
    gradients = []
    for options in (False, {"backend": "aot_eager"}):
        twin = copy.deepcopy(model)
        parallel = nn.parallel.DistributedDataParallel(masked(twin, compile=options))
        for _ in range(2):  # the second step finds the graph made, and the buckets rebuilt
            twin.zero_grad()
            parallel(Pad(dims=(-2, -1), size=16)(samples[rank::2])).sum().backward()
        gradients.append([parameter.grad for parameter in twin.parameters()])
    torch.save(gradients, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="names the loopback interface")
def test_distributed_data_parallel_averages_exact_gradients_compiled_or_not(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    model, samples = small_net().eval(), images()
    torch.multiprocessing.spawn(one_rank, (tmp_path, copy.deepcopy(model), samples), nprocs=2)
    (sum(model(sample[None]).sum() for sample in samples) / 2).backward()
    for rank in (0, 1):
        expected = [parameter.grad for parameter in model.parameters()]
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), [expected, expected])
