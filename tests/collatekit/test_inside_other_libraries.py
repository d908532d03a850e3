"""What other libraries, the real ones, make of a batch."""

import io
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from collatekit import (
    Collate,
    CollateError,
    Keep,
    Pack,
    Pad,
    Padded,
    Stack,
    diagnose,
    to_device,
    uncollate,
)

from .helpers import load

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("rule", [Pad(), Pack(), Pack(Pad())])
def test_lightning_finds_the_batch_size_and_casts_the_floats(rule):
    lightning = pytest.importorskip("lightning")
    seen = []

    class Module(lightning.LightningModule):
        def validation_step(self, batch, index):
            seen.extend(uncollate(batch))
            self.log("index", float(index))

    samples = [{"img": torch.ones(n, 2), "boxes": torch.ones(n, 4)} for n in (9, 9, 1, 1)]
    loader = DataLoader(samples, 2, collate_fn=Collate({"img": rule, "boxes": Keep()}))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(accelerator="cpu", precision="bf16-true", **quiet)
    assert trainer.validate(Module(), loader, verbose=False) == [{"index": 0.5}]
    assert [len(sample["img"]) for sample in seen] == [9, 9, 1, 1]
    assert {sample["img"][0].dtype for sample in seen} == {torch.bfloat16}


@pytest.mark.parametrize("as_tuple", [False, True])
def test_lightning_weighs_a_batch_by_its_samples_when_a_kept_field_is_first(as_tuple):
    lightning = pytest.importorskip("lightning")
    boxes, right = (0, 1) if as_tuple else ("boxes", "right")

    class Module(lightning.LightningModule):
        def validation_step(self, batch, index):
            self.log("accuracy", batch[right].mean())

    samples = [(torch.ones(n, 4), float(n == 1)) for n in (1, 1, 1, 9)]
    samples = samples if as_tuple else [{boxes: x, right: y} for x, y in samples]
    loader = DataLoader(samples, 3, collate_fn=Collate({boxes: Keep()}))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(accelerator="cpu", **quiet)
    assert trainer.validate(Module(), loader, verbose=False) == [{"accuracy": 0.75}]


def test_a_kept_field_is_made_inside_a_compiled_function():
    def double(kept):
        return type(kept)([2 * x for x in kept])

    compiled = torch.compile(double, backend="eager", fullgraph=True)
    assert compiled(Keep()([torch.ones(1)])) == [2]


def test_a_pydantic_model_is_batched_as_a_dataclass_is():
    pydantic = pytest.importorskip("pydantic")

    class Meta(pydantic.BaseModel):
        score: float

    class Sample(pydantic.BaseModel, frozen=True, extra="allow"):
        ids: list[int]
        meta: Meta
        _row: int = 0

    samples = [Sample(ids=[7] * n, meta=Meta(score=n), more=n) for n in (2, 1)]
    samples[1]._row = 5
    batch = to_device(Collate({"ids": Pad()})(samples), "cpu")
    assert (type(batch), batch.ids.data.tolist()) == (Sample, [[7, 7], [7, 0]])
    assert [x.tolist() for x in (batch.meta.score, batch.more, batch._row)] == [
        [2, 1],
        [2, 1],
        [0, 5],
    ]
    assert uncollate(batch)[1].ids.tolist() == samples[1].ids == [7]
    assert diagnose(samples).collate(samples).ids.lengths.tolist() == [2, 1]
    assert Collate()([{"meta": samples[0].meta}])["meta"] == [samples[0].meta]


def test_an_object_of_any_other_class_is_told_to_become_a_dict():
    with pytest.raises(CollateError, match=r"return a dict.*\{'ids': value.ids\}"):
        Collate({"ids": Pad()})([SimpleNamespace(ids=[1])])


def test_to_device_moves_what_a_batch_feature_leaves_behind():
    transformers = pytest.importorskip("transformers")
    samples = [transformers.BatchFeature({"x": torch.ones(n)}) for n in (1, 2)]
    batch = to_device(Collate({"x": Pad()})(samples), "meta")
    assert (type(batch), batch["x"].data.is_meta) == (transformers.BatchFeature, True)


def test_data_parallel_is_given_tensors_and_the_model_puts_them_together():
    class Model(nn.Module):
        def forward(self, data, sizes):
            x = Padded(data, sizes.cpu())
            return (x.data * x.mask).sum(1)

    batch, model = Pad(9.0)([torch.ones(n) for n in (3, 1, 2, 2)]), Model()
    assert nn.DataParallel(model)(batch.data, batch.sizes).tolist() == [3, 1, 2, 2]
    halves = map(model, batch.data.chunk(2), batch.sizes.chunk(2))  # what its scatter does
    assert torch.cat(list(halves)).tolist() == [3, 1, 2, 2]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("rule", [Pad(dims=1), Pack(dim=1), Stack()])
def test_monais_metadata_of_one_sample_is_not_passed_off_as_the_batchs(rule, workers):
    try:
        monai = pytest.importorskip("monai")
    except AttributeError as error:  # MONAI 1.6 needs torch.jit.interface, which torch 2.16 lacks
        pytest.skip(f"MONAI doesn't load on this torch: {error}")
    samples = [monai.data.MetaTensor(torch.ones(1, 9000), torch.eye(4) * n) for n in (2, 3)]
    batch = load(samples, Collate(rule), num_workers=workers)
    assert {type(sample) for sample in uncollate(batch)} == {torch.Tensor}


def test_an_exported_program_is_saved_and_loaded():
    class Model(nn.Module):
        def forward(self, x, y):
            return (x.data * x.broadcast_mask).sum((1, 2)) + y.lengths

    def inputs(*sides):
        images = Pad(5.0, dims=(0, 1), size=4)([torch.ones(n, n) for n in sides])
        return images, Pack()([[1] * n for n in sides])

    torch.export.save(torch.export.export(Model(), inputs(1, 4)), file := io.BytesIO())
    file.seek(0)
    assert torch.export.load(file).module()(*inputs(3, 2)).tolist() == [12, 6]


def test_torch_load_takes_a_batch_without_full_unpickling():
    samples = [{"name": "a", "x": [1, 2], "y": ["b"]}, {"name": "c", "x": [3], "y": []}]
    batch = Collate({"x": Pad(), "y": Pack(Keep())})(samples)
    torch.save(batch, file := io.BytesIO())
    file.seek(0)
    assert repr(uncollate(torch.load(file, weights_only=True))) == repr(uncollate(batch))


@pytest.mark.parametrize(
    "use",
    [
        nn.Conv1d(2, 1, 1),
        nn.Embedding(3, 2),
        nn.Linear(2, 2),
        nn.LSTM(2, 2),
        nn.BatchNorm1d(2),
        lambda x: F.mse_loss(x, x),
        lambda x: F.mse_loss(torch.ones(2), x),
        lambda x: torch.cat([x, x]),
        lambda x: x.shape,
    ],
)
def test_a_container_taken_for_a_tensor_says_what_to_pass(use):
    with pytest.raises((TypeError, AttributeError), match=r"\.data.*\.mask.*masked\(\)"):
        use(Pad()([torch.ones(2, 2)]))


def test_a_packed_batch_taken_for_a_tensor_says_what_to_pass():
    with pytest.raises(TypeError, match=r"\.values.*\.offsets"):
        nn.Embedding(3, 2)(Pack()([[1, 2]]))
